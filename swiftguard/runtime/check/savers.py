"""Which switches may be used on this model: what rules one out, and whether the others give the typed step."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

import torch

from ..patches import replaced
from ..shapes import IGNORED, tokens_in
from ..shared.plan import Plan
from ..step.batches import Batch
from ..step.logits import Chunking
from ..step.run import Stepper
from ..step.savers import KINDS
from ..trainers.hf import TrainerAdapter
from ..weights import modules_of
from .comparing import Finding, why_refused
from .packing import why_packing_is_ruled_out

_ONLY_IN_EAGER = ("attn_logit_softcapping", "sinks")  # short rows may not show what leaving these out does


def ruled_out(adapter: TrainerAdapter, *, balances_experts: bool) -> dict[str, str]:
    """For each saver the reason, or an empty one."""
    trainer = adapter.trainer
    reasons = {name: kind.why_not(trainer, balances_experts=balances_experts) for name, kind in KINDS.items()}
    reasons["packing"] = why_packing_is_ruled_out(adapter, balances_experts=balances_experts)
    reasons["attention"] = _why_attention_stays(adapter)
    if getattr(trainer, "takes_savers_from_a_file", False):  # that of a recipe of release 0.1
        return dict.fromkeys(reasons, "a recipe's file turns the savers")
    return {name: adapter.why_unguarded() or why for name, why in reasons.items()}


def _why_attention_stays(adapter: TrainerAdapter) -> str:
    if not adapter.has_eager_attention():
        return "it is not eager"
    modules = modules_of(adapter.trainer)
    if any(getattr(module, name, None) is not None for module in modules for name in _ONLY_IN_EAGER):
        return "sdpa would leave out this model's soft-capping or attention sinks"
    models = [module for module in modules if hasattr(type(module), "_supports_sdpa")]
    can_switch = all(
        model._supports_sdpa and getattr(model, "_can_set_attn_implementation", bool)() for model in models
    )
    return "" if can_switch else "this model cannot be switched to sdpa once it is loaded"


def in_small_slices(plan: Plan, batch: Batch) -> Plan:
    """So that even short rows have several of each."""
    tokens = tokens_in(batch.inputs)
    labels = batch.inputs.get("labels")
    labelled = int((labels != IGNORED).sum()) if torch.is_tensor(labels) else tokens // 4
    plan = replace(plan, spared=plan.spared and (tokens * 2 // 3, 1 << 30))  # layers of both kinds
    return replace(plan, savers=dict.fromkeys(plan.savers, 0), chunk=max(1, labelled // 4), tile=max(1, tokens // 4))


class SaverCheck:
    def __init__(self, stepper: Stepper, compare: Callable[[Plan], Finding], reasons: dict[str, str]) -> None:
        """`compare` runs the check's batch under a plan. `reasons` are those of `ruled_out`."""
        self._savers = stepper.savers
        self._compare = compare
        self.reasons = reasons
        self.differences: dict[str, float] = {}

    def run(self, plan: Plan) -> None:
        """All at once, since the training waits for it."""
        names = [name for name, why in self.reasons.items() if not why]
        if names and not self._passes(plan, names) and len(names) > 1:
            for name in names:
                self._passes(plan, [name])

    def _passes(self, plan: Plan, names: list[str]) -> bool:
        chunking = Chunking(plan.chunk)
        with replaced(self._savers, chunking=chunking, used=set()):
            found = self._compare(plan.with_switches(dict.fromkeys(names, "sdpa")))
            unused = KINDS.keys() - self._savers.used
        for name in names:
            self.differences.update({} if name in unused else {name: found.difference})
            self.reasons[name] = KINDS[name].why_unused if name in unused else ""
            if name in self._savers.failures:
                self.reasons[name] = self._savers.failures[name]
            elif found.objection:
                self.reasons[name] = why_refused(found.objection)
            elif name == "chunked_loss" and chunking.needed_whole:
                self.reasons[name] = f"the loss or a metric needs all logits at once, for `{chunking.needed_whole[0]}`"
        return not found.objection
