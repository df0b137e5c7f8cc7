"""One guarded training command: ask the planner, launch, record, until there is a verdict."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from pathlib import Path

from swiftguard.core import EXIT_OWN_ERROR, Job, Mode, Outcome, Phase, Status, Trial, UserError, Verdict
from swiftguard.frameworks import TrainingCommand
from swiftguard.report.console import Console
from swiftguard.report.narration import Narrator
from swiftguard.run.closing import Closing
from swiftguard.run.history import RunJournal
from swiftguard.run.launcher import Launcher
from swiftguard.run.recipes import RecipeKeeper
from swiftguard.run.rehearsal import LiveRehearsal
from swiftguard.run.request import Request, Result, TimedOut
from swiftguard.run.training import Training
from swiftguard.search import as_resolved, is_searchable, original_settings, plan
from swiftguard.search.planner import is_rejected
from swiftguard.store.fingerprint import fingerprint
from swiftguard.store.runs import StateFolder
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Interrupted, Machine, Signals

_WITH_A_RECIPE = (Status.FITS, Status.CANNOT_RESUME)


class Guard:
    def __init__(
        self,
        reading: TrainingCommand,
        job: Job,
        request: Request,
        environ: Mapping[str, str],
        machine: Machine,
        signals: Signals,
        console: Console,
    ) -> None:
        policy, secrets = request.policy, Secrets(job.command, environ)
        hardware = machine.describe(job.env.get("CUDA_VISIBLE_DEVICES"), on_cpu=job.on_cpu)
        state = StateFolder(Path(request.state_dir).absolute())
        key = fingerprint(job, policy, hardware, state.path)
        deadline = time.monotonic() + (request.timeout or inf)
        self._history = history = RunJournal.open(state, key, job, policy, hardware, secrets, console)
        self._launcher = launcher = Launcher(
            reading, job, policy, environ, machine, signals, console, secrets, history.folder, deadline, job.settings
        )
        self._narrator = Narrator(console, job, policy)
        self._training = Training(launcher, history)
        self._recipes = RecipeKeeper(request, launcher, history, state, key, hardware)
        self._closing = Closing(request, launcher, history, self._training, self._recipes, self._narrator)
        self._rehearsal: LiveRehearsal | None = None
        self._learn_from_the_trainer()

    def run(self) -> Result:
        exit_code = verdict = None
        try:
            result = self._conclude(self._search())
            exit_code, verdict = result.exit_code, result.verdict
        except Interrupted as interrupted:
            exit_code = interrupted.exit_code
            result = Result(exit_code, folder=str(self._history.folder))
        except TimedOut:
            exit_code = EXIT_OWN_ERROR
            raise
        except UserError as error:  # after a full disk it can go on, but not with a command that cannot be run
            exit_code = None if error.exit_code == EXIT_OWN_ERROR else error.exit_code
            raise
        finally:
            self._end_rehearsal()
            self._launcher.tidy()
            self._history.close(None if exit_code is None else self._training.end(exit_code, verdict))
        return result

    def _search(self) -> Verdict:
        launcher = self._launcher
        step = self._first_step()
        while True:
            if isinstance(step, Verdict):
                self._end_rehearsal()
                if step.status not in _WITH_A_RECIPE:
                    return step
                self._recipes.store(step)
                self._narrator.fits(step, launcher.original)
                if not launcher.policy.train or step.status is Status.CANNOT_RESUME:
                    return step
                assert step.settings is not None
                step = Trial(Mode.REAL, step.settings)
            launcher.signals.raise_if_stopped()
            self._run(step)
            step = self._plan()

    def _plan(self) -> Trial | Verdict:
        return plan(self._launcher.job, self._launcher.policy, self._history.outcomes)

    def _first_step(self) -> Trial | Verdict:
        remembered = self._recipes.recall()
        if cut_short := self._history.cut_short:  # its checkpoints hold for its own settings, whatever else has changed
            proof = self._history.verdict
            if proof and proof.status is Status.FITS and proof.settings == cut_short.settings:
                return proof
            return Trial(Mode.REAL, cut_short.settings, "as before")
        if remembered:
            self._launcher.console.say("using the recipe remembered from an earlier run of this command")
        return remembered or self._plan()

    def _run(self, trial: Trial) -> None:
        launcher = self._launcher
        if trial.work is not None and self._rehearsal is not None and self._rehearsal.settings == trial.work.launch:
            self._record(self._rehearsal.run(trial))
            return
        self._end_rehearsal()
        number = self._history.next_launch
        self._narrator.launching(number, trial, launcher.original)
        if trial.work is not None:  # the planner asks for its rung again once it has seen this launch's survey
            phases = [outcome.failure.phase for outcome in self._history.outcomes if outcome.failure]
            self._rehearsal = LiveRehearsal(launcher, number, trial, has_evaluated=Phase.EVAL in phases)
            for outcome in self._rehearsal.survey():
                self._record(outcome)
        elif trial.mode is Mode.SHORT:
            self._record(launcher.short(number, trial))
        else:
            self._train(number, trial)

    def _train(self, number: int, trial: Trial) -> None:
        outcome = self._training.launch(number, trial)
        if is_searchable(self._launcher.job, outcome.failure):
            self._recipes.retract()
            self._record(outcome)
        else:
            with self._keeping_the_exit_code():
                self._record(outcome)

    def _record(self, outcome: Outcome) -> None:
        outcome = replace(outcome, rejected=is_rejected(self._launcher.job, self._history.outcomes, outcome))
        self._narrator.outcome(outcome, self._launcher.original)
        if not outcome.passed:
            self._end_rehearsal()
        self._history.add_outcome(outcome)
        self._learn_from_the_trainer()

    def _learn_from_the_trainer(self) -> None:
        """What it resolved overrides what parsing guessed."""
        launcher, job, outcomes = self._launcher, self._launcher.job, self._history.outcomes
        launcher.training = next((outcome.training for outcome in outcomes if outcome.resolved), None)
        if launcher.original == job.settings:
            launcher.original = original_settings(job, outcomes)
            if self._rehearsal is not None and self._rehearsal.settings.trains_like(job.settings):
                self._rehearsal.settings = as_resolved(self._rehearsal.settings, job, launcher.original)
        ranks = next((outcome.ranks for outcome in reversed(outcomes) if outcome.ranks), job.world_size)
        if ranks != job.world_size:
            parallel = max(1, job.data_parallel * ranks // job.world_size)
            launcher.job = replace(job, world_size=ranks, data_parallel=parallel)

    def _end_rehearsal(self) -> None:
        rehearsal, self._rehearsal = self._rehearsal, None
        if rehearsal is not None:
            rehearsal.close()

    def _conclude(self, verdict: Verdict) -> Result:
        with self._keeping_the_exit_code():
            if verdict.status is Status.FINISHED:
                verdict = _with_proof(verdict, self._history.verdict)
                self._recipes.store(verdict)
            elif verdict.status not in _WITH_A_RECIPE:
                self._history.add_verdict(verdict)
        return self._closing.of(verdict)

    @contextlib.contextmanager
    def _keeping_the_exit_code(self) -> Iterator[None]:
        """Once the command has had its last word, a file that cannot be written is only worth a warning."""
        try:
            yield
        except UserError as error:
            self._launcher.console.warn(str(error))


def _with_proof(finished: Verdict, proof: Verdict | None) -> Verdict:
    """A rehearsal knows more about the same settings than the real run's monitor does."""
    if proof is None or proof.settings is None or finished.settings is None:
        return finished
    if proof.settings == finished.settings and proof.evidence == "worst-case":
        return replace(proof, status=Status.FINISHED)
    return (
        replace(finished, loss=proof.loss) if finished.settings.data_limits == proof.settings.data_limits else finished
    )
