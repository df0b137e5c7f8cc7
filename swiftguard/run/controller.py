"""One guarded training command: plan, execute, record, until there is a verdict."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from swiftguard.core import DataLoss, Job, Mode, Outcome, Phase, Policy, Status, Trial, UserError, Verdict
from swiftguard.frameworks import TrainingCommand
from swiftguard.report.data_loss import with_places
from swiftguard.report.narration import Narrator
from swiftguard.run.consent import Consent
from swiftguard.run.executor import Executor, LiveLaunch
from swiftguard.run.journal import RunJournal
from swiftguard.run.launch import Listener
from swiftguard.run.recipes import RecipeKeeper
from swiftguard.run.resolved import ResolvedJob, resolve
from swiftguard.run.resuming import RunCheckpoints
from swiftguard.run.spec import Purpose, Specs
from swiftguard.run.team import Disagreement, Team
from swiftguard.runtime.shared.knobs import KNOBS, Settings
from swiftguard.runtime.shared.protocol import Resolved
from swiftguard.search import as_resolved, is_searchable, plan, why_throwaway, why_unguarded
from swiftguard.search.asking import search_for
from swiftguard.search.history import History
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
    consent: Consent
    team: Team = field(default_factory=Team)
    retry: int | None = field(default=None, init=False)  # a resumed launch that deserves a second chance
    resolved: ResolvedJob = field(init=False)
    _live: LiveLaunch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._resolve()

    def _resolve(self) -> None:
        """After anything new is known."""
        original = self.recipes.remembered_original or self.job.settings
        found = resolve(self.job, self.policy, self.journal.outcomes, original, self.recipes.remembered_check)
        if found.check and found.check.vision_names is not None:
            found = replace(found, job=self.training.learn_the_model(found.job, found.check.vision_names))
        self.resolved = found

    @property
    def _history(self) -> History:
        return History(self.resolved.job, self.policy, self.journal.outcomes)

    @property
    def _specs(self) -> Specs:
        return Specs(self.training, self.resolved, self.policy, self.journal.folder)

    @property
    def checkpoints(self) -> RunCheckpoints:
        return RunCheckpoints(self.training.framework.checkpoints, self.resolved.job, self.journal, self.team)

    def run(self) -> Verdict:
        try:
            verdict = self._search()
        except Disagreement as disagreement:
            if self._has_trained:  # starting again as typed would throw its steps away
                raise UserError(f"the run cannot go on: {disagreement}. Its checkpoints are kept.") from None
            raise
        finally:
            self._end_launch()
        with self._keeping_the_exit_code():
            if verdict.status is Status.FINISHED:
                verdict = _with_proof(self._counted(verdict), self.journal.verdict)
                self.recipes.store(verdict, self.resolved)
                self.checkpoints.remove_the_guards()
            elif verdict.status is Status.NOT_ACCEPTED:
                self.recipes.store(verdict, self.resolved)
            elif verdict.status not in _WITH_A_RECIPE:
                self.journal.add_verdict(verdict)
        return verdict

    def _search(self) -> Verdict:
        step = self._first_step()
        while True:
            if isinstance(step, Verdict) and step.status not in _WITH_A_RECIPE:
                return step
            self.team.agree(step, self.resolved, self.policy, self.journal.outcomes)
            if isinstance(step, Verdict):
                step = self._counted(step)
                step = replace(step, loss=with_places(step.loss, self.job))
                self.recipes.store(step, self.resolved)
                self.narrator.fits(step, self.resolved.original)
                self.narrator.checked(
                    step.settings,
                    self.resolved.original,
                    self.resolved.job,
                    self.resolved.check,
                    by_flags=self.resolved.by_flags,
                )
                if not self.policy.train or step.status is Status.CANNOT_RESUME:
                    return step
                assert step.settings is not None
                step = Trial(Mode.REAL, step.settings, plan=step.plan)
            if step.mode is Mode.REAL and not self.consent.is_given(loss := self._loss_with(step.settings)):
                proof = self._proof(step) or Verdict(Status.FITS, step.settings, loss=loss)
                return replace(proof, status=Status.NOT_ACCEPTED)
            self._execute(step)
            step = self._plan()

    def _loss_with(self, settings: Settings) -> DataLoss:
        """As far as a survey can tell, or an earlier verdict of this run: a remembered one has no survey."""
        earlier = self.journal.verdict
        proven = earlier.settings if earlier else None
        if earlier and proven and proven.data_limits == settings.data_limits:
            return earlier.loss
        if settings.data_limits in (self.job.settings.data_limits, self.resolved.original.data_limits):
            return DataLoss()
        loss = self._history.loss_of(settings)
        if loss.rows is None and earlier and proven and proven.max_length == settings.max_length:
            return replace(earlier.loss, images_scaled=loss.images_scaled, frames=loss.frames)  # no row gets longer
        return loss

    def _counted(self, verdict: Verdict) -> Verdict:
        assert verdict.settings is not None
        is_counted = None not in (verdict.loss.rows, verdict.loss.images_scaled, verdict.loss.frames)
        return verdict if is_counted else replace(verdict, loss=self._loss_with(verdict.settings))

    def _plan(self) -> Trial | Verdict:
        return plan(self.resolved.job, self.policy, self.journal.outcomes)

    def _first_step(self) -> Trial | Verdict:
        remembered = self.recipes.recall(self.job)
        self._resolve()
        self.checkpoints.compare()
        cut_short = self.journal.cut_short  # its checkpoints hold for its own settings, whatever else has changed
        if cut_short and (not cut_short.rehearses or self.checkpoints.newest_complete()):
            proof = self.journal.verdict
            if proof and proof.status is Status.FITS and proof.settings == cut_short.settings:
                return proof
            return Trial(Mode.REAL, cut_short.settings, "as before")
        if remembered:
            self.narrator.remembered()
        return remembered or self._plan()

    def _execute(self, trial: Trial) -> None:
        self.narrator.predicted(trial, self.resolved.original)
        if self._live is not None and trial.work is not None and trial.work.launch == self._started(self._live):
            for outcome in self._live.plan(search_for(self._history, trial)):
                self._record(outcome)
        elif trial.work is not None:  # the search asks again once it has seen this launch's survey
            for outcome in self._launch(trial).survey(self._listener):
                if outcome.trial.mode is Mode.REAL:
                    self._record_real(outcome, is_resumed=False)
                else:
                    self._record(outcome)
        elif trial.mode is Mode.SHORT:
            self._record(self._launch(trial).short_trial())
        else:
            self._train(trial)

    def _started(self, live: LiveLaunch) -> Settings:
        started = live.spec.settings
        is_as_typed = started.asks_like(self.job.settings)
        return as_resolved(started, self.job, self.resolved.original) if is_as_typed else started

    def _launch(self, trial: Trial) -> LiveLaunch:
        self._end_launch()
        self.training.ignores_flags = History(self.job, self.policy, self.journal.outcomes).needs_overrides
        journal, specs, original, number = self.journal, self._specs, self.resolved.original, self.journal.next_launch
        self.team.wait_for_all(number)
        evaluated = any(outcome.failure.phase is Phase.EVAL for outcome in journal.outcomes if outcome.failure)
        in_place = self._rehearses_in_place(trial)
        self.narrator.launching(number, trial, original, in_place=in_place)
        if trial.mode is Mode.REAL:
            self.narrator.unguarded(why_unguarded(self.job, self.policy))
            started = specs.real(number, trial, self._proof(trial), None).settings
            resume = self.checkpoints.resume_point(number, started, original, self.narrator)
            spec = specs.real(number, trial, self._proof(trial), resume)
        else:
            spec = (specs.in_place if in_place else specs.trial)(number, trial, evaluated)
        if spec.purpose is Purpose.TRAIN:
            settings, existing = spec.settings if in_place else trial.settings, self.checkpoints.existing()
            journal.add_real_launch(RealLaunch(number, settings, time.time(), existing, rehearses=in_place))
        self.narrator.command(spec.command)
        self._live = self.executor.start(spec)
        return self._live

    @property
    def _has_trained(self) -> bool:
        return any(not launch.rehearses for launch in self.journal.real_launches)

    def _rehearses_in_place(self, trial: Trial) -> bool:
        if trial.work is None or trial.mode is Mode.SIZING or self._has_trained:
            return False
        typed_lengths = (self.job.settings.max_length, self.resolved.original.max_length)
        if self.policy.asks_first and trial.work.launch.max_length not in typed_lengths:
            return False  # if the probe did not attach, it would train unasked
        return not why_throwaway(self.job, self.policy)

    def _proof(self, trial: Trial) -> Verdict | None:
        proof = self.journal.verdict
        return proof if proof and proof.settings == trial.settings else None

    def _train(self, trial: Trial) -> None:
        is_resumed, self.retry = self.checkpoints.furthest(trial.settings) is not None, None
        outcome = (self._go_on(trial) or self._launch(trial)).finish(self._listener)
        if outcome is None:
            self.job = replace(self.job, why_unguarded="the probe could not undo its own steps")
            self._resolve()
            self.journal.add_real_launch(replace(self.journal.real_launches[-1], rehearses=True))
            outcome = self._launch(trial).finish(self._listener)
        assert outcome is not None
        self._record_real(outcome, is_resumed=is_resumed)

    def _go_on(self, trial: Trial) -> LiveLaunch | None:
        """The launch that has rehearsed, now training, if the probe can turn all that differs."""
        live = self._live
        if live is None or not live.can_train:
            return None
        spec, started = self._specs.real(live.spec.number, trial, self._proof(trial), None), self._started(live)
        turned = set(spec.settings.changes_from(started))
        if live.spec.hooks.rehearse and live.spec.hooks.rehearse.turns_allocator:
            turned -= {"expandable_segments"}
        if spec.settings.grad_accum == 1:  # pieces are always synced, so nothing is left to hold back
            turned -= {"gradient_sync"}
        if spec.settings.split != started.split or any(KNOBS[name].needs_restart for name in turned):
            return None
        self.narrator.going_on(spec.hooks.guard.plan.budget if spec.hooks.guard else None)
        self.journal.add_real_launch(replace(self.journal.real_launches[-1], settings=trial.settings, rehearses=False))
        live.train(replace(spec, settings=started))
        return live

    def _record_real(self, outcome: Outcome, *, is_resumed: bool) -> None:
        if (launch := self.journal.real_launches[-1]).rehearses:  # the probe never attached
            with self._keeping_the_exit_code():
                self.journal.add_real_launch(replace(launch, settings=outcome.trial.settings, rehearses=False))
        if outcome.failure:
            self.checkpoints.compare()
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

    @property
    def _listener(self) -> Listener:
        return Listener(self._note_the_output_folder, self._note_a_rescue)

    def _note_the_output_folder(self, reports: Sequence[Resolved]) -> None:
        *earlier, output_dir = (report.output_dir for report in reports)
        entry = self.journal.real_launches[-1]
        noted = replace(entry, output_dir=output_dir, training=len(reports), shares_output=output_dir in earlier)
        if noted != entry and self.training.framework.is_script:
            with contextlib.suppress(UserError):  # a full disk must not end the training
                self.journal.add_real_launch(noted)

    def _note_a_rescue(self, outcome: Outcome) -> None:
        self.narrator.rescued(outcome)
        with contextlib.suppress(UserError):
            self.journal.add_outcome(outcome)

    def _record(self, outcome: Outcome) -> None:
        outcome = replace(outcome, rejected=is_rejected(self.job, self.journal.outcomes, outcome))
        self.narrator.outcome(outcome, self.resolved.original)
        is_to_be_real = outcome.unprobed and self._live is not None and self._live.spec.trial.mode is Mode.REAL
        if not ((outcome.passed or outcome.survived) and outcome.trial.work) and not is_to_be_real:
            self._end_launch()
        try:
            self.journal.add_outcome(outcome)
        finally:  # it is known, even if it could not be written
            self._resolve()

    def _end_launch(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.close()
            if live.spec.purpose is Purpose.TRAIN and self.journal.real_launches[-1].rehearses:
                self.checkpoints.move_unused_output()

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
    saves_above = {**proof.saves_above, **finished.saves_above}
    if proof.settings == finished.settings and proof.evidence == "worst-case":
        of_the_run = {name: getattr(finished, name) for name in ("status", "tally", "plan", "pace")}
        return replace(proof, saves_above=saves_above, **of_the_run)
    has_the_same_data = finished.settings.data_limits == proof.settings.data_limits
    return replace(finished, loss=proof.loss if has_the_same_data else finished.loss, saves_above=saves_above)
