"""The search inside a rehearsal: predict, confirm the best replacement, and only then meet the likely OOM."""

from __future__ import annotations

from itertools import product

from swiftguard.core import Mode, Status, Trial, Verdict
from swiftguard.knobs import DATA_KNOBS, KNOBS, Settings, Tier
from swiftguard.search.candidates import Found
from swiftguard.search.history import History, launched_with
from swiftguard.search.memory.forecast import Forecast
from swiftguard.search.strategies.data_limits import DataLimits, loss_of, with_longest_length
from swiftguard.search.strategies.fastest import fastest
from swiftguard.search.strategies.least_memory import no_fit

_WORTH_A_LAUNCH = 0.05  # of the limit: the least that sharding must promise to save


class Rehearsal:
    def __init__(self, history: History) -> None:
        self._history = history
        self._candidates = history.candidates
        self._baseline = history.baseline
        self._forecast = Forecast(history)

    def plan(self) -> Trial | Verdict:
        found = self._lossless()
        if found is None:
            found = self._lossy()
        oom = self._oom_still_to_observe(found)
        if isinstance(found, Trial) and not self._leaves_the_launch(found):
            return found
        if isinstance(found, Settings) and self._history.policy.fastest and not self._loses_data(found):
            found, oom = fastest(self._forecast, found), None
        if oom is not None:
            return oom
        if isinstance(found, Trial):
            return found
        return no_fit(self._forecast) if found is None else self._fits(found)

    def _lossless(self) -> Found:
        forecast = self._forecast
        if self._history.passed(self._baseline, Mode.CONFIRM):
            return self._baseline
        setups = self._hopeful(self._candidates.setups(self._baseline))
        # Headroom yields to data, and to slowness.
        for slow, with_headroom, setup in product((False, True), (True, False), setups):
            if any(KNOBS[name].tier is Tier.SLOW for name in setup.changes_from(self._baseline)) != slow:
                continue
            if forecast.is_surveyed(setup):
                if found := forecast.choose(setup, with_headroom=with_headroom):
                    return self._confirmed(found)
            elif self._may_suffice(setup, forecast.budget(self._history.policy.headroom if with_headroom else 0)):
                return forecast.survey(setup, self._why_launch(setup))
        return None

    def _lossy(self) -> Found:
        forecast = self._forecast
        for sharding in self._shardings_for_less_data():
            if not forecast.is_surveyed(sharding):
                return forecast.survey(sharding, "sharding leaves more room for the data")
            found = DataLimits(forecast, sharding).choose()
            if isinstance(found, Settings):
                capped = found
                found = forecast.choose(capped, with_headroom=True) or forecast.choose(capped, with_headroom=False)
                found = with_longest_length(forecast, found) if isinstance(found, Settings) else found
            if found is not None:
                return self._confirmed(found)
        return None

    def _confirmed(self, found: Trial | Settings) -> Trial | Settings:
        if isinstance(found, Trial):
            return found
        return self._forecast.confirm(found, "as typed" if found == self._baseline else "predicted to fit")

    def _oom_still_to_observe(self, found: Found) -> Trial | None:
        """The OOM that must still be seen before `found` may be taken, or before this launch is left."""
        if isinstance(found, Settings) and not self._loses_data(found):
            suspect = self._baseline
            if found == suspect:
                return None
        else:
            surveyed = list(filter(self._forecast.is_surveyed, self._hopeful(self._candidates.setups(self._baseline))))
            if not surveyed:
                return None
            suspect = min(map(self._candidates.leanest, surveyed), key=self._forecast.peak)
            if isinstance(found, Trial) and not self._loses_data(found.settings):
                suspect = self._baseline
        if self._forecast.known_to_oom(suspect) or self._history.failed_otherwise(suspect):
            return None
        trial = self._forecast.confirm(suspect, "predicted not to fit")
        return trial if isinstance(trial, Trial) else None

    def _hopeful(self, setups: list[Settings]) -> list[Settings]:
        return [setup for setup in setups if not self._forecast.is_hopeless(setup)]

    def _shardings_for_less_data(self) -> list[Settings]:
        shardings = self._hopeful(self._candidates.shardings(self._baseline))
        if len(shardings) < 2 or not self._forecast.is_surveyed(shardings[0]):
            return [sharding for sharding in shardings if self._forecast.is_surveyed(sharding)]
        if not any(map(self._candidates.allows, DATA_KNOBS)):
            return []
        first, lean = shardings[0], self._candidates.leanest(shardings[0])
        gains = {sharding: self._forecast.sharding_gain(lean, sharding) for sharding in shardings[1:]}
        worthwhile = [sharding for sharding, gain in gains.items() if gain > self._forecast.limit * _WORTH_A_LAUNCH]
        on_device = [sharding for sharding in worthwhile if not sharding.offload]
        ordered = [first, *on_device[-1:], *worthwhile[-1:]]
        if on_device and gains[on_device[-1]] > self._forecast.limit / 4:
            ordered.insert(0, on_device[-1])
        return list(dict.fromkeys(ordered))

    def _may_suffice(self, sharding: Settings, budget: float) -> bool:
        """Hopeful on purpose: a wrong yes costs a launch, a wrong no may cost data."""
        known = self._candidates.leanest(sharding.with_values_of(self._baseline, ("zero_stage", "offload")))
        if not self._forecast.is_surveyed(known) or sharding.zero == known.zero:
            return True
        if self._forecast.is_hopeless(known):
            # The optimizer's state is only an estimate, so it may rule out any stage but the highest.
            stages = [
                other.zero_stage for other in self._candidates.shardings(known) if other.offload == sharding.offload
            ]
            may_fit = self._forecast.model_state(known, sharding) <= self._forecast.limit
            return may_fit or sharding.zero_stage == max(stages)
        gain = self._forecast.sharding_gain(known, sharding)
        return gain > self._forecast.limit * 0.01 and self._forecast.peak(known) - gain <= budget

    def _why_launch(self, sharding: Settings) -> str:
        if sharding != self._baseline:
            return "no smaller batch is enough"
        is_fragmented = any(failure.is_fragmentation for _, failure in self._history.ooms)
        return "memory is fragmented" if is_fragmented else "as typed"

    def _leaves_the_launch(self, trial: Trial) -> bool:
        last = self._history.outcomes[-1:]
        return bool(last and last[0].passed and trial.work and trial.work.launch != launched_with(last[0]))

    def _loses_data(self, settings: Settings) -> bool:
        return settings.data_limits != self._baseline.data_limits

    def _fits(self, settings: Settings) -> Verdict:
        confirmed = self._history.passed(settings, Mode.CONFIRM)
        assert confirmed is not None
        survey = self._forecast.data(settings).survey
        sampled = survey.train.sampled or bool(survey.eval and survey.eval.sampled)
        loss = loss_of(self._forecast, settings) if self._loses_data(settings) else self._forecast.data(settings).loss()
        evidence = "sampled" if sampled else "worst-case"
        assert confirmed.peak is not None and confirmed.limit is not None
        (training, evaluation), peak, excess = self._forecast.sides(settings), confirmed.peak, confirmed.excess
        own = training.peak_of_each_ranks_own()
        if own and max(evaluation.peak(), confirmed.step_peak or 0) < own[0] < peak:
            peak, excess = own
        return Verdict(
            Status.FITS,
            settings,
            evidence,
            peak + excess,
            confirmed.limit + excess,
            self._forecast.parts(settings),
            loss,
            transient=max(training.transient(), evaluation.transient()),
        )
