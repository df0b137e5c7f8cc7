"""A rehearsal from the outside: one launch that answers the planner's trials until it trains, or is ended."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from swiftguard.core import Failure, Kind, MeasureRequest, Mode, Outcome, Phase, Trial
from swiftguard.diagnose import advise, diagnose_text
from swiftguard.knobs import Settings
from swiftguard.run.answers import merge, within
from swiftguard.run.launch import Listener, ProcessLaunch, last_line
from swiftguard.run.spec import LaunchSpec, Purpose
from swiftguard.run.stalls import Stall
from swiftguard.runtime.shared.protocol import Answer, Attached, Failed, Resolved, RunBatches, Train
from swiftguard.search import is_searchable

_STAGES = {"eval": Phase.EVAL, "save": Phase.SAVE, "optimizer": Phase.OPTIMIZER}


class ProbedLaunch(ProcessLaunch):
    _reported_until = 0.0
    _has_confirmed = can_train = _survives_oom = False
    _limit: int | None = None  # as the probe last read it
    _answers: tuple[Answer, ...] = ()  # to the last request, if it passed on this node

    def survey(self, listener: Listener) -> list[Outcome]:
        """If the probe never takes over, the launch has been a short trial or the real run, and counts as that."""
        spec, channel = self.spec, self._channel
        survey = Trial(Mode.SURVEY, spec.settings, spec.trial.reason, MeasureRequest(spec.settings))
        if spec.purpose is Purpose.TRAIN:
            self._watch(listener, lambda: channel.events(Attached))
        else:
            self._wait("loading the model and the data", lambda: channel.events(Attached))
        if channel.events(Attached):
            self._end_the_line()
            outcome = self._timed(self._answer(survey))
            outcome = self._pooled(outcome, self._answers)
            is_undone = outcome.survived or (outcome.survey is not None and not outcome.survey.why_throwaway)
            self.can_train = is_undone and spec.purpose is Purpose.TRAIN
            return [outcome]
        if self._has_reached("evaluation only"):
            return [self._pooled(Outcome(survey, spec.number, unprobed="its Trainer has nothing to train on"))]
        if self._has_reached("no way back"):
            return [self._pooled(Outcome(survey, spec.number, unprobed="the probe could not undo its check"))]
        return self._without_the_probe(survey)

    def _without_the_probe(self, survey: Trial) -> list[Outcome]:
        spec, channel, config = self.spec, self._channel, self.spec.hooks.rehearse
        assert config is not None
        ran = Trial(Mode.SHORT, spec.settings, survey.reason, evaluate=spec.trial.evaluate)
        if spec.purpose is Purpose.TRAIN:
            settings = spec.settings.with_allocator_of(self._job.settings) if config.turns_allocator else spec.settings
            ran = Trial(Mode.REAL, settings, survey.reason)
            self.spec = replace(spec, trial=ran, settings=settings)
            outcome = self._pooled(self._ended(ran))
            is_its_own = settings == self._job.settings and not is_searchable(self._job, outcome.failure)
            if outcome.passed or is_its_own or config.only_in_place:
                return [outcome]
            survey = replace(survey, settings=settings, work=MeasureRequest(settings))
        else:
            outcome = self._pooled(self._outcome(ran))
        if outcome.unprobed:  # on another node
            return [replace(outcome, trial=survey)]
        failure = outcome.failure
        if failure and outcome.step is None:
            if failure.phase is None and self._has_reached("transformers") and is_searchable(self._job, failure):
                failure = replace(failure, phase=Phase.LOAD)
            if not is_searchable(self._job, failure) or failure.phase is Phase.LOAD or channel.events(Resolved):
                return [replace(outcome, trial=survey, failure=replace(failure, advice=advise(failure)))]
        unprobed = Outcome(survey, spec.number, unprobed="the probe did not attach to a transformers.Trainer")
        return [unprobed, outcome]

    def measure(self, trial: Trial) -> Outcome:
        work, channel, limit = trial.work, self._channel, self.process.monitor.limit
        assert work is not None
        batches, shape = (work.batches, work.eval_batches, work.typical_batch), (work.cut, work.keep_head, work.pixels)
        knobs = self._knobs(trial.settings)
        channel.send(
            RunBatches(trial.mode.value, knobs, *batches, *shape, limit, work.budget, work.warms_up, work.frames)
        )
        outcome = self._timed(replace(self._answer(trial), resolved=None))
        return self._pooled(outcome, self._answers)

    def train(self, spec: LaunchSpec) -> None:
        assert spec.hooks.guard is not None
        self.spec, self.can_train, self.process.monitor.peak = spec, False, None
        self._channel.send(Train(self._knobs(spec.trial.settings), spec.hooks.guard))

    def _knobs(self, settings: Settings) -> dict[str, Any]:
        """A trainer may have put eager attention in the place of the typed one, and that is then to stay."""
        is_turned = settings.attention != self.spec.settings.attention
        return asdict(settings) | {"attention": settings.attention if is_turned else None}

    def finish(self, listener: Listener) -> Outcome | None:
        outcome = self._pooled(self._timed(self._to_its_end(listener)))
        return None if outcome.unprobed else outcome

    def _answer(self, trial: Trial) -> Outcome:
        channel, self._answers = self._channel, ()
        team = self._shared.team
        own_ranks = channel.events(Attached)[0].ranks // team.size
        stall = Stall()

        def is_answered() -> bool:
            survivors = [failed for failed in channel.events(Failed) if failed.survived]
            return len(channel.events(Answer)) + len(survivors) >= own_ranks

        def is_stuck() -> bool:
            if team.is_any_at_work(channel.waiting_ranks < own_ranks):
                stall.note_work()
            has_failed = any(not failed.survived for failed in channel.events(Failed))
            return has_failed or self._has_reached("no way back") or stall.reason(channel.last_heard) is not None

        self._wait("rehearsing", lambda: is_answered() or is_stuck())
        team.is_any_at_work(False)
        self._tell_faults()
        if is_answered():
            answers, reports = channel.take(Answer), channel.take(Failed)
            alive = Outcome(trial, self.spec.number, limit=self.process.monitor.limit, check=self._check(1))
            return self._failed(replace(alive, survived=True), reports) if reports else self._passed(trial, answers)
        if self.process.is_over:  # nothing is trusted after an OOM, and no other death says anything about the real run
            outcome = self._outcome(trial)
            if self._has_reached("broken data") or is_searchable(self._job, outcome.failure):
                return outcome
            return replace(outcome, failure=None, unprobed=f"the launch ended with code {outcome.exit_code}")
        self.process.kill()
        outcome, reports = replace(self._outcome(trial), failure=None, exit_code=None), channel.events(Failed)
        if not reports:
            why = "could not undo its check" if self._has_reached("no way back") else stall.reason(channel.last_heard)
            return replace(outcome, unprobed=f"the probe {why}")
        return self._failed(outcome, reports)

    def _failed(self, outcome: Outcome, reports: list[Failed]) -> Outcome:
        self._log.write("".join(report.traceback for report in reports).encode(errors="replace"))
        oom = next(filter(None, map(self._oom_of, reports)), None)
        unprobed = None if oom else f"the probe failed ({last_line(reports[0].traceback)})"
        return replace(outcome, failure=oom, unprobed=unprobed, limit=self._limit or outcome.limit)

    def _passed(self, trial: Trial, answers: list[Answer]) -> Outcome:
        cap = self.spec.hooks.gpu_limit
        given = cap.size if cap else self.process.monitor.limit if self._job.on_cpu else None
        self._answers = tuple(within(answer, given) for answer in answers)
        outcome = merge(Outcome(trial, self.spec.number), self._answers)
        self._limit = outcome.limit
        self._has_confirmed |= trial.mode is Mode.CONFIRM
        if trial.mode is Mode.SURVEY:
            trainers, expandable = self._trainers(), answers[0].expandable_segments
            resolved = trainers.settings_of(trainers.reports[0])
            if resolved and expandable is not None:  # a script may set the allocator itself
                resolved = replace(resolved, expandable_segments=expandable)
            self._survives_oom = bool(outcome.survey and outcome.survey.survives_oom)
            return replace(outcome, resolved=resolved, ranks=trainers.reports[0].ranks, check=self._check(1))
        # The cap of --memory-limit holds only torch's allocator, and is lowered after more was taken outside it.
        if cap and (outcome.peak or 0) + outcome.excess > cap.size and trial.mode is not Mode.SIZING:
            phase = Phase.FORWARD if trial.work and trial.work.batches else Phase.EVAL
            failure = Failure(Kind.GPU_OOM, phase, capacity=given, message="it went over the --memory-limit")
            return Outcome(trial, self.spec.number, failure, limit=outcome.limit, survived=self._survives_oom)
        return outcome

    def _oom_of(self, report: Failed) -> Failure | None:
        failure = diagnose_text(report.traceback)
        on_the_device = failure.kind is Kind.GPU_OOM or (failure.kind is Kind.HOST_OOM and self._job.on_cpu)
        if not on_the_device or report.stage is None:  # a survey takes memory that the real run does not
            return None
        in_step = failure.phase if failure.phase in (Phase.LOSS, Phase.BACKWARD, Phase.OPTIMIZER) else Phase.FORWARD
        failure = replace(failure, phase=_STAGES.get(report.stage, in_step), step=None)
        if not self.process.is_over:  # what a neighbour holds can be told apart only once the launch's own is free
            return replace(failure, held_by_others=None, advice=advise(failure))
        failure = self.process.explained(failure)
        # Beside a neighbour, settings that were confirmed within the free memory are still good.
        return replace(failure, held_by_others=None) if self._has_confirmed else failure

    def _timed(self, outcome: Outcome) -> Outcome:
        """Each outcome of a rehearsal gets its own stretch of the launch's time."""
        since, self._reported_until = self._reported_until, self.process.seconds
        timeline = tuple(point for point in self.process.monitor.timeline if point[0] >= since)
        return replace(outcome, seconds=self._reported_until - since, timeline=timeline)
