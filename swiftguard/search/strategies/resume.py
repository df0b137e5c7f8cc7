"""The search from a checkpoint, this run's or one that the user typed, when only some knobs may change."""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import Mode, Status, Trial, Verdict
from swiftguard.knobs import KNOBS
from swiftguard.search.history import History
from swiftguard.search.strategies.bisection import Bisection, bisect
from swiftguard.search.strategies.rehearsal import Rehearsal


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
