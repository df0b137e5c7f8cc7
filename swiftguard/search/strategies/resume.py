"""The search from a checkpoint, this run's or one that the user typed, when only some knobs may change."""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import Mode, Status, Trial, Verdict
from swiftguard.runtime.shared.knobs import KNOBS
from swiftguard.search.history import History, may_be_fragmentation
from swiftguard.search.strategies.bisection import Bisection, bisect
from swiftguard.search.strategies.rehearsal import Rehearsal


def again(history: History) -> Trial | None:
    """The same settings once more, if the last launch ran out where they had fitted before."""
    if not history.chance_ooms or (last := history.chance_ooms[-1]) is not history.outcomes[-1]:
        return None
    settings = last.trial.settings
    if last.trial.plan:
        return Trial(Mode.REAL, settings, "again, with no memory spent on speed")
    assert last.failure is not None and last.failure.phase is not None
    if may_be_fragmentation(last.failure) and not settings.expandable_segments:
        settings = settings.with_allocator_of(history.baseline)
    return Trial(Mode.REAL, settings, f"again, since the {last.failure.phase.value} phase has fitted before")


def resume(history: History) -> Trial | Verdict:
    job, policy = history.job, history.policy
    frozen = [name for name, knob in KNOBS.items() if not knob.survives_resume]
    resuming = History(job, policy, history.recorded, frozen + ["batch_size", "grad_accum"] * job.order_follows_batch)
    saved = next((o.trial.settings for o in reversed(history.real_runs) if o.checkpoint is not None), None)
    if saved is None:
        is_first = policy.rehearse and history.can_rehearse and not history.real_runs
        return Rehearsal(resuming).plan() if is_first else bisect(resuming, history.original)
    found = Bisection(resuming, saved, Mode.REAL).lossless()
    if isinstance(found, Trial):
        return found
    if history.trials_are_useless:
        return history.giving_up(Status.NO_FIT)
    anew = History(job, replace(policy, train=False), history.recorded)
    # A short trial would end before the step that failed, so the probe is asked where there is one.
    step = Rehearsal(anew).plan() if history.can_rehearse else bisect(anew, saved)
    if isinstance(step, Verdict) and step.status is Status.FITS:
        return replace(step, status=Status.CANNOT_RESUME)
    return step
