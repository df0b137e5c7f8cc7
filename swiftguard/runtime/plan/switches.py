"""What the guard turns on when a single row is too much."""

from __future__ import annotations

from typing import Any, Mapping

from ..protocol import CHUNK, IN_STEP_SAVERS, SLOW_SAVERS, TILE, Check, Guard
from ..shapes import tokens_in
from ..trainers.hf import TrainerAdapter

_IN_EVALUATION = ("chunked_loss", "attention", "tiled_mlp")
_LEAST_TOKENS = {"chunked_loss": CHUNK, "tiled_mlp": TILE}


class Switches:
    def __init__(self, adapter: TrainerAdapter, guard: Guard, check: Check) -> None:
        self._adapter = adapter
        passed = {name for name, why in check.savers.items() if not why}
        passed |= {"checkpointing"} if check.checkpointing and not adapter.is_checkpointing else set()
        self._left = [knobs for knobs in guard.savers if not passed.isdisjoint(knobs)]
        # Their wrappers must be inside the guard's, so they are made now.
        has_savers = not passed.isdisjoint(IN_STEP_SAVERS) or hasattr(adapter.trainer, "memory_savers")
        self.saves_above = adapter.savers.above if has_savers else {}

    def turn_the_next(self, inputs: Any, *, evaluation: bool = False) -> tuple[str, Mapping[str, Any]] | None:
        """For the batch that ran out. In words, and the knobs that it turned."""
        tokens = tokens_in(inputs)
        for name in SLOW_SAVERS:
            if 0 < tokens <= self.saves_above.get(name, 0) and self._may_help(name, tokens, evaluation):
                self.saves_above[name] = tokens // 2
                return f"with {name} on shorter rows too", {}
        for knobs in self._left:
            if all(self._may_help(name, tokens, evaluation) for name in knobs):
                self._left.remove(knobs)
                self._adapter.apply(knobs)
                self.saves_above.update({name: tokens // 2 for name in SLOW_SAVERS if name in knobs})
                return f"with {' and '.join(v if isinstance(v, str) else k for k, v in knobs.items())}", knobs
        return None

    def _may_help(self, name: str, tokens: int, evaluation: bool) -> bool:
        if name == "activation_offload" and not self._adapter.is_checkpointing:
            return False
        return (name in _IN_EVALUATION or not evaluation) and not 0 < tokens <= _LEAST_TOKENS.get(name, 0)
