"""Whether packed rows give the typed step, and never see each other."""

from __future__ import annotations

from ..patches import replaced
from ..redo import oom
from ..redo.snapshot import Irreversible
from ..step.packing import why_not_packed
from ..trainers.hf import TrainerAdapter
from .comparing import Comparer, Finding, why_refused
from .observing import Side


def why_packing_is_ruled_out(adapter: TrainerAdapter, *, balances_experts: bool) -> str:
    """Empty if only a comparison can tell."""
    return adapter.why_unguarded() or why_not_packed(adapter.trainer, balances_experts=balances_experts)


def packed_finding(comparer: Comparer, typed: Side, packed: Side, *, is_hasty: bool) -> Finding:
    """Both sides run the same whole batch. An objection is the reason in full."""
    observer = comparer.observer
    packing = observer.stepper.packing
    found = comparer.compare(typed, packed, is_hasty=is_hasty)
    # Rounding may hide a small leak from a comparison, but not from this.
    if not observer.any_rank(found.objection or packing.refusal):
        try:
            with replaced(packing, seeks_leaks=True):
                packed.scaled(1)
        except Exception as error:
            is_oom = oom.is_oom(error, observer.stepper.trainer.args.device)
            if observer.has_collectives or is_oom or isinstance(error, Irreversible):
                raise
            packing.refuse_for(error)
    objection = packing.refusal or (found.objection and why_refused(found.objection))
    return Finding(found.difference, objection or None)
