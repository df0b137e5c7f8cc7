"""Which savers may be used on this model: what rules one out, and whether the others give the typed gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable

import torch

from ..patches import replaced
from ..protocol import IN_STEP_SAVERS
from ..redo import oom
from ..shapes import tokens_in
from ..step.logits import Chunking
from ..step.pieces import IGNORED
from ..step.savers import frozen_towers, models_of

if TYPE_CHECKING:
    from ..trainers.hf import TrainerAdapter

_ONLY_IN_EAGER = ("attn_logit_softcapping", "sinks")  # short rows may not show what leaving these out does
_UNUSED = {
    "chunked_loss": "the model makes its logits in no output layer that can be run in slices",
    "detached_tower": "no frozen vision tower builds a graph",
    "tiled_mlp": "the model has no MLP that takes only the hidden states",
}


def ruled_out(adapter: TrainerAdapter, *, balances_experts: bool) -> dict[str, str]:
    """For each saver the reason, or an empty one."""
    trainer = adapter.trainer
    has_a_file = getattr(trainer, "takes_savers_from_a_file", False)
    everywhere = adapter.why_unguarded() or "a recipe's file turns the savers" * has_a_file
    reasons = {
        "chunked_loss": "its torch is older than 2.4" * (not hasattr(torch, "get_autocast_dtype")),
        "attention": _why_attention_stays(adapter),
        "detached_tower": _UNUSED["detached_tower"] * (not frozen_towers(trainer.model)),
        "tiled_mlp": "the router's loss reads all positions at once" * balances_experts,
        "activation_offload": "the run is in host memory already" * (trainer.args.device.type == "cpu"),
    }
    return {name: everywhere or why for name, why in reasons.items()}


def _why_attention_stays(adapter: TrainerAdapter) -> str:
    if not adapter.has_eager_attention():
        return "it is not eager"
    modules = [module for model in models_of(adapter.trainer) for module in model.modules()]
    if any(getattr(module, name, None) is not None for module in modules for name in _ONLY_IN_EAGER):
        return "sdpa would leave out this model's soft-capping or attention sinks"
    models = [module for module in modules if hasattr(type(module), "_supports_sdpa")]
    can_switch = all(
        model._supports_sdpa and getattr(model, "_can_set_attn_implementation", bool)() for model in models
    )
    return "" if can_switch else "this model cannot be switched to sdpa once it is loaded"


class SaverCheck:
    def __init__(
        self,
        adapter: TrainerAdapter,
        batch: Any,
        difference: Callable[[], float],
        tolerance: float,
        *,
        balances_experts: bool,
        has_collectives: bool,
    ) -> None:
        """`difference` runs that batch, and compares it with the typed run."""
        self._has_collectives = has_collectives
        self._adapter, self._difference, self._tolerance = adapter, difference, tolerance
        tokens, labels = tokens_in(batch), batch.get("labels")
        labelled = int((labels != IGNORED).sum()) if hasattr(labels, "sum") else tokens // 4
        self._chunk, self._tile = max(1, labelled // 3), max(1, tokens // 3)  # so that there are several of each
        self.reasons = ruled_out(adapter, balances_experts=balances_experts)
        self.differences: dict[str, float] = {}

    def run(self) -> None:
        """All at once, since a command that fits pays too. Ranks that talk could not agree on a second round."""
        names = [name for name, why in self.reasons.items() if not why]
        if names and (self._has_collectives or not self._passes(names)):
            for name in names:
                self._passes([name])

    def _passes(self, names: list[str]) -> bool:
        savers, chunking = self._adapter.savers, Chunking(self._chunk)
        try:
            with replaced(savers, chunking=chunking, tile=self._tile, used=set()):
                self._turn(names, on=True)
                difference, unused = self._difference(), set(IN_STEP_SAVERS) - savers.used
        except Exception as error:
            is_oom = oom.is_oom(error, self._adapter.trainer.args.device)
            if is_oom and self._has_collectives:  # it may be this rank's alone, and the others are waiting
                raise
            why = "there was no memory for its check" if is_oom else oom.described(error).strip().rpartition("\n")[2]
            self.reasons.update(dict.fromkeys(names, why if is_oom else f"it failed in the check ({why[:200]})"))
            return False
        finally:
            self._turn(names, on=False)
        agrees = difference <= self._tolerance
        for name in names:
            self.differences.update({} if name in unused else {name: difference})
            self.reasons[name] = _UNUSED.get(name, "") if name in unused else ""  # offload waits for checkpointing
            if not agrees:
                self.reasons[name] = f"the check found that it changes this model's gradient, by {difference:.0e}"
            elif name == "chunked_loss" and chunking.needed_whole:
                self.reasons[name] = f"the loss or a metric needs all logits at once, for `{chunking.needed_whole[0]}`"
        return agrees

    def _turn(self, names: Iterable[str], *, on: bool) -> None:
        self._adapter.apply({name: on if name in IN_STEP_SAVERS else "sdpa" * on for name in names})
