"""The real run: each launch of it goes on from the newest complete checkpoint of those before."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path

from swiftguard.core import Mode, Outcome, Status, Trial, UserError, Verdict
from swiftguard.report import wording
from swiftguard.run import checkpoints
from swiftguard.run.channel import Event
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.history import RunJournal
from swiftguard.run.launcher import Launcher
from swiftguard.search import is_searchable
from swiftguard.store.runs import End, RealLaunch
from swiftguard.supervise import Interrupted


class Training:
    def __init__(self, launcher: Launcher, history: RunJournal) -> None:
        self._launcher = launcher
        self._history = history
        self._retry: int | None = None

    def launch(self, number: int, trial: Trial) -> Outcome:
        launcher = self._launcher
        is_resumed, self._retry = self.newest_complete_checkpoint() is not None, None
        resume = self._resume_point(number, trial)
        launcher.wait_for_memory()
        known = (real.output_dir for real in reversed(self._history.real_launches) if real.output_dir)
        existing = checkpoints.existing(launcher.reading.framework.checkpoints, next(known, launcher.job.output_dir))
        self._history.add_real_launch(RealLaunch(number, trial.settings, time.time(), existing))
        outcome = launcher.real(number, trial, resume, self._note_the_output_folder)
        if launcher.signals.stop is not None:  # a trainer that saves and exits with 0 has not finished either
            raise Interrupted(0 if outcome.passed else outcome.exit_code or 128 + launcher.signals.stop)
        if is_searchable(launcher.job, outcome.failure) and (newest := self.newest_complete_checkpoint()):
            return replace(outcome, checkpoint=newest.step)
        before = next((o for o in reversed(self._history.outcomes) if o.trial.mode is Mode.REAL), None)
        if is_resumed and self._failed_otherwise(outcome) and not (before and self._failed_otherwise(before)):
            self._retry = number
        return outcome

    def end(self, exit_code: int, verdict: Verdict | None) -> End:
        """A resumed launch that fails, but not for memory, gets a second chance when the command is typed again."""
        newest = self.newest_complete_checkpoint() if verdict is None or verdict.status is not Status.FINISHED else None
        if newest and self._retry and verdict and verdict.status is Status.FAILED:
            self._launcher.console.say(f"the same command will resume once more, from step {newest.step}")
            return End(exit_code, str(newest.path), self._retry)
        return End(exit_code, str(newest.path) if newest else None)

    def final_checkpoint(self) -> Checkpoint | None:
        """It may hold weights only."""
        return next(reversed(self._checkpoints(self._history.real_launches[-1:]) or self._checkpoints()), None)

    def newest_complete_checkpoint(self) -> Checkpoint | None:
        ranks = self._launcher.job.world_size
        return next((found for found in reversed(self._checkpoints()) if checkpoints.is_complete(found, ranks)), None)

    def _note_the_output_folder(self, reports: list[Event]) -> None:
        """At once, since swiftguard may be killed before the launch ends."""
        *earlier, output_dir = (report["output_dir"] for report in reports)
        entry, training = self._history.real_launches[-1], len(reports)
        noted = replace(entry, output_dir=output_dir, training=training, shares_output=output_dir in earlier)
        if noted != entry:
            with contextlib.suppress(UserError):  # a full disk must not end the training
                self._history.add_real_launch(noted)

    def _failed_otherwise(self, outcome: Outcome) -> bool:
        return outcome.failure is not None and not is_searchable(self._launcher.job, outcome.failure)

    def _checkpoints(self, launches: list[RealLaunch] | None = None) -> list[Checkpoint]:
        job, log_path = self._launcher.job, self._launcher.log_path
        launches = launches or self._history.real_launches
        furthest = max((launch.training for launch in launches), default=1)
        found = [
            checkpoint
            for launch in launches
            if launch.training == furthest
            for checkpoint in checkpoints.written_by(
                self._launcher.reading.framework.checkpoints, job, launch, log_path(launch.launch)
            )
        ]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def _resume_point(self, number: int, trial: Trial) -> Checkpoint | None:
        job, console = self._launcher.job, self._launcher.console
        reached = max((o.step or 0 for o in self._history.outcomes if o.trial.mode is Mode.REAL), default=0)
        batch = trial.settings.batch_size * (job.data_parallel if job.world_size == 1 else 1)
        copies = self._history.folder / f"resume-{number}"
        if newest := self.newest_complete_checkpoint():
            again = f"; {wording.steps(reached - newest.step)} will be run again" * (reached > newest.step)
            console.say(f"resuming from step {newest.step}, {wording.short_path(newest.path)}{again}")
            is_as_typed = trial.settings.trains_like(self._launcher.original)  # whose batch size may be only a guess
            return replace(newest, path=checkpoints.linked_copy(newest.path, copies, None if is_as_typed else batch))
        if reached or self._history.cut_short:
            start = f"from {wording.short_path(job.resume_from)}" if job.resume_from else "from the beginning"
            lost = f", losing {wording.steps(reached)}" * bool(reached and not job.resume_from)
            console.warn(f"this run has no complete checkpoint, so training starts again {start}{lost}")
        if job.resume_from and trial.settings.batch_size != self._launcher.original.batch_size:
            with contextlib.suppress(OSError, ValueError):  # the trainer says what is wrong with it
                return Checkpoint(checkpoints.linked_copy(Path(job.resume_from), copies, batch), step=0)
        return None
