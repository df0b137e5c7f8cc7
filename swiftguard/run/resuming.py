"""Each launch of the real run goes on from the newest complete checkpoint of those before."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from swiftguard.core import Job, Mode
from swiftguard.frameworks import CheckpointLayout
from swiftguard.frameworks.framework import TRAINER_STATE
from swiftguard.report.narration import Narrator
from swiftguard.run import checkpoints
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.journal import RunJournal
from swiftguard.run.team import Team
from swiftguard.runtime.shared.knobs import KNOBS, Settings
from swiftguard.store.runs import RealLaunch


@dataclass(frozen=True)
class RunCheckpoints:
    layout: CheckpointLayout
    job: Job
    journal: RunJournal
    team: Team

    def existing(self) -> tuple[str, ...]:
        known = (real.output_dir for real in reversed(self.journal.real_launches) if real.output_dir)
        return checkpoints.existing(self.layout, next(known, self.job.output_dir))

    def final(self) -> Checkpoint | None:
        """It may hold weights only."""
        launches = self.journal.real_launches
        return next(reversed(self._written_by(launches[-1:]) or self._written_by(launches)), None)

    def product(self) -> Path | None:
        """The folder with a finished run's checkpoints, or with its model."""
        folders = (folder for launch in reversed(self.journal.real_launches) for folder in self.folders_of(launch))
        return next(folders, None)

    def folders_of(self, launch: RealLaunch) -> list[Path]:
        """Those that hold its checkpoints. With none, the output folder, to which a script may have saved its model."""
        folders = list(dict.fromkeys(found.output_dir for found in self._written_by([launch])))
        output_dir = launch.output_dir or self.job.output_dir
        if folders or output_dir is None:
            return folders
        has_a_model = any(Path(output_dir).glob("*config.json"))
        return [Path(output_dir)] if has_a_model else []

    def newest_complete(self) -> Checkpoint | None:
        newest_first = reversed(self._written_by(self.journal.real_launches))
        return next(filter(self._is_complete, newest_first), None)

    def compare(self) -> None:
        """With the other nodes: the run can resume only from one that each of them has."""

        def own() -> dict[Checkpoint, Sequence[int]]:
            written = self._written_by(self.journal.real_launches)
            return {found: self._ranks_needed(found) for found in written if self._is_complete_here(found)}

        self.team.compare_checkpoints(own, self.job.world_size)

    def _is_complete(self, checkpoint: Checkpoint) -> bool:
        return self.team.all_hold(checkpoint) and self._is_complete_here(checkpoint)

    def _is_complete_here(self, checkpoint: Checkpoint) -> bool:
        ranks, needed = self.job.world_size, self._ranks_needed(checkpoint)
        return not self.job.why_not_resumed and checkpoints.is_complete(self.layout, checkpoint, ranks, needed)

    def _ranks_needed(self, checkpoint: Checkpoint) -> Sequence[int]:
        ranks = self.job.world_size
        return range(ranks) if self.team.size == 1 else checkpoints.ranks_in(self.layout, checkpoint, ranks)

    def furthest_here(self) -> Checkpoint | None:
        """As far as this node can tell, for a run that ends with no further word between the nodes."""
        newest_first = reversed(self._written_by(self.journal.real_launches))
        found = (self.furthest(), next(filter(self._is_complete_here, newest_first), None))
        return max(filter(None, found), key=lambda found: found.step, default=None)

    def furthest(self, settings: Settings | None = None) -> Checkpoint | None:
        """The guard's own count too, but hold no setting back: they are passed over if `settings` cannot use them."""
        found = [
            checkpoint
            for launch in self.journal.real_launches
            if launch.training == 1
            if all(KNOBS[name].survives_resume for name in launch.settings.changes_from(settings or launch.settings))
            for checkpoint in checkpoints.saved_in(self.journal.folder.saved(launch.launch))
            if self._is_complete(checkpoint)
        ]
        return max(filter(None, (self.newest_complete(), *found)), key=lambda found: found.step, default=None)

    def remove_the_guards(self) -> None:
        shutil.rmtree(self.journal.folder.carried, ignore_errors=True)
        for launch in self.journal.real_launches:
            shutil.rmtree(self.journal.folder.saved(launch.launch), ignore_errors=True)
        self._remove_stops(before=inf)

    def _remove_stops(self, before: float) -> None:
        """A job may be pre-empted many times, and no save_total_limit counts these."""
        for launch in self.journal.real_launches:
            for found in self._written_by([launch]):
                if found.is_of_a_stop and found.step < before:
                    shutil.rmtree(found.path, ignore_errors=True)
                    with contextlib.suppress(OSError):
                        found.path.parent.rmdir()

    def move_unused_output(self) -> None:
        launch, folder = self.journal.real_launches[-1], self.journal.folder
        log, to = folder.log(launch.launch), folder.unused_output(launch.launch)
        checkpoints.move_unused_output(self.layout, self.job, launch, log, to)

    def resume_point(
        self, number: int, settings: Settings, original: Settings, narrator: Narrator
    ) -> Checkpoint | None:
        """`settings` are those that the launch starts with."""
        job, copies = self.job, self.journal.folder.path / f"resume-{number}"
        reached = max((o.step or 0 for o in self.journal.outcomes if o.trial.mode is Mode.REAL), default=0)
        batch = settings.batch_size * (job.data_parallel if job.world_size == 1 else 1)
        self.compare()  # one node may have lost a checkpoint during the search
        if newest := self.furthest(settings):
            narrator.resuming(newest.path, newest.step, reached)
            self._remove_stops(before=newest.step)
            if self.layout.marker != TRAINER_STATE:  # no other checkpoint dictates a batch size
                return newest
            is_as_typed = settings.asks_like(original)  # whose batch size may be only a guess
            return replace(newest, path=checkpoints.linked_copy(newest.path, copies, None if is_as_typed else batch))
        if reached or ((cut_short := self.journal.cut_short) and not cut_short.rehearses):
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
