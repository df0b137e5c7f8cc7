"""Each launch of the real run goes on from the newest complete checkpoint of those before."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from swiftguard.core import Job, Mode
from swiftguard.frameworks import CheckpointLayout
from swiftguard.knobs import Settings
from swiftguard.report.narration import Narrator
from swiftguard.run import checkpoints
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.journal import RunJournal
from swiftguard.store.runs import RealLaunch


@dataclass(frozen=True)
class RunCheckpoints:
    layout: CheckpointLayout
    job: Job
    journal: RunJournal

    def existing(self) -> tuple[str, ...]:
        known = (real.output_dir for real in reversed(self.journal.real_launches) if real.output_dir)
        return checkpoints.existing(self.layout, next(known, self.job.output_dir))

    def final(self) -> Checkpoint | None:
        """It may hold weights only."""
        launches = self.journal.real_launches
        return next(reversed(self._written_by(launches[-1:]) or self._written_by(launches)), None)

    def newest_complete(self) -> Checkpoint | None:
        newest_first = reversed(self._written_by(self.journal.real_launches))
        return next((found for found in newest_first if checkpoints.is_complete(found, self.job.world_size)), None)

    def resume_point(
        self, number: int, settings: Settings, original: Settings, narrator: Narrator
    ) -> Checkpoint | None:
        job, copies = self.job, self.journal.folder.path / f"resume-{number}"
        reached = max((o.step or 0 for o in self.journal.outcomes if o.trial.mode is Mode.REAL), default=0)
        batch = settings.batch_size * (job.data_parallel if job.world_size == 1 else 1)
        if newest := self.newest_complete():
            narrator.resuming(newest.path, newest.step, reached)
            is_as_typed = settings.trains_like(original)  # whose batch size may be only a guess
            return replace(newest, path=checkpoints.linked_copy(newest.path, copies, None if is_as_typed else batch))
        if reached or self.journal.cut_short:
            narrator.starting_again(reached)
        if job.resume_from and settings.batch_size != original.batch_size:
            with contextlib.suppress(OSError, ValueError):  # the trainer says what is wrong with it
                return Checkpoint(checkpoints.linked_copy(Path(job.resume_from), copies, batch), step=0)
        return None

    def _written_by(self, launches: list[RealLaunch]) -> list[Checkpoint]:
        furthest = max((launch.training for launch in launches), default=1)
        found = [
            checkpoint
            for launch in launches
            if launch.training == furthest
            for checkpoint in checkpoints.written_by(
                self.layout, self.job, launch, self.journal.folder.log(launch.launch)
            )
        ]
        return sorted(found, key=lambda checkpoint: checkpoint.step)
