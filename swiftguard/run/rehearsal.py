"""A rehearsal from the outside: one launch that answers the planner's trials until one of them ends it."""

from __future__ import annotations

import time
from dataclasses import replace
from itertools import cycle
from math import inf
from typing import Any

from swiftguard.core import SHORT_TRIAL_STEPS, Failure, Kind, MeasureRequest, Mode, Outcome, Phase, Trial
from swiftguard.diagnose import diagnose_text
from swiftguard.probe.protocol import Batch, Measure, Parts, Survey
from swiftguard.run.channel import Event
from swiftguard.run.launcher import Launcher
from swiftguard.search import is_searchable
from swiftguard.store.codec import decode

STALL_SECONDS = 120  # without a sign of life, or twenty times the slowest batch if that is longer
_FIRST_STEP_SECONDS = 600  # the first one may compile kernels
_STAGES = {"eval": Phase.EVAL, "save": Phase.SAVE, "optimizer": Phase.OPTIMIZER}


class LiveRehearsal:
    def __init__(self, launcher: Launcher, number: int, trial: Trial, *, has_evaluated: bool) -> None:
        assert trial.work is not None
        job = launcher.job
        self._launcher = launcher
        self.settings = trial.work.launch
        self._survey = Trial(Mode.SURVEY, self.settings, trial.reason, MeasureRequest(self.settings))
        self._slowest = 0.0
        self._has_confirmed = False
        self._reported_until = 0.0
        config = {
            "on_cpu": job.on_cpu,
            "evaluates": job.evaluates or has_evaluated,  # the probe adds what the Trainer's own arguments say
            "max_steps": job.max_steps,
            "trial_steps": min(SHORT_TRIAL_STEPS, job.max_steps or SHORT_TRIAL_STEPS),
            "min_length": launcher.policy.min_length,
            "max_length": self.settings.max_length or job.model_max_length,
        }
        self._running = launcher.start_trial(number, self.settings, evaluate=not launcher.policy.train, rehearse=config)

    @property
    def is_over(self) -> bool:
        return self._running.launch.is_over

    def close(self) -> None:
        self._launcher.close(self._running)

    def survey(self) -> list[Outcome]:
        """If the probe never takes over, the launch has been a short trial, and counts as one."""
        launcher, running, channel = self._launcher, self._running, self._running.channel
        launcher.wait_for_trial(running, "loading the model and the data", lambda: channel.events("attached"))
        if channel.events("attached"):
            return [self._answer(self._survey, STALL_SECONDS)]
        if channel.events("only_evaluates"):
            return [Outcome(self._survey, running.number, unprobed="its Trainer has nothing to train on")]
        outcome = launcher.outcome(running, self._survey)
        failure = outcome.failure
        if failure and outcome.step is None:
            if failure.phase is None and channel.events("hooked") and is_searchable(launcher.job, failure):
                failure = replace(failure, phase=Phase.LOAD)
            if not is_searchable(launcher.job, failure) or failure.phase is Phase.LOAD or channel.events("resolved"):
                return [replace(outcome, failure=running.launch.explained(failure))]
        short = Trial(Mode.SHORT, self.settings, self._survey.reason, evaluate=not launcher.policy.train)
        unprobed = Outcome(self._survey, running.number, unprobed="the probe did not attach to a transformers.Trainer")
        return [unprobed, replace(outcome, trial=short)]

    def run(self, trial: Trial) -> Outcome:
        work, channel = trial.work, self._running.channel
        assert work is not None

        def indices(batch: Batch) -> list[int]:
            return [row.index for row in batch]

        channel.send(
            {
                "mode": trial.mode.value,
                "batches": list(map(indices, work.batches)),
                "open_steps": [batch[0].opens_step for batch in work.batches],
                "eval_batches": list(map(indices, work.eval_batches)),
                "filler": indices(work.filler),
                "cut": work.cut,
                "keep_head": work.keep_head,
                "pixels": work.pixels,
                "limit": self._running.launch.monitor.limit,
                "grad_accum": trial.settings.grad_accum,
                "checkpointing": trial.settings.checkpointing,
                "vision_checkpointing": trial.settings.vision_checkpointing,
            }
        )
        return self._answer(
            trial, _FIRST_STEP_SECONDS if channel.requests == 1 else max(STALL_SECONDS, 20 * self._slowest)
        )

    def _answer(self, trial: Trial, patience: float) -> Outcome:
        launcher, running, channel = self._launcher, self._running, self._running.channel
        ranks = channel.events("attached")[0]["ranks"]

        def answers() -> list[Event]:
            return channel.events("done", channel.requests)

        def stalls() -> bool:
            return time.monotonic() - channel.last_heard > patience

        launcher.wait_for_trial(
            running, "rehearsing", lambda: len(answers()) >= ranks or channel.events("failed") or stalls()
        )
        if len(answers()) >= ranks:
            self._has_confirmed |= trial.mode is Mode.CONFIRM
            return self._timed(self._merge(trial, answers()))
        if self.is_over:  # nothing is trusted after an OOM, and no other death says anything about the real run
            outcome = launcher.outcome(running, trial)
            if not channel.events("broken_data") and not is_searchable(launcher.job, outcome.failure):
                outcome = replace(outcome, failure=None, unprobed=f"the launch ended with code {outcome.exit_code}")
            return self._timed(outcome)
        running.launch.kill()
        outcome = replace(launcher.outcome(running, trial), failure=None, exit_code=None)
        reports = channel.events("failed")
        if not reports:
            return self._timed(replace(outcome, unprobed=f"the probe gave no sign of life for {patience:.0f} s"))
        running.log.write("".join(report["traceback"] for report in reports).encode(errors="replace"))
        oom = next(filter(None, map(self._oom_of, reports)), None)
        error = reports[0]["traceback"].strip().rpartition("\n")[2][:200]
        return self._timed(replace(outcome, failure=oom, unprobed=None if oom else f"the probe failed ({error})"))

    def _oom_of(self, report: Event) -> Failure | None:
        failure = diagnose_text(report["traceback"])
        on_the_device = failure.kind is (Kind.HOST_OOM if self._launcher.job.on_cpu else Kind.GPU_OOM)
        if not on_the_device or report["request"] == 0:  # a survey takes memory that the real run does not
            return None
        in_step = failure.phase if failure.phase in (Phase.LOSS, Phase.BACKWARD, Phase.OPTIMIZER) else Phase.FORWARD
        failure = self._running.launch.explained(
            replace(failure, phase=_STAGES.get(report["stage"], in_step), step=None)
        )
        # Beside a neighbour, settings that were confirmed within the free memory are still good.
        return replace(failure, held_by_others=None) if self._has_confirmed else failure

    def _merge(self, trial: Trial, answers: list[Event]) -> Outcome:
        """Devices may differ in what is free, so each reading is shifted to say how much room it left."""
        running = self._running
        given = self._launcher.policy.memory_limit if not self._launcher.job.on_cpu else running.launch.monitor.limit
        limits = [[min(filter(None, (limit, given))) for limit in answer["limits"]] for answer in answers]
        least = min(map(min, limits))

        def excesses(readings: list[Any], key: str) -> list[tuple[int, int]]:
            """Each reading, with the excess of its device's limit over the smallest."""
            ranks = zip(readings, limits, strict=True)
            return [(size, limit - least) for rank, own in ranks for size, limit in zip(rank[key], cycle(own))]

        def joined(readings: list[Any], key: str, shift: bool = True) -> tuple[int, ...]:
            return tuple(size - shift * excess for size, excess in excesses(readings, key))

        by_batch = list(map(list, zip(*(answer.get("measures", ()) for answer in answers), strict=True)))
        measures = tuple(
            replace(
                decode(Measure, ranks[0]),
                peaks=joined(ranks, "peaks"),
                resident=joined(ranks, "resident"),
                logits=joined(ranks, "logits", False),
                excesses=tuple(excess for _, excess in excesses(ranks, "peaks")),
            )
            for ranks in by_batch
        )
        self._slowest = max([self._slowest, *(measure.seconds for measure in measures)])
        step_peak = max(joined(answers, "step_peaks"))
        parts = decode(Parts, max((answer["parts"] for answer in answers), key=lambda parts: sum(parts.values())))
        outcome = Outcome(trial, running.number, limit=least, measures=measures, parts=parts)
        if trial.mode is Mode.SURVEY:
            resolved, report = running.resolved(self.settings)
            if resolved and answers[0]["expandable_segments"] is not None:  # a script may set the allocator itself
                resolved = replace(resolved, expandable_segments=answers[0]["expandable_segments"])
            return replace(
                outcome,
                peak=step_peak,
                survey=_merge_surveys(answers, parts),
                resolved=resolved,
                ranks=report.get("ranks"),
            )
        timings = tuple(map(max, zip(*(answer.get("timings", ()) for answer in answers), strict=True)))
        readings = excesses(answers, "step_peaks") + [pair for ranks in by_batch for pair in excesses(ranks, "peaks")]
        peak, excess = max((size - excess, excess) for size, excess in readings)
        # The cap of --memory-limit holds only torch's allocator, and is lowered after more was taken outside it.
        if not self._launcher.job.on_cpu and peak + excess > (given or inf) and trial.mode is not Mode.SIZING:
            phase = Phase.FORWARD if trial.work and trial.work.batches else Phase.EVAL
            failure = Failure(Kind.GPU_OOM, phase, capacity=given, message="it went over the --memory-limit")
            return Outcome(trial, running.number, failure, limit=least)
        return replace(outcome, peak=peak, excess=excess, step_peak=step_peak, timings=timings)

    def _timed(self, outcome: Outcome) -> Outcome:
        """Each outcome of a rehearsal gets its own stretch of the launch's time."""
        since, self._reported_until = self._reported_until, self._running.launch.seconds
        timeline = tuple(point for point in self._running.launch.monitor.timeline if point[0] >= since)
        resolved = outcome.resolved if outcome.trial.mode is Mode.SURVEY else None
        return replace(outcome, seconds=self._reported_until - since, timeline=timeline, resolved=resolved)


def _merge_surveys(answers: list[Event], parts: Parts) -> Survey:
    """Every rank sees the same rows, but meets its own batches."""
    surveys = [replace(decode(Survey, {**answer["survey"], "parts": {}}), parts=parts) for answer in answers]
    first = surveys[0].train
    sizes = [size for size in first.worst if all(size in survey.train.worst for survey in surveys)]
    worst = {
        size: tuple(
            tuple(replace(row, rank=rank) for row in batch)
            for rank, survey in enumerate(surveys)
            for batch in survey.train.worst[size]
        )
        for size in sizes
    }
    return replace(surveys[0], train=replace(first, worst=worst))
