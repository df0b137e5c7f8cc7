"""Whether packed rows give the typed step, and never see each other."""

from __future__ import annotations

from ..patches import replaced
from .comparing import Comparer, Finding
from .observing import Side
from .savers import why_refused


def packed_finding(comparer: Comparer, typed: Side, packed: Side, *, is_hasty: bool) -> Finding:
    """Both sides run the same whole batch. An objection is the reason in full."""
    observer = comparer.observer
    packing = observer.stepper.packing
    found = comparer.compare(typed, packed, is_hasty=is_hasty)
    # Rounding may hide a small leak from a comparison, but not from this.
    if not observer.any_rank(found.objection or packing.refusal):
        with replaced(packing, seeks_leaks=True):
            packed.scaled(1)
    objection = packing.refusal or (found.objection and why_refused(found.objection))
    return Finding(found.difference, objection or None)
