"""A search as it goes: a line for each attempt, a table of rungs, and the verdict."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import asdict
from statistics import median

from swiftguard.core import GIB, Job, Mode, Outcome, Phase, Policy, Status, Trial, Verdict
from swiftguard.knobs import Settings
from swiftguard.probe.protocol import Row
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.search import may_fragment, rejects_expandable
from swiftguard.units import format_size

_LAUNCHES = {Mode.REAL: "training", Mode.SHORT: "short trial"}
_DRIFT = 0.04  # real runs have needed up to 3% more than their rehearsal
_ROWS_NAMED = 5
_REMEDIES = {
    "weights": "quantisation (QLoRA), a smaller model, more cards with ZeRO-3",
    "gradients": "LoRA, more cards with ZeRO-2",
    "optimizer": "LoRA, an 8-bit optimizer, more cards with ZeRO",
    "activations": "flash attention, sequence parallelism, a larger card",
    "logits": "a fused loss (--use_liger_kernel true), sequence parallelism, a larger card",
}


class Narrator:
    def __init__(self, console: Console, job: Job, policy: Policy) -> None:
        self._console = console
        self._job = job
        self._policy = policy

    def launching(self, number: int, trial: Trial, original: Settings) -> None:
        settings = trial.work.launch if trial.work else trial.settings
        if trial.mode is not Mode.REAL and number == 1:  # the verdict says whether the run needs the allocator too
            settings = settings.with_allocator_of(original)
        reason = f" ({trial.reason})" * (trial.reason not in ("", "as typed") and settings != original)
        what = trial.reason if trial.mode is Mode.SIZING else f"{wording.changes(settings, original)}{reason}"
        self._console.say(f"launch {number}, {_LAUNCHES.get(trial.mode, 'rehearsal')}: {what}")

    def outcome(self, outcome: Outcome, original: Settings) -> None:
        say, trial = self._console.say, outcome.trial
        ignored = outcome.resolved and not trial.work and outcome.resolved.changes_from(trial.settings)
        if rejects_expandable(self._job, outcome):
            say("  expandable_segments does not work here, so it is left alone", "yellow")
        elif trial.mode is Mode.SIZING and outcome.unprobed:
            say(f"  it could not be measured: {outcome.unprobed}", "yellow")
        elif ignored and not any(map(trial.settings.trains_like, (original, self._job.settings))):
            say(f"  void: the trainer did not take the new {', '.join(ignored)}", "yellow")
        elif outcome.unprobed:
            say(f"no rehearsal: {outcome.unprobed}. Searching on pass or fail instead.", "yellow")
        elif outcome.rejected and outcome.failure:
            say(f"  {wording.failure(outcome.failure)}", "red")
            say("a trial has another output folder and other flags, so only a real run can show the cause", "yellow")
        elif outcome.survey:
            train, evaluation = outcome.survey.train, outcome.survey.eval
            rows = f"{'a sample of ' * train.sampled}{train.size:,} rows, the longest {train.rows[0].length:,} tokens"
            say(f"  data: {rows}" + (f"; {evaluation.size:,} to evaluate" if evaluation else ""))
            say(f"  {'':8}{'setting':<46}{'peak':>10}{'time':>8}")
        elif outcome.trial.work and outcome.trial.mode is not Mode.SURVEY:
            self._rung(outcome)
        elif outcome.failure:
            say(f"  {wording.failure(outcome.failure)}; {wording.peak(outcome.peak, outcome.limit)}", "red")
        elif outcome.trial.mode is Mode.SHORT:
            say(f"  passed; {wording.peak(outcome.peak, outcome.limit)}", "green")

    def _rung(self, outcome: Outcome) -> None:
        trial, work = outcome.trial, outcome.trial.work
        assert work is not None
        batch = outcome.measures[0].batch if outcome.measures else (*work.batches, *work.eval_batches)[0]
        setting = (
            f"{'batch' if work.batches else 'eval batch'} {len(batch)} × {max(row.length for row in batch):,} tokens"
        )
        if trial.mode is not Mode.MEASUREMENT and work.eval_batches:
            setting += f", eval {trial.settings.eval_batch_size}"
        if trial.settings.checkpointing and work.batches:
            setting += ", checkpointing"
        result = format_size(outcome.peak) if outcome.peak and outcome.passed else "OOM"
        if outcome.timings:
            result = f"{trial.settings.rows_per_step / median(outcome.timings):.1f} rows/s"
        line = f"  {trial.mode.value:<8}{setting:<46}{result:>10}{outcome.seconds:>6.1f} s"
        self._console.say(line, "red" if outcome.failure else "green" if trial.mode is Mode.CONFIRM else None)

    def fits(self, verdict: Verdict, original: Settings) -> None:
        assert verdict.settings is not None
        self._console.say(
            f"fits: {wording.changes(verdict.settings, original)}; {wording.peak(verdict.peak, verdict.limit)} "
            f"(evidence: {verdict.evidence})",
            "green",
        )
        if verdict.parts:
            self._console.say(f"the peak is made of {wording.parts(verdict.parts)}")
        if verdict.evidence == "sampled":
            self._console.warn("only a sample of the data could be seen, so a heavier batch may still come")
        room = 1 - verdict.peak / verdict.limit if verdict.peak and verdict.limit else 1
        if verdict.settings.expandable_segments > original.expandable_segments:
            self._console.say(
                "expandable_segments lets torch reuse freed GPU memory of any size, so that this peak holds. "
                "It changes no result; `--keep expandable_segments` prevents it"
            )
        if verdict.evidence != "full-run" and may_fragment(self._job, verdict):
            self._console.warn(
                "without expandable_segments, fragmented memory may still end this run: save checkpoints often"
            )
        elif not verdict.settings.trains_like(original) and room < self._policy.headroom:
            self._console.warn(f"this leaves less than the {self._policy.headroom:.0%} headroom asked for")
        elif verdict.evidence != "full-run" and room < _DRIFT:
            self._console.warn("this only just fits, and a long run can need a little more: save checkpoints often")
        self.data_loss(verdict, original)
        if verdict.parts and verdict.settings.max_length != original.max_length:
            dominant = "logits" if verdict.parts.logits > verdict.parts.activations else "activations"
            self._console.say(f"a long row's memory is mostly {dominant}. To keep all rows, try {_REMEDIES[dominant]}")

    def data_loss(self, verdict: Verdict, original: Settings) -> None:
        assert verdict.settings is not None
        for line in wording.data_loss(self._job, original, verdict.settings, verdict.loss):
            self._console.warn(f"the data changes: {line}")
        for row in verdict.loss.examples[:_ROWS_NAMED]:
            words = f': "{row.text[:40]}…"' * bool(row.text)
            self._console.say(
                f"  {_place(row, self._job)}, {row.length:,} tokens{words}"
                + f" and {row.count - 1} like it" * (row.count > 1)
            )

    def no_fit(self, verdict: Verdict, original: Settings) -> None:
        say, job = self._console.say, self._job
        if verdict.status is Status.OUT_OF_TRIALS:
            say(
                f"--max-trials {self._policy.max_trials} is spent, with settings left to try. Raise it to go on.", "red"
            )
            if verdict.settings:
                say(f"the next would have been: {wording.changes(verdict.settings, original)}")
            return
        within = f" in {format_size(verdict.limit)}" if verdict.limit else ""
        say(f"nothing fits{within}" + (f": {wording.failure(verdict.failure)}" if verdict.failure else ""), "red")
        if verdict.peak and verdict.may_need_more:
            need = format_size(verdict.peak)
            say(f"it needs at least {need} for each device; eager attention on the longest row may take much more")
        elif verdict.peak and verdict.settings:
            lean = wording.changes(verdict.settings, original)
            need = format_size(verdict.peak)
            say(f"the least memory that would fit, losing no data, is {need} for each device (predicted; {lean})")
        elif verdict.limit:
            limit = format_size(verdict.limit)
            say(f"it needs at least {limit} for each device; it never got far enough to measure how much more")
        dominant = None
        if verdict.parts:
            sizes = asdict(verdict.parts)
            dominant = max(sizes, key=sizes.__getitem__)
            say(f"dominated by {dominant}: {wording.parts(verdict.parts)}")
        if verdict.failure and verdict.failure.in_vllm:
            say(verdict.failure.advice or "")
        else:
            self._held_back(verdict)
            remedies = _REMEDIES.get(dominant or "", "LoRA, quantisation, more or larger cards")
            say(f"outside the search: {remedies}, or other library versions")
        if job.versions:
            say("versions: " + ", ".join(f"{name} {version}" for name, version in job.versions.items()))
        for warning in job.warnings:
            self._console.warn(warning)

    def _held_back(self, verdict: Verdict) -> None:
        say, policy = self._console.say, self._policy
        at_rest = verdict.failure is not None and verdict.failure.phase in (Phase.LOAD, Phase.OPTIMIZER, Phase.SAVE)
        knobs = (
            ("zero_stage", "offload")
            if at_rest
            else ("batch_size", "checkpointing", "zero_stage", "offload", "max_pixels", "max_length")
        )
        for knob in knobs:
            reason = "--keep" if knob in policy.keep else self._job.fixed.get(knob)
            if reason and (knob != "max_pixels" or self._job.pixel_control or knob in policy.keep):
                say(f"{knob} was left alone: {reason}")
        if at_rest:
            say("no batch is in memory in that phase, so batch size, length and pixels cannot help")
        elif "max_length" not in (*policy.keep, *self._job.fixed):
            loss = f"at a loss of {policy.max_data_loss:.0%} of the rows"
            if not verdict.parts and policy.max_data_loss < 1:
                loss += "; without the probe the rows lost cannot be counted, which takes --max-data-loss 100"
            say(f"max_length may go down to --min-length {policy.min_length}, {loss}")


def _place(row: Row, job: Job) -> str:
    """The trainer numbers rows after shuffling them, so the file's own line is found by the row's words."""
    spellings = {
        json.dumps(row.text, ensure_ascii=ascii_only)[1:-1].encode(errors="replace") for ascii_only in (True, False)
    }
    for path in job.inputs if len(row.text) > 20 else ():
        with contextlib.suppress(OSError):
            if path.lower().endswith((".jsonl", ".json", ".csv", ".txt")) and os.path.getsize(path) < GIB:
                with open(path, "rb") as file:
                    long_lines = ((number, line) for number, line in enumerate(file, start=1) if len(line) > row.length)
                    for number, line in long_lines:
                        if any(spelling in line for spelling in spellings):
                            return f"{wording.short_path(path)}, line {number}"
    return f"row {row.index} in the trainer's order"
