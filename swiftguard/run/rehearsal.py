"""A rehearsal from the outside: one launch whose planner is asked what fits, until it trains or is ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from swiftguard.core import Failure, Kind, MeasureRequest, Mode, Outcome, Phase, Trial
from swiftguard.diagnose import advise, diagnose_text
from swiftguard.run.launch import Listener, ProcessLaunch, State, last_line
from swiftguard.run.spec import LaunchSpec, Purpose
from swiftguard.run.stalls import Stall
from swiftguard.runtime.shared.protocol import Attached, Failed, Message, Resolved, Surveyed, Train
from swiftguard.runtime.shared.search import Finding, Reading, Search, Trying
from swiftguard.search import is_searchable

_STAGES = {"load": Phase.LOAD, "eval": Phase.EVAL, "save": Phase.SAVE, "optimizer": Phase.OPTIMIZER}


class ProbedLaunch(ProcessLaunch):
    _reported_until = 0.0
    _has_confirmed = False
    _is_undone = False
    _why_stuck: str | None = None
    _limit: int | None = None  # as the probe last read it
    _trying: Trying | None = None  # the trial that has no reading yet

    @property
    def can_train(self) -> bool:
        return self.state is State.REHEARSING and self._is_undone and self.spec.purpose is Purpose.TRAIN

    def survey(self, listener: Listener) -> list[Outcome]:
        """If the probe never takes over, the launch has been a short trial or the real run, and counts as that."""
        spec = self.spec
        survey = Trial(Mode.SURVEY, spec.settings, spec.trial.reason, MeasureRequest(spec.settings))
        if spec.purpose is Purpose.TRAIN:
            self._watch(listener, lambda: self.state is State.REHEARSING)
        else:
            self._wait("loading the model and the data", lambda: self.state is State.REHEARSING)
        if self.state is State.REHEARSING:
            self._end_the_line()
            self._await(Surveyed, Stall())
            outcome = self._failure_of(survey, Surveyed) or self._surveyed(survey)
            outcome = self._pooled(self._timed(outcome), is_probed=True)
            self._is_undone = outcome.survived or (outcome.survey is not None and not outcome.survey.why_throwaway)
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

    def _surveyed(self, trial: Trial) -> Outcome:
        ranks = self._channel.take(Surveyed)
        self._limit = min(filter(None, (self._given_limit, *(own.limit for own in ranks))), default=None)
        trainers = self._trainers()
        resolved = trainers.settings_of(trainers.reports[0])
        if resolved and ranks[0].expandable_segments is not None:  # a script may set the allocator itself
            resolved = replace(resolved, expandable_segments=ranks[0].expandable_segments)
        return Outcome(
            trial,
            self.spec.number,
            peak=max(own.peak for own in ranks),
            limit=self._limit,
            resolved=resolved,
            ranks=trainers.reports[0].ranks,
            survey=ranks[0].survey,
            check=self._check(1),
        )

    @property
    def _given_limit(self) -> int | None:
        cap = self.spec.hooks.gpu_limit
        return cap.size if cap else self.process.monitor.limit if self._job.on_cpu else None

    def plan(self, search: Search) -> Iterator[Outcome]:
        """One outcome for each trial that the planner runs. The last has its finding, or says why there is none."""
        self._channel.send(replace(search, limit=self._given_limit))
        self._trying = None
        stall = Stall()
        while self._await(Finding, stall):
            yield from self._readings(search)
        yield from self._readings(search)
        trying = self._trying or Trying(search.trial)
        outcome = self._failure_of(trying.trial, Finding)
        if outcome is None:
            finding = self._channel.take(Finding)[0]
            outcome = Outcome(
                replace(search.trial, mode=Mode.PLAN), self.spec.number, finding=finding, check=self._check(1)
            )
        outcome = self._pooled(self._timed(replace(outcome, resolved=None)), is_probed=True)
        if outcome.unprobed:
            yield replace(outcome, trial=trying.trial if trying.trial.plan else search.trial)
        else:
            yield replace(outcome, finding=trying.otherwise) if outcome.failure else outcome

    def _readings(self, search: Search) -> Iterator[Outcome]:
        """Every rank has the same."""
        for event in self._channel.take_the_first_ranks(Trying, Reading):
            if isinstance(event, Reading):
                self._trying = None
                yield self._timed(self._outcome_of(event))
            elif isinstance(event, Trying):
                self._trying = event
                self._shared.narrator.predicted(event.trial, search.original)

    def _outcome_of(self, reading: Reading) -> Outcome:
        self._limit = reading.limit or self._limit
        outcome = Outcome(reading.trial, self.spec.number, limit=self._limit)
        if reading.ran_out:
            self._log.write(reading.traceback.encode(errors="replace"))
            kind = Kind.HOST_OOM if self._job.on_cpu else Kind.GPU_OOM
            phase = _STAGES.get(reading.ran_out, Phase.FORWARD)
            over = Failure(kind, phase, capacity=self._given_limit, message="it went over the --memory-limit")
            failure = self._oom_of(Failed(reading.traceback, reading.ran_out)) or over
            return replace(outcome, failure=failure, survived=True)
        self._has_confirmed |= reading.trial.mode is Mode.CONFIRM
        found = {name: getattr(reading, name) for name in ("peak", "excess", "measures", "step_peak", "parts")}
        return replace(outcome, **found)

    def train(self, spec: LaunchSpec) -> None:
        assert spec.hooks.guard is not None
        self.spec = spec
        self.state = State.TRAINING
        self.process.monitor.peak = None
        self._channel.send(Train(spec.hooks.guard))

    def finish(self, listener: Listener) -> Outcome | None:
        outcome = self._pooled(self._timed(self._to_its_end(listener)))
        return None if outcome.unprobed else outcome

    @property
    def _own_ranks(self) -> int:
        return self._channel.events(Attached)[0].ranks // self._shared.team.size

    def _is_answered(self, answer: type[Message]) -> bool:
        survivors = [failed for failed in self._channel.events(Failed) if failed.survived]
        return len(self._channel.events(answer)) + len(survivors) >= self._own_ranks

    def _await(self, answer: type[Message], stall: Stall) -> bool:
        """Until all ranks have given it, or cannot. True if a trial's news came first."""
        channel = self._channel
        team = self._shared.team

        def is_over() -> bool:
            if team.is_any_at_work(channel.waiting_ranks < self._own_ranks):
                stall.note_work()
            has_failed = any(not failed.survived for failed in channel.events(Failed))
            self._why_stuck = stall.reason(channel.last_heard)
            if self._has_reached("no way back"):
                self._why_stuck = "could not undo its check"
            return self._is_answered(answer) or has_failed or self._why_stuck is not None

        def has_news() -> bool:
            return bool(channel.events(Trying) or channel.events(Reading))

        self._wait("rehearsing", lambda: is_over() or has_news())
        if has_news():
            return True
        team.is_any_at_work(False)
        self._tell_faults()
        return False

    def _failure_of(self, trial: Trial, answer: type[Message]) -> Outcome | None:
        """None if every rank has answered."""
        channel = self._channel
        if self._is_answered(answer):
            if not (reports := channel.take(Failed)):
                return None
            channel.take(answer)
            alive = Outcome(trial, self.spec.number, limit=self.process.monitor.limit, check=self._check(1))
            return self._failed(replace(alive, survived=True), reports)
        if self.process.is_over:  # nothing is trusted after an OOM, and no other death says anything about the real run
            outcome = self._outcome(trial)
            if self._has_reached("broken data") or is_searchable(self._job, outcome.failure):
                return outcome
            return replace(outcome, failure=None, unprobed=f"the launch ended with code {outcome.exit_code}")
        self.process.kill()
        outcome = replace(self._outcome(trial), failure=None, exit_code=None)
        reports = channel.events(Failed)
        return self._failed(outcome, reports) if reports else replace(outcome, unprobed=f"the probe {self._why_stuck}")

    def _failed(self, outcome: Outcome, reports: list[Failed]) -> Outcome:
        self._log.write("".join(report.traceback for report in reports).encode(errors="replace"))
        oom = next(filter(None, map(self._oom_of, reports)), None)
        unprobed = None if oom else f"the probe failed ({last_line(reports[0].traceback)})"
        return replace(outcome, failure=oom, unprobed=unprobed, limit=self._limit or outcome.limit)

    def _oom_of(self, report: Failed) -> Failure | None:
        failure = diagnose_text(report.traceback)
        on_the_device = failure.kind is Kind.GPU_OOM or (failure.kind is Kind.HOST_OOM and self._job.on_cpu)
        if not on_the_device or not report.stage:  # a survey takes memory that the real run does not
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
