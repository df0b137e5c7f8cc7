"""Which launch is to rehearse next. The planner in each has found what fits there with no restart."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from swiftguard.core import MeasureRequest, Mode, Phase, Status, Trial, Verdict
from swiftguard.runtime.shared.knobs import DATA_KNOBS, Settings
from swiftguard.runtime.shared.losses import is_within_budget
from swiftguard.runtime.shared.search import Finding, Need
from swiftguard.search.history import STATIC_PHASES, History
from swiftguard.search.sharding import model_state, sharding_gain

_WORTH_A_LAUNCH = 0.05  # of the limit: the least that sharding must promise to save
_SAFETY = 1.04  # a need is a prediction, and must be enough


class Rehearsal:
    def __init__(self, history: History) -> None:
        self._history = history
        self._candidates = history.candidates
        self._baseline = history.baseline
        self._limit = history.limit or 0
        launches = dict.fromkeys(map(history.startup_of, self._candidates.setups(self._baseline)))
        self._launches = [launch for launch in launches if not self._is_hopeless(launch)]
        findings = [outcome.finding for outcome in history.recorded if outcome.finding and not outcome.unprobed]
        self._needs = {finding.asked: finding.need for finding in findings if finding.need}
        self._findings = {own.asked: own for own in findings if not own.is_a_size and self._still_holds(own)}
        self._sized = {finding.asked for finding in findings if finding.is_a_size}
        self._sized |= {outcome.trial.launch for outcome in history.recorded if outcome.trial.mode is Mode.SIZING}

    def plan(self) -> Trial | Verdict:
        return self._lossless() or self._lossy() or self.no_fit()

    def _lossless(self) -> Trial | Verdict | None:
        """Headroom yields to data, and to slowness."""
        for slow, with_room, launch in product((False, True), (True, False), self._launches):
            finding = self._findings.get(launch)
            if finding is None:
                is_open = not self._history.known_to_oom(self._leanest(launch))
                if is_open and launch.is_slower_than(self._baseline) == slow and self._may_suffice(launch, with_room):
                    return self._ask(launch, self._why_launch(launch))
            elif finding.settings and not self._history.loses_data(finding.settings):
                is_its_turn = finding.settings.is_slower_than(self._baseline) == slow
                if is_its_turn and finding.has_room >= with_room:
                    return self._fits(finding)
        return None

    def _lossy(self) -> Trial | Verdict | None:
        policy = self._history.policy
        # The user who is to be asked may accept more than the budget, so that is searched too, but last.
        for allowed, launch in product((policy, policy.if_asked), self._launches_for_less_data()):
            finding = self._findings.get(launch)
            if finding is None:
                return self._ask(launch, "" if launch == self._baseline else "sharding leaves more room for the data")
            if not (finding.settings and is_within_budget(self._history.loss_of(finding.settings), allowed)):
                continue
            capped = launch.with_values_of(finding.settings, DATA_KNOBS)
            if self._history.startup_of(capped) != launch and not (finding := self._findings.get(capped)):
                return self._ask(capped, "predicted to fit")
            need = self._needs.get(launch)
            return self._fits(finding, self._enough(need) if need and not need.may_be_less else None)
        return None

    def no_fit(self) -> Trial | Verdict:
        """The verdict with the least memory that would fit, or a trial that this figure still needs."""
        history = self._history
        launches = [history.startup_of(sharding) for sharding in self._candidates.shardings(self._baseline)]
        for launch in dict.fromkeys([launches[0], launches[-1]]):
            trial = self._ask(launch, "nothing fits; measuring how much memory would", Mode.SIZING)
            if self._is_worth_sizing(launch) and history.is_affordable(trial):
                return trial
        verdict = history.giving_up(Status.NO_FIT)
        needs = [self._needs[launch] for launch in launches if launch in self._needs]
        if need := min(needs, key=lambda own: (own.peak is None, own.peak), default=None):
            peak = self._enough(need)
            may_need_more = bool(peak and need.may_be_more)
            return replace(verdict, settings=need.settings, parts=need.parts, peak=peak, may_need_more=may_need_more)
        survey = next(filter(None, map(history.surveys.get, launches)), None)
        return replace(verdict, parts=survey.parts if survey else None)

    def _is_worth_sizing(self, launch: Settings) -> bool:
        history = self._history
        need = self._needs.get(launch)
        if launch in self._sized or (need and need.peak and not need.is_crowded):
            return False
        if history.known_to_oom(launch, [Phase.LOAD]) or history.failed_otherwise(launch):
            return False
        if launch.zero_stage and self._is_hopeless(launch):
            return False
        known = self._needs.get(self._baseline)
        if launch == self._baseline or not (known and known.peak):
            return True
        return self._gain(launch) > known.peak * (_SAFETY - 1)

    def _enough(self, need: Need) -> int | None:
        """A prediction under the limit is known to be wrong, and is not passed on."""
        peak = round((need.peak or 0) * (1 if need.may_be_more else _SAFETY))
        return peak if peak > self._limit else None

    def _ask(self, settings: Settings, reason: str, mode: Mode = Mode.PLAN) -> Trial:
        launch = self._history.startup_of(settings)
        if mode is Mode.PLAN and launch != self._history.live:
            return Trial(Mode.SURVEY, launch, reason, MeasureRequest(launch))
        return Trial(mode, settings, reason, MeasureRequest(launch))

    def _fits(self, finding: Finding, kept_in: int | None = None) -> Verdict:
        assert finding.settings is not None
        loss = replace(self._history.loss_of(finding.settings), kept_in=kept_in)
        found = finding.settings, finding.evidence, finding.peak, finding.limit, finding.parts, loss
        return Verdict(Status.FITS, *found, budget=finding.budget, saves_above=finding.saves_above, plan=finding.plan)

    def _still_holds(self, finding: Finding) -> bool:
        history = self._history
        settings = finding.settings
        if settings is None:
            return not history.loses_data(finding.asked)
        is_allowed = self._candidates.allows(*settings.changes_from(finding.asked))
        return is_allowed and not (
            history.is_ruled_out(settings) or history.failed_otherwise(history.startup_of(settings))
        )

    def _leanest(self, launch: Settings) -> Settings:
        return self._candidates.leanest(self._candidates.options(launch)[-1])

    def _is_hopeless(self, launch: Settings) -> bool:
        """Whether it failed before any batch mattered, or cannot start at all."""
        return self._history.known_to_oom(self._leanest(launch), STATIC_PHASES) or self._history.failed_otherwise(
            launch
        )

    def _launches_for_less_data(self) -> list[Settings]:
        shardings = map(self._history.startup_of, self._candidates.shardings(self._baseline))
        launches = [launch for launch in shardings if launch in self._launches]
        if not any(map(self._candidates.allows, DATA_KNOBS)):
            return []
        if not launches or launches[0] != self._baseline or self._baseline not in self._history.surveys:
            return [launch for launch in launches if launch in self._history.surveys] or launches[:1]
        worthwhile = [launch for launch in launches[1:] if self._gain(launch) > self._limit * _WORTH_A_LAUNCH]
        streamed = [launch for launch in worthwhile if launch.streamed_layers]
        on_device = [launch for launch in worthwhile if not (launch.offload or launch.streamed_layers)][-1:]
        first = [launch for launch in (*on_device, *streamed) if self._gain(launch) > self._limit / 4]
        return list(dict.fromkeys([*first, self._baseline, *on_device, *streamed, *worthwhile[-1:]]))

    def _may_suffice(self, launch: Settings, with_room: bool) -> bool:
        """Hopeful on purpose: a wrong yes costs a launch, a wrong no may cost data."""
        history = self._history
        survey = history.surveys.get(self._baseline)
        if survey is None or launch == self._baseline:
            return True
        finding = self._findings.get(self._baseline)
        peak = finding and (finding.need.peak if finding.need else finding.peak)
        if self._is_hopeless(self._baseline):
            # The optimizer's state is only an estimate, so it may rule out any stage but the highest.
            highest = max(other.zero_stage for other in self._launches if other.offload == launch.offload)
            state = model_state(survey.parts, self._baseline, launch, history.job.data_parallel)
            return state <= self._limit or (launch.zero_stage == highest and not launch.streamed_layers)
        budget = self._limit * (1 - history.policy.headroom * with_room)
        return self._gain(launch) > self._limit * 0.01 and (peak or 0) - self._gain(launch) <= budget

    def _gain(self, launch: Settings) -> int:
        history = self._history
        measured = (o.parts for o in reversed(history.valid) if o.parts and o.trial.launch == self._baseline)
        parts = next(measured, None) or history.surveys[self._baseline].parts
        return sharding_gain(parts, self._baseline, launch, history.job.data_parallel)

    def _why_launch(self, launch: Settings) -> str:
        if launch.streamed_layers and self._is_hopeless(self._baseline):
            return "the weights do not fit"
        if launch != self._baseline:
            return "no smaller batch is enough"
        is_fragmented = any(failure.is_fragmentation for _, failure in self._history.ooms)
        return "memory is fragmented" if is_fragmented else "as typed"
