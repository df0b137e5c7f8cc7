"""A rehearsal from the outside: one launch that answers the planner's trials until one of them ends it."""

from __future__ import annotations

import time
from dataclasses import asdict, replace

from swiftguard.core import Failure, Kind, MeasureRequest, Mode, Outcome, Phase, Trial
from swiftguard.diagnose import diagnose_text
from swiftguard.probe.protocol import Answer, Attached, Failed, Reached, Resolved, RunBatches
from swiftguard.run.answers import merge
from swiftguard.run.launch import ProcessLaunch
from swiftguard.search import is_searchable

STALL_SECONDS = 120  # without a sign of life, or twenty times the slowest batch if that is longer
_FIRST_STEP_SECONDS = 600  # the first one may compile kernels
_STAGES = {"eval": Phase.EVAL, "save": Phase.SAVE, "optimizer": Phase.OPTIMIZER}


class ProbedLaunch(ProcessLaunch):
    _slowest = _reported_until = 0.0
    _has_confirmed = False

    def survey(self) -> list[Outcome]:
        """If the probe never takes over, the launch has been a short trial, and counts as one."""
        spec, channel = self.spec, self._channel
        survey = Trial(Mode.SURVEY, spec.settings, spec.trial.reason, MeasureRequest(spec.settings))
        self._wait("loading the model and the data", lambda: channel.events(Attached))
        if channel.events(Attached):
            return [self._timed(self._answer(survey, STALL_SECONDS))]
        if self._has_reached("evaluation only"):
            return [Outcome(survey, spec.number, unprobed="its Trainer has nothing to train on")]
        outcome = self._outcome(survey)
        failure = outcome.failure
        if failure and outcome.step is None:
            if failure.phase is None and self._has_reached("transformers") and is_searchable(self._job, failure):
                failure = replace(failure, phase=Phase.LOAD)
            if not is_searchable(self._job, failure) or failure.phase is Phase.LOAD or channel.events(Resolved):
                return [replace(outcome, failure=self.process.explained(failure))]
        short = Trial(Mode.SHORT, spec.settings, survey.reason, evaluate=spec.trial.evaluate)
        unprobed = Outcome(survey, spec.number, unprobed="the probe did not attach to a transformers.Trainer")
        return [unprobed, replace(outcome, trial=short)]

    def measure(self, trial: Trial) -> Outcome:
        work, channel, limit = trial.work, self._channel, self.process.monitor.limit
        assert work is not None
        batches, shape = (work.batches, work.eval_batches, work.typical_batch), (work.cut, work.keep_head, work.pixels)
        channel.send(RunBatches(trial.mode.value, asdict(trial.settings), *batches, *shape, limit))
        patience = _FIRST_STEP_SECONDS if channel.requests == 1 else max(STALL_SECONDS, 20 * self._slowest)
        return self._timed(replace(self._answer(trial, patience), resolved=None))

    def _has_reached(self, point: str) -> bool:
        return Reached(point) in self._channel.events(Reached)

    def _answer(self, trial: Trial, patience: float) -> Outcome:
        channel = self._channel

        def is_answered() -> bool:
            return len(channel.events(Answer, request=channel.requests)) >= channel.events(Attached)[0].ranks

        def stalls() -> bool:
            return time.monotonic() - channel.last_heard > patience

        self._wait("rehearsing", lambda: is_answered() or channel.events(Failed) or stalls())
        if is_answered():
            return self._passed(trial, channel.take(Answer))
        if self.process.is_over:  # nothing is trusted after an OOM, and no other death says anything about the real run
            outcome = self._outcome(trial)
            if self._has_reached("broken data") or is_searchable(self._job, outcome.failure):
                return outcome
            return replace(outcome, failure=None, unprobed=f"the launch ended with code {outcome.exit_code}")
        self.process.kill()
        outcome, reports = replace(self._outcome(trial), failure=None, exit_code=None), channel.events(Failed)
        if not reports:
            return replace(outcome, unprobed=f"the probe gave no sign of life for {patience:.0f} s")
        self._log.write("".join(report.traceback for report in reports).encode(errors="replace"))
        oom = next(filter(None, map(self._oom_of, reports)), None)
        error = reports[0].traceback.strip().rpartition("\n")[2][:200]
        return replace(outcome, failure=oom, unprobed=None if oom else f"the probe failed ({error})")

    def _passed(self, trial: Trial, answers: list[Answer]) -> Outcome:
        cap = self.spec.hooks.gpu_limit
        given = cap.size if cap else self.process.monitor.limit if self._job.on_cpu else None
        outcome = merge(Outcome(trial, self.spec.number), answers, given)
        self._has_confirmed |= trial.mode is Mode.CONFIRM
        self._slowest = max([self._slowest, *(measure.seconds for measure in outcome.measures)])
        if trial.mode is Mode.SURVEY:
            trainers, expandable = self._trainers(), answers[0].expandable_segments
            resolved = trainers.settings_of(trainers.reports[0])
            if resolved and expandable is not None:  # a script may set the allocator itself
                resolved = replace(resolved, expandable_segments=expandable)
            return replace(outcome, resolved=resolved, ranks=trainers.reports[0].ranks)
        # The cap of --memory-limit holds only torch's allocator, and is lowered after more was taken outside it.
        if cap and (outcome.peak or 0) + outcome.excess > cap.size and trial.mode is not Mode.SIZING:
            phase = Phase.FORWARD if trial.work and trial.work.batches else Phase.EVAL
            failure = Failure(Kind.GPU_OOM, phase, capacity=given, message="it went over the --memory-limit")
            return Outcome(trial, self.spec.number, failure, limit=outcome.limit)
        return outcome

    def _oom_of(self, report: Failed) -> Failure | None:
        failure = diagnose_text(report.traceback)
        on_the_device = failure.kind is (Kind.HOST_OOM if self._job.on_cpu else Kind.GPU_OOM)
        if not on_the_device or report.stage is None:  # a survey takes memory that the real run does not
            return None
        in_step = failure.phase if failure.phase in (Phase.LOSS, Phase.BACKWARD, Phase.OPTIMIZER) else Phase.FORWARD
        failure = self.process.explained(replace(failure, phase=_STAGES.get(report.stage, in_step), step=None))
        # Beside a neighbour, settings that were confirmed within the free memory are still good.
        return replace(failure, held_by_others=None) if self._has_confirmed else failure

    def _timed(self, outcome: Outcome) -> Outcome:
        """Each outcome of a rehearsal gets its own stretch of the launch's time."""
        since, self._reported_until = self._reported_until, self.process.seconds
        timeline = tuple(point for point in self.process.monitor.timeline if point[0] >= since)
        return replace(outcome, seconds=self._reported_until - since, timeline=timeline)
