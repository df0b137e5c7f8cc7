"""One guarded training command, from its journal to its verdict."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone
from math import inf
from pathlib import Path

from swiftguard.core import (
    EXIT_NO_FIT,
    EXIT_OWN_ERROR,
    Command,
    Job,
    Kind,
    Mode,
    Outcome,
    Status,
    Trial,
    UserError,
    Verdict,
)
from swiftguard.frameworks import Reading
from swiftguard.guard import checkpoints
from swiftguard.guard.launcher import Launcher
from swiftguard.guard.rehearsal import LiveRehearsal
from swiftguard.guard.request import Request, Result, TimedOut
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.report.narration import Narrator
from swiftguard.search import is_searchable, plan, typed_settings
from swiftguard.store import recipe as recipes
from swiftguard.store.codec import encode
from swiftguard.store.files import write_side_files
from swiftguard.store.fingerprint import fingerprint
from swiftguard.store.runs import RealLaunch, StateFolder, run_of
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Interrupted, Machine, Signals

_SAME_LIMIT = 1.05  # with this much more memory than a remembered change was made for, the search is repeated


class Guard:
    def __init__(
        self,
        reading: Reading,
        job: Job,
        request: Request,
        environ: Mapping[str, str],
        machine: Machine,
        signals: Signals,
        console: Console,
    ) -> None:
        self._request, self._policy, self._console, self._signals = request, request.policy, console, signals
        self._secrets = Secrets(job.command, environ)
        self._narrator = Narrator(console, job, request.policy)
        self._hardware = machine.describe(job.env.get("CUDA_VISIBLE_DEVICES"), on_cpu=job.on_cpu)
        self._state = StateFolder(Path(request.state_dir).absolute())
        self._key = fingerprint(job, self._policy, self._hardware, self._state.path)
        self._outcomes: list[Outcome] = []
        self._real_launches: list[RealLaunch] = []
        self._open_journal(job)
        self._folder = self._journal.path.parent
        self._recipe_path = Path(request.recipe).absolute() if request.recipe else self._folder / "recipe.yaml"
        deadline = time.monotonic() + (request.timeout or inf)
        typed = typed_settings(job, self._outcomes)
        self._launcher = Launcher(
            reading, job, self._policy, environ, machine, signals, console, self._secrets, self._folder, deadline, typed
        )
        self._job = job
        self._rehearsal: LiveRehearsal | None = None
        self._proof: Verdict | None = None
        self._recipe: dict[str, object] | None = None
        self._earlier_trials: list[dict[str, object]] = []

    def run(self) -> Result:
        try:
            result = self._conclude(self._search())
        except Interrupted as interrupted:
            result = Result(interrupted.exit_code, folder=str(self._folder))
        except TimedOut:
            self._end(EXIT_OWN_ERROR)
            raise
        except BaseException:
            self._journal.close()
            raise
        finally:
            self._end_rehearsal()
        self._end(result.exit_code)
        return result

    def _open_journal(self, job: Job) -> None:
        key = f"{self._key}{'r' if self._policy.train else 's'}"
        journal = self._state.unfinished(key)
        if journal is None:
            self._journal = self._state.new_journal(key)
            stored = replace(job, command=replace(self._secrets.strip(job.command)[0], files={}))
            date = datetime.now(timezone.utc).isoformat(timespec="seconds")
            self._journal.append(
                "start",
                job=encode(stored, self._secrets.hide),
                policy=encode(self._policy),
                hardware=self._hardware,
                date=date,
            )
            return
        self._journal, run = journal, run_of(journal.path.parent, journal.records)
        self._outcomes, self._real_launches = run.outcomes, run.real_launches
        torn = " Its last line was torn, and is passed over." * journal.was_torn
        self._console.say(f"going on from the journal {wording.short_path(journal.path)}, whose swiftguard died.{torn}")

    def _search(self) -> Verdict:
        verdict = self._remembered()
        while True:
            step = verdict or plan(self._job, self._policy, self._outcomes)
            verdict = None
            if isinstance(step, Verdict):
                self._end_rehearsal()
                if step.status not in (Status.FITS, Status.CANNOT_RESUME):
                    return step
                self._proof = step
                self._store(step)
                self._narrator.fits(step, self._launcher.typed)
                if not self._policy.train or step.status is Status.CANNOT_RESUME:
                    return step
                assert step.settings is not None
                step = Trial(Mode.REAL, step.settings)
            self._signals.raise_if_stopped()
            self._run(step)

    def _remembered(self) -> Verdict | None:
        recalled = self._state.recall(self._key) if self._request.remembers and not self._outcomes else None
        if recalled is None:
            return None
        verdict, typed, trials = recalled
        job = self._job
        limit = self._launcher.machine.monitor(
            job.env.get("CUDA_VISIBLE_DEVICES"),
            self._policy.memory_limit,
            on_cpu=job.on_cpu,
            ranks=job.world_size,
            is_trial=False,
        ).limit
        if limit and verdict.limit:
            has_less = limit < verdict.limit * 0.99 and (verdict.peak or inf) > limit * (1 - self._policy.headroom)
            if has_less or (verdict.settings != typed and limit > verdict.limit * _SAME_LIMIT):
                return None
        if verdict.evidence == "first-steps" and self._policy.rehearse and not job.unrehearsable:
            return None
        self._console.say("using the recipe remembered from an earlier run of this command")
        self._launcher.typed, self._earlier_trials = typed, trials
        return replace(verdict, status=Status.FITS)

    def _run(self, trial: Trial) -> None:
        if (
            trial.work is not None
            and self._rehearsal is not None
            and self._rehearsal.settings in self._launches_for(trial)
        ):
            self._record(self._rehearsal.run(trial))
            return
        self._end_rehearsal()
        number = 1 + max(
            [0, *(outcome.launch for outcome in self._outcomes), *(real.launch for real in self._real_launches)]
        )
        self._narrator.launching(number, trial, self._launcher.typed)
        if trial.mode is Mode.REAL:
            self._train(number, trial)
        elif trial.mode is Mode.SHORT:
            self._record(self._launcher.short(number, trial))
        else:  # the planner asks for its rung again once it has seen this launch's survey
            launch = (
                trial.work.launch if trial.work and trial.work.launch != self._launcher.typed else self._job.settings
            )
            assert trial.work is not None
            self._rehearsal = LiveRehearsal(
                self._launcher, number, replace(trial, work=replace(trial.work, launch=launch))
            )
            for outcome in self._rehearsal.survey():
                self._record(outcome)

    def _launches_for(self, trial: Trial) -> tuple[object, ...]:
        assert trial.work is not None
        return (
            (trial.work.launch, self._job.settings)
            if trial.work.launch == self._launcher.typed
            else (trial.work.launch,)
        )

    def _train(self, number: int, trial: Trial) -> None:
        resume = self._resume_point(number, trial)
        entry = RealLaunch(number, trial.settings, time.time(), checkpoints.existing(self._launcher.job))
        self._journal.append("real", launch=encode(entry))
        self._real_launches.append(entry)
        outcome = self._launcher.real(number, trial, resume)
        if self._signals.stop is not None and not outcome.passed:
            raise Interrupted(outcome.exit_code or 128 + self._signals.stop)
        if is_searchable(self._job, outcome.failure):
            self._retract_recipe()
            newest = self._newest_checkpoint()
            outcome = replace(outcome, checkpoint=newest and newest.step)
        try:
            self._record(outcome)
        except UserError as error:
            if not outcome.passed:
                raise
            self._console.warn(str(error))

    def _resume_point(self, number: int, trial: Trial) -> Path | None:
        newest, typed = self._newest_checkpoint(), self._job.resume_from
        reached = max((o.step or 0 for o in self._outcomes if o.trial.mode is Mode.REAL), default=0)
        batch = trial.settings.batch_size * (self._job.data_parallel if self._job.world_size == 1 else 1)
        if newest is not None:
            again = f"; {reached - newest.step} steps are run again" * (reached > newest.step)
            self._console.say(f"resuming from step {newest.step}, {wording.short_path(newest.path)}{again}")
            return checkpoints.linked_copy(newest.path, self._folder / f"resume-{number}", batch)
        if reached:
            self._console.warn(f"there is no complete checkpoint, so training starts again: {reached} steps are lost")
        if typed and trial.settings.batch_size != self._launcher.typed.batch_size:
            with contextlib.suppress(OSError, ValueError):  # the trainer says what is wrong with it
                return checkpoints.linked_copy(Path(typed), self._folder / f"resume-{number}", batch)
        return None

    def _checkpoints(self) -> list[checkpoints.Checkpoint]:
        job, log_path = self._launcher.job, self._launcher.log_path
        found = [
            found
            for entry in self._real_launches
            for found in checkpoints.written_by(job, entry, log_path(entry.launch))
        ]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def _newest_checkpoint(self) -> checkpoints.Checkpoint | None:
        return next(
            (found for found in reversed(self._checkpoints()) if checkpoints.is_complete(found, self._job.world_size)),
            None,
        )

    def _record(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        if self._launcher.typed == self._job.settings:
            self._launcher.typed = typed_settings(self._job, self._outcomes)
        if outcome.ranks and outcome.ranks != self._job.world_size:
            parallel = max(1, self._job.data_parallel * outcome.ranks // self._job.world_size)
            self._job = replace(self._job, world_size=outcome.ranks, data_parallel=parallel)
        self._narrator.outcome(outcome)
        if not outcome.passed:
            self._end_rehearsal()
        self._journal.append("outcome", outcome=encode(outcome, self._secrets.hide))

    def _end_rehearsal(self) -> None:
        rehearsal, self._rehearsal = self._rehearsal, None
        if rehearsal is not None:
            rehearsal.close()

    def _recipe_command(self, verdict: Verdict) -> Command:
        assert verdict.settings is not None
        command = self._launcher.command(verdict.settings, self._recipe_path.with_suffix(".files"))
        return replace(command, env={**self._job.env, **command.env})

    def _store(self, verdict: Verdict) -> None:
        typed, command = self._launcher.typed, self._recipe_command(verdict)
        trials = [*self._earlier_trials, *recipes.trials_of(self._outcomes, typed)]
        document = recipes.compose(self._job, typed, verdict, command, trials, self._hardware, self._secrets)
        write_side_files(document.get("files", {}))
        recipes.write_recipe(self._recipe_path, document)
        self._recipe = document
        self._journal.append("verdict", verdict=encode(verdict, self._secrets.hide), recipe=document)
        if self._request.remembers:
            self._state.remember(self._key, replace(verdict, loss=replace(verdict.loss, examples=())), typed, trials)

    def _retract_recipe(self) -> None:
        """The real run has shown it to be wrong."""
        self._state.forget(self._key)
        if self._recipe is not None:
            self._recipe = None
            self._recipe_path.unlink(missing_ok=True)

    def _conclude(self, verdict: Verdict) -> Result:
        if verdict.status is Status.FINISHED:
            verdict = self._with_proof(verdict)
            try:
                self._store(verdict)
            except UserError as error:  # the training is done, and its exit code stands
                self._console.warn(str(error))
        elif verdict.status is not Status.FITS and verdict.status is not Status.CANNOT_RESUME:
            self._journal.append("verdict", verdict=encode(verdict, self._secrets.hide))
        if verdict.status is Status.FAILED:
            return Result(self._failed(verdict), verdict, str(self._folder))
        if verdict.status in (Status.NO_FIT, Status.OUT_OF_TRIALS):
            self._narrator.no_fit(verdict, self._launcher.typed)
            self._name_checkpoint("the newest checkpoint")
            self._console.say(f"the logs are in {wording.short_path(self._folder)}")
            return Result(EXIT_NO_FIT, verdict, str(self._folder))
        edits = self._summarise(verdict)
        exit_code = EXIT_NO_FIT if verdict.status is Status.CANNOT_RESUME else 0
        return Result(
            exit_code, verdict, str(self._folder), self._recipe and str(self._recipe_path), self._recipe, edits
        )

    def _with_proof(self, finished: Verdict) -> Verdict:
        """A rehearsal knows more about the same settings than the real run's monitor does."""
        proof = self._proof
        if proof is None or proof.settings is None or finished.settings is None:
            return finished
        if proof.settings == finished.settings and proof.evidence == "worst-case":
            return replace(proof, status=Status.FINISHED)
        changed = finished.settings.changes_from(proof.settings)
        return finished if "max_length" in changed or "max_pixels" in changed else replace(finished, loss=proof.loss)

    def _summarise(self, verdict: Verdict) -> dict[str, str]:
        say, typed = self._console.say, self._launcher.typed
        assert verdict.settings is not None
        command = self._secrets.strip(
            self._launcher.command(verdict.settings, self._recipe_path.with_suffix(".files"))
        )[0]
        if verdict.status is Status.FINISHED:
            say(
                f"finished: {wording.changes(verdict.settings, typed)}; effective batch {typed.window * self._job.data_parallel}",
                "green",
            )
            self._narrator.data_loss(verdict, typed)
            self._name_checkpoint("the final checkpoint")
        elif verdict.status is Status.CANNOT_RESUME:
            say(
                "stopped: a checkpoint does not survive this change, so the run cannot go on with it. To start again, replay the recipe.",
                "red",
            )
            self._name_checkpoint("the newest checkpoint")
        if verdict.settings != typed:
            say(f"to run it without swiftguard:\n  {wording.shell_line(command)}")
        if self._recipe is not None:
            say(f"the recipe is {wording.short_path(self._recipe_path)}")
        return wording.edits(self._job.command, command)

    def _name_checkpoint(self, which: str) -> None:
        if found := self._checkpoints():
            self._console.say(f"{which} is {wording.short_path(found[-1].path)}")

    def _failed(self, verdict: Verdict) -> int:
        last, capture = self._outcomes[-1], self._launcher.last_capture
        if last.trial.mode is not Mode.REAL and capture is not None and not self._request.keeps_output:
            capture.replay()
        failure = verdict.failure
        if failure is not None and failure.kind is not Kind.OTHER_ERROR:
            self._console.say(failure.advice or wording.failure(failure))
        if self._job.unsearchable and is_searchable(self._job, failure):
            self._console.say(f"not searched: {self._job.unsearchable}")
        return last.exit_code or os.EX_SOFTWARE

    def _end(self, exit_code: int) -> None:
        with contextlib.suppress(UserError):
            self._journal.append("end", exit_code=exit_code)
        self._journal.close()
