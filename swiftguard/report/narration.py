"""A search as it goes: a line for each attempt, a table of measurements, and the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from swiftguard.core import Command, Job, MeasureRequest, Mode, Outcome, Phase, Policy, Trial, Verdict
from swiftguard.report import beyond, wording
from swiftguard.report.console import Console
from swiftguard.report.data_loss import tell_data_loss
from swiftguard.runtime.shared.knobs import SAVERS, Settings
from swiftguard.runtime.shared.plan import Budget
from swiftguard.runtime.shared.protocol import EMERGENCY_CHECKPOINT, Batch, Check, Refused
from swiftguard.search import rejects_expandable
from swiftguard.units import format_size

_DRIFT = 0.04  # real runs have needed up to 3% more than their rehearsal


def _shape(work: MeasureRequest, batch: Batch) -> str:
    longest = max((row.length for row in batch), default=0)
    return f"{'batch' if work.batches else 'eval batch'} {len(batch)} × {longest:,} tokens"


class Narrator:
    def __init__(self, console: Console, job: Job, policy: Policy, verbose: bool = False) -> None:
        self.console, self._job, self._policy, self._verbose = console, job, policy, verbose
        self._topics: set[str] = set()
        self._trying = ""  # the measurement that is under way

    def remembered(self) -> None:
        self.console.say("using the recipe remembered from an earlier run of this command")

    def predicted(self, trial: Trial, original: Settings) -> None:
        self._trying = ""
        if trial.work and (batches := trial.work.batches or trial.work.eval_batches):
            self._trying = f"{wording.mode(trial.mode)} of {_shape(trial.work, batches[0])}: "
        if self._verbose and trial.predicted:
            what = f"{wording.mode(trial.mode)} of {wording.changes(trial.settings, original)}"
            self.console.say(f"  next, a {what} ({trial.reason}): predicted peak {format_size(trial.predicted)}")

    def command(self, command: Command) -> None:
        if self._verbose:
            self.console.say(f"  {wording.shell_line(replace(command, env={**self._job.env, **command.env}))}")

    def progress(self, activity: str, seconds: float) -> None:
        self.console.progress(f"  {self._trying}{activity} ({seconds:.0f} s)")

    def resuming(self, checkpoint: Path, step: int, reached: int) -> None:
        again = f"; {wording.steps(reached - step)} will be run again" * (reached > step)
        self.console.say(f"resuming from step {step}, {wording.short_path(checkpoint)}{again}")

    def starting_again(self, reached: int) -> None:
        typed = self._job.resume_from
        start = f"from {wording.short_path(typed)}" if typed else "from the beginning"
        lost = f", losing {wording.steps(reached)}" * bool(reached and not typed)
        why = f" ({self._job.why_not_resumed})" * bool(self._job.why_not_resumed)
        self.console.warn(f"this run has no complete checkpoint{why}, so training starts again {start}{lost}")

    def stopped(self, step: int, error: str | None) -> None:
        if error is None:
            self.console.say(f"stopped by SIGTERM: step {step} is saved", "yellow")
        else:
            self.console.say(f"stopped by SIGTERM, and step {step} could not be saved: {error}", "red")

    def ended(self, ends_a_line: bool, leftovers: Sequence[str]) -> None:
        if not ends_a_line:
            self.console.end_line()
        self.console.tell_leftovers(leftovers)

    def unguarded(self, reason: str | None) -> None:
        if (
            reason
            and self._policy.step_guard
            and not self._job.unsearchable
            and not self._has_said("unguarded", "fault")
        ):
            self.console.say(f"an OOM in a step will cost a restart, since {reason}")

    def fault(self, part: str, error: str) -> None:
        if part == EMERGENCY_CHECKPOINT or not self._has_said("fault"):
            self.console.warn(f"swiftguard's own {part} failed, and the run goes on without it ({error})")

    def _has_said(self, topic: str, *alike: str) -> bool:
        """From now on it has."""
        has_said = not self._topics.isdisjoint((topic, *alike))
        self._topics.add(topic)
        return has_said

    def rescued(self, outcome: Outcome) -> None:
        assert outcome.failure is not None
        step = outcome.failure.step or 0
        what = f"the evaluation after step {step}" if outcome.failure.phase is Phase.EVAL else f"step {step + 1}"
        self.console.say(f"{what} ran out of memory, and is done again {outcome.remedy}", "yellow")

    def refused(self, refusal: Refused) -> None:
        knob = next(iter(refusal.knobs))
        if not self._has_said(f"refused {knob} of {refusal.training}"):
            self.console.say(f"from step {refusal.step + 1} on, {knob} is left as typed: {refusal.reason}", "yellow")

    def beyond_the_recipe(self, trainings: Sequence[int]) -> None:
        for training in trainings:
            self.console.warn(
                f"the script's training number {training} was rescued too, which the recipe does not cover: "
                "lower that Trainer's batch size in the code"
            )

    def going_on(self, budget: Budget | None) -> None:
        how = "; only the batches that are too heavy are split" * bool(budget and not budget.rows)
        if budget and budget.regroups:
            how = "; each step's rows are regrouped"
        self.console.say(f"the rehearsal is undone, and training begins in the same process{how}")

    def checked(
        self, settings: Settings | None, original: Settings, job: Job, check: Check | None, *, by_flags: bool
    ) -> None:
        """What the check means for settings that fit."""
        if settings is None or check is None or settings.trains_like(original):
            return
        say, is_split = self.console.say, settings.split != original.split
        if (why := job.fixed.get("batch_size")) and "batch_size" not in self._job.fixed:
            say(f"batch_size was left alone: {why}", "yellow")
        savers = [name for name in SAVERS if name in settings.changes_from(original)]
        if measured := [name for name in savers if name in check.differences]:
            difference = max(map(check.differences.__getitem__, measured))
            say(f"checked: with {', '.join(measured)}, the loss and gradient are the typed ones, to {difference:.0e}")
        if settings.data_limits != original.data_limits:
            for line in wording.savers_left_alone(job, self._policy):
                say(line, "yellow")
        if check.inconclusive and (is_split or savers or settings.checkpointing != original.checkpointing):
            self.console.warn(
                f"that it is the same training could not be measured, since {check.inconclusive}. "
                "Only changes that are known to keep this kind of loss are made"
            )
        elif is_split and (way := "flags" if by_flags else "pieces") in check.differences:
            say(f"checked: a split batch gives the typed loss and gradient, to {check.differences[way]:.0e}")
        if is_split and not by_flags:
            say("the trainer's own smaller batch would train otherwise, so the recipe carries a plan that splits it")

    def launching(self, number: int, trial: Trial, original: Settings, *, in_place: bool = False) -> None:
        settings, self._trying = trial.launch, ""
        if trial.mode is not Mode.REAL and number == 1:  # the verdict says whether the run needs the allocator too
            settings = settings.with_allocator_of(original)
        reason = f" ({trial.reason})" * (trial.reason not in ("", "as typed") and settings != original)
        if trial.work and number > 1 and not reason:
            reason = " (there is more to measure, and the last launch has ended)"
        what = trial.reason if trial.mode is Mode.SIZING else f"{wording.changes(settings, original)}{reason}"
        kind = "rehearsal and training" if in_place else "rehearsal" if trial.work else wording.mode(trial.mode)
        self.console.say(f"launch {number}, {kind}: {what}")
        if trial.mode is Mode.REAL and (order := wording.other_order(self._job, settings)):
            self.console.warn(order)

    def outcome(self, outcome: Outcome, original: Settings) -> None:
        say, trial = self.console.say, outcome.trial
        if outcome.is_only_a_finding:  # the verdict follows
            return
        ignored = outcome.resolved and not trial.work and outcome.resolved.changes_from(trial.settings)
        if rejects_expandable(self._job, outcome):
            say("  expandable_segments does not work here, so it is left alone", "yellow")
        elif trial.mode is Mode.SIZING and outcome.unprobed:
            say(f"  it could not be measured: {outcome.unprobed}", "yellow")
        elif ignored and not any(map(trial.settings.trains_like, (original, self._job.settings))):
            say(f"  ignored by the trainer: the new {', '.join(ignored)}", "yellow")
        elif outcome.unprobed:
            if not self._has_said("fault"):
                self.console.warn(f"no rehearsal: {outcome.unprobed}. Searching on pass or fail instead.")
        elif outcome.rejected and outcome.failure:
            say(f"  {wording.failure(outcome.failure)}", "red")
            say("a trial has another output folder and other flags, so only a real run can show the cause", "yellow")
        elif outcome.survey:
            train, evaluation = outcome.survey.train, outcome.survey.eval
            rows = f"{'a sample of ' * train.sampled}{train.size:,} rows, the longest {train.rows[0].length:,} tokens"
            say(f"  data: {rows}" + (f"; {evaluation.size:,} to evaluate" if evaluation else ""))
            say(f"  {'':13}{'setting':<46}{'peak':>10}{'time':>8}")
        elif trial.work and (trial.work.batches or trial.work.eval_batches):
            self._measurement(outcome)
        elif outcome.failure:
            say(f"  {wording.failure(outcome.failure)}; {wording.peak(outcome.peak, outcome.limit)}", "red")
        elif outcome.trial.mode is Mode.SHORT:
            say(f"  passed; {wording.peak(outcome.peak, outcome.limit)}", "green")

    def _measurement(self, outcome: Outcome) -> None:
        trial, work = outcome.trial, outcome.trial.work
        assert work is not None
        batch = outcome.measures[0].batch if outcome.measures else (*work.batches, *work.eval_batches)[0]
        setting = _shape(work, batch)
        if trial.mode is not Mode.MEASUREMENT and work.eval_batches:
            setting += f", eval {trial.settings.eval_batch_size}"
        savers = [name for name in SAVERS if name in trial.settings.changes_from(work.launch)]
        if trial.settings.checkpointing and work.batches and not (trial.plan and trial.plan.spared):
            setting += ", checkpointing"
        result = format_size(outcome.peak) if outcome.peak and outcome.passed else "OOM"
        line = f"  {wording.mode(trial.mode):<13}{setting:<46}{result:>10}{outcome.seconds:>6.1f} s"
        line += f"  with {', '.join(savers)}" * bool(savers)
        self.console.say(line, "red" if outcome.failure else "green" if trial.mode is Mode.CONFIRM else None)

    def fits(self, verdict: Verdict, original: Settings) -> None:
        assert verdict.settings is not None
        self.console.say(
            f"fits: {wording.changes(verdict.settings, original)}; {wording.peak(verdict.peak, verdict.limit)} "
            f"(evidence: {verdict.evidence})",
            "green",
        )
        if verdict.parts:
            self.console.say(f"the peak is made of {wording.parts(verdict.parts)}")
        if verdict.plan:
            self.console.say(f"for speed: {wording.fast_plan(verdict.plan)}")
        if verdict.evidence == "sampled":
            self.console.warn("only a sample of the data could be seen, so a heavier batch may still come")
        room = 1 - verdict.peak / verdict.limit if verdict.peak and verdict.limit else 1
        if verdict.settings.expandable_segments > original.expandable_segments:
            self.console.say(
                "expandable_segments lets torch reuse freed GPU memory of any size, so that this peak holds. "
                "It changes no result; `--keep expandable_segments` prevents it"
            )
        if self._job.on_cuda and not verdict.settings.expandable_segments and verdict.evidence == "first-steps":
            self.console.warn(
                "without expandable_segments, fragmented memory may still end this run: save checkpoints often"
            )
        elif not verdict.settings.trains_like(original) and room < self._policy.headroom:
            self.console.warn(f"this leaves less than the {self._policy.headroom:.0%} headroom asked for")
        elif verdict.evidence != "full-run" and room < _DRIFT:
            self.console.warn("this only just fits, and a long run can need a little more: save checkpoints often")
        for name, tokens in verdict.saves_above.items():
            self.console.say(f"{name} is slower, so only batches of over {tokens:,} tokens use it")
        tell_data_loss(self.console, self._job, verdict, original)
        if verdict.parts and verdict.settings.data_limits != original.data_limits:
            dominant = "logits" if verdict.parts.logits > verdict.parts.activations else "activations"
            remedies = ", ".join((*beyond.remedies(self._job, dominant), "a larger card"))
            self.console.say(f"a long row's memory is mostly {dominant}. To keep all data, try {remedies}")
