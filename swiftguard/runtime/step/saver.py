"""What every saver has in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Iterator, Tuple

from ..shared.plan import Plan
from .logits import Chunking

Patch = Tuple[Any, str, Callable[..., Any]]  # a module, its method, and what gets that method and then its arguments


@dataclass
class Step:
    """The one that the savers are in."""

    plan: Plan
    keeps_logits: bool
    is_zero3: bool
    chunking: Chunking
    used: set[str]


class Saver:
    """A subclass is all that the runtime knows of one. There is an instance for each step."""

    name: str  # as in `Plan.switches`
    why_unused = ""  # if the check's step never needed it. Empty: it may be used all the same
    helps_evaluation = False
    needs_checkpointing = False
    least_tokens = 0  # it does nothing for a batch of so few

    def __init__(self, step: Step) -> None:
        self._step = step

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        """What rules it out before any comparison. Empty if nothing does."""
        return ""

    def patches(self, model: Any) -> Iterator[Patch]:
        raise NotImplementedError

    def _note_its_use(self) -> None:
        self._step.used.add(self.name)
