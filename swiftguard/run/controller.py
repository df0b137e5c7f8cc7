"""One guarded training command: plan, execute, record, until there is a verdict."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from swiftguard.core import Job, Mode, Outcome, Phase, Policy, Status, Trial, UserError, Verdict
from swiftguard.frameworks import TrainingCommand
from swiftguard.probe.protocol import Resolved
from swiftguard.report.narration import Narrator
from swiftguard.run.executor import Executor, LiveLaunch
from swiftguard.run.journal import RunJournal
from swiftguard.run.recipes import RecipeKeeper
from swiftguard.run.resolved import ResolvedJob, resolve
from swiftguard.run.resuming import RunCheckpoints
from swiftguard.run.spec import launch_spec
from swiftguard.search import as_resolved, is_searchable, plan
from swiftguard.search.planner import is_rejected
from swiftguard.store.runs import RealLaunch

_WITH_A_RECIPE = (Status.FITS, Status.CANNOT_RESUME)


@dataclass
class Controller:
    training: TrainingCommand
    job: Job
    policy: Policy
    journal: RunJournal
    recipes: RecipeKeeper
    executor: Executor
    narrator: Narrator
    retry: int | None = field(default=None, init=False)  # a resumed launch that deserves a second chance
    _live: LiveLaunch | None = field(default=None, init=False)

    @property
    def resolved(self) -> ResolvedJob:
        return resolve(self.job, self.journal.outcomes, self.recipes.remembered_original or self.job.settings)

    @property
    def checkpoints(self) -> RunCheckpoints:
        return RunCheckpoints(self.training.framework.checkpoints, self.resolved.job, self.journal)

    def run(self) -> Verdict:
        try:
            verdict = self._search()
        finally:
            self._end_launch()
        with self._keeping_the_exit_code():
            if verdict.status is Status.FINISHED:
                verdict = _with_proof(verdict, self.journal.verdict)
                self.recipes.store(verdict, self.resolved)
            elif verdict.status not in _WITH_A_RECIPE:
                self.journal.add_verdict(verdict)
        return verdict

    def _search(self) -> Verdict:
        step = self._first_step()
        while True:
            if isinstance(step, Verdict):
                self._end_launch()
                if step.status not in _WITH_A_RECIPE:
                    return step
                self.recipes.store(step, self.resolved)
                self.narrator.fits(step, self.resolved.original)
                if not self.policy.train or step.status is Status.CANNOT_RESUME:
                    return step
                assert step.settings is not None
                step = Trial(Mode.REAL, step.settings)
            self._execute(step)
            step = self._plan()

    def _plan(self) -> Trial | Verdict:
        return plan(self.resolved.job, self.policy, self.journal.outcomes)

    def _first_step(self) -> Trial | Verdict:
        remembered = self.recipes.recall(self.job)
        if cut_short := self.journal.cut_short:  # its checkpoints hold for its own settings, whatever else has changed
            proof = self.journal.verdict
            if proof and proof.status is Status.FITS and proof.settings == cut_short.settings:
                return proof
            return Trial(Mode.REAL, cut_short.settings, "as before")
        if remembered:
            self.narrator.remembered()
        return remembered or self._plan()

    def _execute(self, trial: Trial) -> None:
        self.narrator.predicted(trial, self.resolved.original)
        if self._live is not None and self._can_measure(self._live, trial):
            self._record(self._live.measure(trial))
        elif trial.work is not None:  # the planner asks for its measurement again once it has seen this launch's survey
            for outcome in self._launch(trial).survey():
                self._record(outcome)
        elif trial.mode is Mode.SHORT:
            self._record(self._launch(trial).finish(self._note_the_output_folder))
        else:
            self._train(trial)

    def _can_measure(self, live: LiveLaunch, trial: Trial) -> bool:
        started = live.spec.settings
        if started.trains_like(self.job.settings):
            started = as_resolved(started, self.job, self.resolved.original)
        return trial.work is not None and trial.work.launch == started

    def _launch(self, trial: Trial) -> LiveLaunch:
        self._end_launch()
        journal, resolved, number, resume = self.journal, self.resolved, self.journal.next_launch, None
        self.narrator.launching(number, trial, resolved.original)
        if trial.mode is Mode.REAL:
            resume = self.checkpoints.resume_point(number, trial.settings, resolved.original, self.narrator)
            journal.add_real_launch(RealLaunch(number, trial.settings, time.time(), self.checkpoints.existing()))
        evaluated = any(outcome.failure.phase is Phase.EVAL for outcome in journal.outcomes if outcome.failure)
        spec = launch_spec(self.training, resolved, self.policy, journal.folder, number, trial, resume, evaluated)
        self.narrator.command(spec.command)
        self._live = self.executor.start(spec)
        return self._live

    def _train(self, trial: Trial) -> None:
        is_resumed, self.retry = self.checkpoints.newest_complete() is not None, None
        outcome = self._launch(trial).finish(self._note_the_output_folder)
        if is_searchable(self.job, outcome.failure):
            newest = self.checkpoints.newest_complete()
            self.recipes.retract()
            self._record(replace(outcome, checkpoint=newest.step) if newest else outcome)
            return
        before = next((o.failure for o in reversed(self.journal.outcomes) if o.trial.mode is Mode.REAL), None)
        if is_resumed and outcome.failure and (before is None or is_searchable(self.job, before)):
            self.retry = outcome.launch
        with self._keeping_the_exit_code():
            self._record(outcome)

    def _note_the_output_folder(self, reports: Sequence[Resolved]) -> None:
        """At once, since swiftguard may be killed before the launch ends."""
        *earlier, output_dir = (report.output_dir for report in reports)
        entry = self.journal.real_launches[-1]
        noted = replace(entry, output_dir=output_dir, training=len(reports), shares_output=output_dir in earlier)
        if noted != entry:
            with contextlib.suppress(UserError):  # a full disk must not end the training
                self.journal.add_real_launch(noted)

    def _record(self, outcome: Outcome) -> None:
        outcome = replace(outcome, rejected=is_rejected(self.job, self.journal.outcomes, outcome))
        self.narrator.outcome(outcome, self.resolved.original)
        if not (outcome.passed and outcome.trial.work):
            self._end_launch()
        self.journal.add_outcome(outcome)

    def _end_launch(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.close()

    @contextlib.contextmanager
    def _keeping_the_exit_code(self) -> Iterator[None]:
        """Once the command has had its last word, a file that cannot be written is only worth a warning."""
        try:
            yield
        except UserError as error:
            self.narrator.console.warn(str(error))


def _with_proof(finished: Verdict, proof: Verdict | None) -> Verdict:
    """A rehearsal knows more about the same settings than the real run's monitor does."""
    if proof is None or proof.settings is None or finished.settings is None:
        return finished
    if proof.settings == finished.settings and proof.evidence == "worst-case":
        return replace(proof, status=Status.FINISHED)
    has_the_same_data = finished.settings.data_limits == proof.settings.data_limits
    return replace(finished, loss=proof.loss) if has_the_same_data else finished
