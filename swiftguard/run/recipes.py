"""Keeping what fits: the recipe for the user, and the memory of it for the next run of the same command."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from math import inf
from pathlib import Path

from swiftguard.core import Command, Job, Status, UserError, Verdict
from swiftguard.frameworks import TrainingCommand
from swiftguard.frameworks.command.invocation import PLACING_VARIABLE
from swiftguard.frameworks.file_edits import FileEdits
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.run.journal import RunJournal
from swiftguard.run.request import Request
from swiftguard.run.resolved import ResolvedJob
from swiftguard.run.spec import as_flags, standing_alone, wanted_plan
from swiftguard.run.team import Team
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.losses import is_within_budget
from swiftguard.runtime.shared.protocol import Check
from swiftguard.search import why_unguarded
from swiftguard.side_files.moving import SUFFIX, gathered
from swiftguard.store import recipe
from swiftguard.store.files import is_stream, taking_turns, write_side_files
from swiftguard.store.journal import Record
from swiftguard.store.runs import StateFolder

_MORE_MEMORY = 1.05  # with this much more than a remembered change was made for, the search is repeated
_LESS_MEMORY = 0.99


class RecipeKeeper:
    def __init__(
        self,
        request: Request,
        training: TrainingCommand,
        job: Job,
        journal: RunJournal,
        state: StateFolder,
        key: str,
        limit: Callable[[], int | None],
        team: Team,
        console: Console,
    ) -> None:
        """`limit` reads how much memory a launch would have now."""
        self._own_path = journal.folder.path / "recipe.yaml"
        self.destination = Path(request.recipe).absolute() if request.recipe else self._own_path
        self.path = self.destination  # where `document` is
        self._side_dir = self._side_dir_of(self.destination)
        self._at_the_start = _stamp(self.destination)
        self._console = console
        self.document: Record | None = None
        self.remembered_original: Settings | None = None
        self.remembered_check: Check | None = None
        self._remembers = request.remembers and not job.is_a_lone_part
        self._policy, self._training, self._journal = request.policy, training, journal
        self._state, self._key, self._limit, self._team = state, key, limit, team
        self._earlier_trials: list[Record] = []

    @property
    def keeps_an_earlier_one(self) -> bool:
        return self._is_taken(self.destination) and not is_stream(self.destination)

    def _is_taken(self, path: Path) -> bool:
        """Asked anew each time, since another run or node may have written there meanwhile."""
        return path != self._own_path and os.path.exists(path) and not self._is_this_runs(path)

    def _is_this_runs(self, path: Path) -> bool:
        written = self.document or self._journal.recipe
        return written is not None and recipe.holds(path, written)

    def recall(self, job: Job) -> Verdict | None:
        """What an earlier run of the same command found, if it still holds on every node."""
        recalled = self._state.recall(self._key) if self._remembers and not self._journal.outcomes else None
        if (
            not self._team.all_have(recalled and (recalled[0].settings, recalled[0].budget, recalled[0].plan))
            or recalled is None
        ):
            return None
        verdict, original, trials = recalled
        holds = bool(self._journal.cut_short) or self._still_holds(job, verdict, original)
        if not self._team.all_have(holds) or not holds:
            return None
        self.remembered_original, self.remembered_check, self._earlier_trials = original, verdict.check, trials
        return replace(verdict, status=Status.FITS)

    def _still_holds(self, job: Job, verdict: Verdict, original: Settings) -> bool:
        policy, limit = self._policy, self._team.least(self._limit())
        if not policy.asks_first and not is_within_budget(verdict.loss, policy):
            return False  # it was found for a question, which any loss may be
        if verdict.evidence == "first-steps" and policy.rehearse and not job.unrehearsable:
            return False
        if job.why_flags_differ and not verdict.check and (verdict.settings or original).split != original.split:
            return False
        is_measured = verdict.check is not None and not verdict.check.inconclusive
        if is_measured and why_unguarded(job, policy) and not original.trains_like(verdict.settings or original):
            return False  # no check is remembered, and nothing in this run would make another
        if not limit or not verdict.limit:
            return True
        if limit < verdict.limit * _LESS_MEMORY:
            return (verdict.peak or inf) <= limit * (1 - policy.headroom)
        return original.trains_like(verdict.settings or original) or limit <= verdict.limit * _MORE_MEMORY

    def command(self, verdict: Verdict, resolved: ResolvedJob) -> Command:
        assert verdict.settings is not None
        side_dir = self._side_dir
        plan = wanted_plan(verdict.plan, verdict.saves_above, verdict.settings)
        command = standing_alone(self._training, resolved, verdict.settings, side_dir, plan, anew=True)
        return gathered(command, side_dir)  # those of a recipe that is replayed too

    def edits_to_the_file(self, verdict: Verdict, resolved: ResolvedJob) -> FileEdits | None:
        assert verdict.settings is not None
        settings = as_flags(resolved, verdict.settings)
        return self._training.edits_to_the_file(settings, self._side_dir, resolved.original)

    def _side_dir_of(self, path: Path) -> Path:
        own = self._own_path if is_stream(path) else path
        return Path(os.path.realpath(own.parent), own.name).with_suffix(SUFFIX)

    def store(self, verdict: Verdict, resolved: ResolvedJob) -> None:
        verdict = replace(verdict, check=resolved.check)
        trials = [*self._earlier_trials, *recipe.trials_of(self._journal.outcomes, resolved.original)]
        failure = None
        try:
            self._write(self.destination, verdict, resolved, trials)
        except UserError as error:
            if self.destination == self._own_path:
                raise
            self._write(self._own_path, verdict, resolved, trials)
            failure = f"{error} The recipe is in {wording.short_path(self._own_path)} instead."
        self._journal.add_verdict(verdict, self.document)
        self._remember(verdict, resolved.original, trials)
        if failure and not self._policy.train:  # that file is all that a search is asked for
            raise UserError(failure)
        if failure:
            self._console.warn(failure)

    def _write(self, path: Path, verdict: Verdict, resolved: ResolvedJob, trials: list[Record]) -> None:
        self._side_dir = self._side_dir_of(path)
        document = self._compose(verdict, resolved, trials, path)
        write_side_files(recipe.command_of(document, path).files)
        is_to_be_trained = verdict.status is Status.FITS and self._policy.train
        with taking_turns(path):
            # What was there stays until the new recipe is certain. What came meanwhile may be a finished run's.
            if not (self._is_taken(path) and (is_to_be_trained or _stamp(path) != self._at_the_start)):
                recipe.write_recipe(path, document)
                self.path = path
                self.document = document
                return
        if not is_to_be_trained:
            self._console.warn(f"{wording.short_path(path)} was written by another run meanwhile, and is kept")
        self._write(self._own_path, verdict, resolved, trials)

    def _compose(self, verdict: Verdict, resolved: ResolvedJob, trials: list[Record], path: Path) -> Record:
        job = resolved.job
        command = self.command(verdict, resolved)
        # Devices and ports are kept only if they were typed. An empty list of devices chooses the CPU, on any machine.
        shaping = {name: value for name, value in job.env.items() if not (value and PLACING_VARIABLE.fullmatch(name))}
        return recipe.compose(
            job,
            resolved.original,
            verdict,
            replace(command, env={**shaping, **command.env}),
            trials,
            self._journal.hardware,
            self._journal.secrets,
            path,
            not resolved.by_flags,
            self._training.goes_on_from,
        )

    def _remember(self, verdict: Verdict, original: Settings, trials: list[Record]) -> None:
        if any(outcome.settled or outcome.saves_above for outcome in self._journal.outcomes[-1:]):
            self._state.forget(self._key)  # the memory may have been taken only for a while
        elif self._remembers:
            kept = replace(verdict, loss=replace(verdict.loss, examples=()), tally=None, pace=None)
            try:
                self._state.remember(self._key, kept, original, trials)
            except UserError as error:
                self._console.warn(f"the next run will search again: {error}")

    def retract(self) -> None:
        """The real run has shown it to be wrong."""
        self._state.forget(self._key)
        for path in (self.destination, self._own_path):
            with taking_turns(path), contextlib.suppress(OSError):
                if self._is_this_runs(path):
                    path.resolve().unlink()
        self.document = None


def _stamp(path: Path) -> tuple[int, int] | None:
    """Changes whenever a file is written."""
    with contextlib.suppress(OSError):
        if not is_stream(path):
            status = path.stat()
            return status.st_ino, status.st_mtime_ns
    return None
