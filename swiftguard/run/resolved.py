"""The job as its trainer turned out to understand it. That overrides what parsing guessed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from swiftguard.core import Job, Outcome
from swiftguard.knobs import Settings
from swiftguard.search import original_settings

_ANOTHER_TRAINER = (
    "a further Trainer of the script, with another batch, ran out of memory. Lower its batch size in the code"
)


@dataclass(frozen=True)
class ResolvedJob:
    job: Job
    original: Settings  # what the trainer made of the typed command
    training: int | None  # the call of Trainer.train that reported it, once one has


def resolve(job: Job, outcomes: Sequence[Outcome], remembered: Settings) -> ResolvedJob:
    """`remembered` is what an earlier run found the original settings to be, or else the job's own."""
    ranks = next((outcome.ranks for outcome in reversed(outcomes) if outcome.ranks), job.world_size)
    job = replace(job, world_size=ranks, data_parallel=max(1, job.data_parallel * ranks // job.world_size))
    if any(outcome.in_another_trainer for outcome in outcomes):
        job = replace(job, unsearchable=_ANOTHER_TRAINER)
    original = original_settings(job, outcomes) if remembered == job.settings else remembered
    return ResolvedJob(job, original, next((outcome.training for outcome in outcomes if outcome.resolved), None))
