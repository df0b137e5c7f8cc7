"""The job as its trainer turned out to understand it. That overrides what parsing guessed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from swiftguard.core import Job, Outcome, Policy
from swiftguard.knobs import SAVERS, Settings
from swiftguard.runtime.protocol import IN_STEP_SAVERS, Check
from swiftguard.search import original_settings

_ANOTHER_TRAINER = (
    "a further Trainer of the script, with another batch, ran out of memory. Lower its batch size in the code"
)
_LAST_STEP = "the rows of an epoch's short last step would weigh otherwise"


@dataclass(frozen=True)
class ResolvedJob:
    job: Job
    original: Settings  # what the trainer made of the typed command
    training: int | None  # the call of Trainer.train that reported it, once one has
    check: Check | None = None
    weighting: str | None = None  # of pieces, if batches may be split in the step
    by_flags: bool = True  # a smaller batch is to be made by the trainer's own flags


def resolve(
    job: Job, policy: Policy, outcomes: Sequence[Outcome], remembered: Settings, check: Check | None
) -> ResolvedJob:
    """`remembered` and `check` are what an earlier run found, or else the job's own settings and None."""
    ranks = next((outcome.ranks for outcome in reversed(outcomes) if outcome.ranks), job.world_size)
    job = replace(job, world_size=ranks, data_parallel=max(1, job.data_parallel * ranks // job.world_size))
    if any(outcome.in_another_trainer for outcome in outcomes):
        job = replace(job, unsearchable=_ANOTHER_TRAINER)
    original = original_settings(job, outcomes) if remembered == job.settings else remembered
    training = next((outcome.training for outcome in outcomes if outcome.resolved), None)
    checks = [found for found in (check, *(o.check for o in outcomes)) if found and found.training == (training or 1)]
    check = next((found for found in checks if not found.inconclusive), checks[0] if checks else None)
    weighting = check.weighting if check and policy.step_guard else None
    why_not = _why_not_by_flags(job, check)
    fixed = dict.fromkeys(("batch_size", "grad_accum"), why_not) if why_not and not weighting else {}
    if check and not check.checkpointing:
        fixed["checkpointing"] = "the check found that it changes this model's gradient"
    fixed |= _unchecked_savers(policy, check)
    for later in checks:  # a saver that passed may fail when it is compared under another ZeRO stage
        fixed |= {name: why for name, why in later.savers.items() if why and name in later.differences}
    by_flags = not weighting or not (why_not or (check and check.reweighs_last_step))
    job = replace(job, fixed={**fixed, **job.fixed}, why_flags_differ=None if by_flags else why_not or _LAST_STEP)
    return ResolvedJob(job, original, training, check, weighting, by_flags)


def _unchecked_savers(policy: Policy, check: Check | None) -> dict[str, str]:
    reasons = {name: (check.savers if check else {}).get(name, "the probe has not checked it") for name in SAVERS}
    if not policy.step_guard:
        reasons |= dict.fromkeys(IN_STEP_SAVERS, "--no-step-guard was given")
    return {name: reason for name, reason in reasons.items() if reason}


def _why_not_by_flags(job: Job, check: Check | None) -> str | None:
    if check is None or check.by_flags:
        return job.why_flags_differ or (check.why_flags_differ if check else None)
    if check.inconclusive:
        return f"its loss may tie the rows of a batch together, which could not be checked: {check.inconclusive}"
    return "the check found that its loss depends on which rows share a batch, so a split would train otherwise"
