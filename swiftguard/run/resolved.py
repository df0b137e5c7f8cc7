"""The job as its trainer turned out to understand it. That overrides what parsing guessed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from swiftguard.core import Job, Outcome, Policy
from swiftguard.runtime.shared.knobs import SAVERS, Settings
from swiftguard.runtime.shared.plan import IN_STEP_SAVERS
from swiftguard.runtime.shared.protocol import Check
from swiftguard.search import original_settings, why_unguarded

_ANOTHER_TRAINER = (
    "a further Trainer of the script, with another batch, ran out of memory. Lower its batch size in the code"
)
_SPLIT = ("batch_size", "grad_accum")


@dataclass(frozen=True)
class ResolvedJob:
    job: Job
    original: Settings  # what the trainer made of the typed command
    training: int | None  # the call of Trainer.train that reported it, once one has
    check: Check | None = None
    weighting: str | None = None  # of pieces, if batches may be split in the step
    by_flags: bool = True  # a smaller batch may be made by the trainer's own flags
    is_remembered: bool = False  # the check is an earlier run's, and so only says what to try
    evaluates_in_pieces: bool = False  # the probe has met a Trainer, and so can keep its evaluation's batch


def resolve(
    job: Job, policy: Policy, outcomes: Sequence[Outcome], remembered: Settings, earlier: Check | None
) -> ResolvedJob:
    """`remembered` and `earlier` are what an earlier run found, or else the job's own settings and None."""
    ranks = next((outcome.ranks for outcome in reversed(outcomes) if outcome.ranks), job.world_size)
    job = replace(job, world_size=ranks, data_parallel=max(1, job.data_parallel * ranks // job.world_size))
    if any(outcome.in_another_trainer for outcome in outcomes):
        job = replace(job, unsearchable=_ANOTHER_TRAINER)
    original = original_settings(job, outcomes) if remembered == job.settings else remembered
    training = next((outcome.training for outcome in outcomes if outcome.resolved), None)
    everyones = [found for found in (*(outcome.check for outcome in outcomes), earlier) if found]
    checks = [found for found in everyones if found.training == (training or 1)]
    check = _deciding(checks)
    unguarded = why_unguarded(job, policy)
    weighting = check.weighting if check and not unguarded else None
    why_not = _why_not_by_flags(job, check)
    fixed = dict.fromkeys(_SPLIT, why_not) if why_not and not weighting else {}
    fixed |= _unchecked_savers(unguarded, check)
    for later in checks:  # a switch that passed may fail under another ZeRO stage, or later in the run
        fixed |= {name: why for name, why in later.savers.items() if why and (later.step or name in later.differences)}
        if not later.checkpointing:
            fixed["checkpointing"] = "the check found that it changes this model's gradient or numbers"
        elif later.moves_buffers and (unguarded or original.checkpointing):
            fixed["checkpointing"] = "it changes how often this model's running statistics move"
    if why_whole := next(filter(None, (found.why_evaluation_whole for found in everyones)), None):
        fixed["eval_batch_size"] = why_whole
    job = replace(job, fixed={**fixed, **job.fixed}, why_flags_differ=why_not if weighting else None)
    is_remembered = check is not None and check is earlier
    return ResolvedJob(job, original, training, check, weighting, not why_not, is_remembered, bool(everyones))


def _deciding(checks: Sequence[Check]) -> Check | None:
    """A comparison outranks a rule, and one that found a difference outranks those that found none."""

    def rank(own: Check) -> tuple[int, ...]:
        return not own.why_whole, not own.step, bool(own.inconclusive), -len(own.savers), -len(own.differences)

    return min(checks, key=rank, default=None)


def _unchecked_savers(unguarded: str | None, check: Check | None) -> dict[str, str]:
    reasons = {name: (check.savers if check else {}).get(name, "the probe has not checked it") for name in SAVERS}
    if unguarded:
        reasons |= dict.fromkeys(IN_STEP_SAVERS, unguarded)
    return {name: reason for name, reason in reasons.items() if reason}


def _why_not_by_flags(job: Job, check: Check | None) -> str | None:
    if check is None or check.by_flags:
        return job.why_flags_differ or (check.why_flags_differ if check else None)
    if check.why_whole:
        found = "the check found that its loss depends on which rows share a batch, so a split would train otherwise"
        return f"{found}: {check.why_whole}"
    if check.inconclusive:
        return f"a smaller batch may train or log otherwise, which could not be checked: {check.inconclusive}"
    return "the check found that the trainer's own smaller batch would give another gradient or other numbers"
