"""The end of a guarded command: the closing words and the result."""

from __future__ import annotations

from dataclasses import dataclass

from swiftguard.core import EXIT_HUNG, EXIT_NO_FIT, Kind, Mode, Status, Verdict
from swiftguard.report import wording
from swiftguard.report.narration import Narrator
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.history import RunJournal
from swiftguard.run.launcher import Launcher
from swiftguard.run.recipes import RecipeKeeper
from swiftguard.run.request import Request, Result
from swiftguard.run.training import Training
from swiftguard.search import is_searchable


@dataclass(frozen=True)
class Closing:
    request: Request
    launcher: Launcher
    history: RunJournal
    training: Training
    recipes: RecipeKeeper
    narrator: Narrator

    def of(self, verdict: Verdict) -> Result:
        if verdict.status is Status.FAILED:
            return Result(self._failed(verdict), verdict, str(self.history.folder))
        if verdict.status in (Status.NO_FIT, Status.OUT_OF_TRIALS):
            self.narrator.no_fit(verdict, self.launcher.original)
            self._name("the newest checkpoint", self.training.newest_complete_checkpoint())
            if self.recipes.keeps_an_earlier_one:
                self.launcher.console.say(f"the earlier recipe {wording.short_path(self.recipes.destination)} is kept")
            self.launcher.console.say(f"the logs are in {wording.short_path(self.history.folder)}")
            return Result(EXIT_NO_FIT, verdict, str(self.history.folder))
        return self._found(verdict)

    def _found(self, verdict: Verdict) -> Result:
        assert verdict.settings is not None
        launcher, recipes = self.launcher, self.recipes
        say, original = launcher.console.say, launcher.original
        if verdict.status is Status.FINISHED:
            effective_batch = original.rows_per_step * launcher.job.data_parallel
            say(f"finished: {wording.changes(verdict.settings, original)}; effective batch {effective_batch}", "green")
            self.narrator.data_loss(verdict, original)
            self._name("the final checkpoint", self.training.final_checkpoint())
        elif verdict.status is Status.CANNOT_RESUME:
            say(
                "stopped: a checkpoint does not survive this change, so the run cannot go on with it. "
                "To start again, replay the recipe.",
                "red",
            )
            self._name("the newest checkpoint", self.training.newest_complete_checkpoint())
        command, omitted = launcher.secrets.strip(recipes.command(verdict.settings))
        if verdict.settings != original:
            launcher.console.say_exactly(f"to run it without swiftguard:\n  {wording.shell_line(command)}")
            if omitted:
                say(f"left out as secret, and yours to supply: {', '.join(omitted)}")
        if recipes.document is not None:
            say(f"the recipe is {wording.short_path(recipes.path)}")
        return Result(
            EXIT_NO_FIT if verdict.status is Status.CANNOT_RESUME else 0,
            verdict,
            str(self.history.folder),
            str(recipes.path) if recipes.document else None,
            recipes.document,
            wording.edits(launcher.secrets.strip(launcher.job.command)[0], command),
        )

    def _failed(self, verdict: Verdict) -> int:
        job, console, capture = self.launcher.job, self.launcher.console, self.launcher.last_capture
        last, failure = self.history.outcomes[-1], verdict.failure
        if last.trial.mode is not Mode.REAL and capture is not None and not self.request.keeps_output:
            capture.replay()
            if not capture.ends_a_line:
                console.end_line()
        if failure is not None and failure.kind is not Kind.OTHER_ERROR:
            console.say(failure.advice or wording.failure(failure))
            self._name("the newest checkpoint", self.training.newest_complete_checkpoint())
        if job.unsearchable and is_searchable(job, failure):
            console.say(f"not searched: {job.unsearchable}")
        if last.exit_code is None:  # a rehearsal reported its OOM, and was ended
            return EXIT_NO_FIT
        return last.exit_code or EXIT_HUNG

    def _name(self, which: str, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            self.launcher.console.say(f"{which} is {wording.short_path(checkpoint.path)}")
