"""What every saver has in common."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Callable, Counter, Iterator, Tuple

from ..redo import oom
from ..shared.plan import SAVER_FACTS, Plan
from ..trainers.authors import package_of
from .logits import Chunking

Patch = Tuple[Any, str, Callable[..., Any]]  # a module, its method, and what gets that method and then its arguments


@dataclass
class Step:
    """The one that the savers are in."""

    plan: Plan
    keeps_logits: bool
    gathers_weights: bool
    chunking: Chunking
    used: set[str]
    trainer: Any
    layers: Counter[str]
    failures: dict[str, str]
    memory: dict[Any, Any]  # what savers have found out about the model, for later steps


class Saver:
    """A subclass is all that the runtime knows of one. There is an instance for each step."""

    name: str  # as in `SAVER_FACTS`
    why_unused = ""  # if the check's step never needed it. Empty: it may be used all the same
    helps_evaluation: bool
    needs_checkpointing = False
    least_tokens = 0  # it does nothing for a batch of so few

    def __init_subclass__(cls) -> None:
        cls.helps_evaluation = SAVER_FACTS[cls.name].helps_evaluation

    def __init__(self, step: Step) -> None:
        self._step = step

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        """What rules it out before any comparison. Empty if nothing does."""
        return ""

    def patches(self, model: Any) -> Iterator[Patch]:
        raise NotImplementedError

    def safe_patches(self, model: Any) -> list[Patch]:
        patches: list[Patch] = self._or_as_typed(lambda: list(self.patches(model)), list)
        return patches

    def _note_its_use(self) -> None:
        self._step.used.add(self.name)

    def _remembered(self, key: Any, find: Callable[[], Any]) -> Any:
        memory = self._step.memory
        if (self.name, key) not in memory:
            memory[self.name, key] = find()
        return memory[self.name, key]

    def _or_as_typed(self, ours: Callable[[], Any], typed: Callable[[], Any]) -> Any:
        """`ours` gives None to stand aside. It must call the same modules as `typed`, since ranks fail one by one.

        After an error it is still tried until the step ends: a layer that is run again must go the same way.
        """
        try:
            result = ours()
        except Exception as error:
            is_a_signal = type(error).__name__ == "_StopRecomputationError"  # checkpointing has all that it needs
            if is_a_signal or oom.is_oom(error, self._step.trainer.args.device):
                raise
            reason = why_it_fails(error)
        else:
            return typed() if result is None else result
        result = typed()  # if this fails too, the error is not ours
        note_a_failure(self._step.failures, self.name, reason)
        return result


def why_it_fails(error: Exception) -> str:
    return f"it fails ({type(error).__name__}: {str(error).strip()[:200]})"


def note_a_failure(failures: dict[str, str], name: str, reason: str) -> None:
    if name not in failures:
        failures[name] = reason
        logging.getLogger("swiftguard").warning("swiftguard: %s is left as typed: %s", name, reason)


def is_hooked(module: Any) -> bool:
    """ZeRO-3's hooks, which every module has, only gather its weights."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(package_of(hook) != "deepspeed" for table in tables for hook in table.values())
