"""The search inside a rehearsal.

Where an OOM would end the launch, it predicts, confirms the best replacement, and only then meets the likely OOM.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import filterfalse, product

from swiftguard.core import DataLoss, Mode, Status, Trial, Verdict
from swiftguard.knobs import DATA_KNOBS, KNOBS, Saves, Settings, Tier
from swiftguard.runtime.shared.plan import Budget
from swiftguard.search.candidates import Found
from swiftguard.search.history import History
from swiftguard.search.memory.budget import budget_for
from swiftguard.search.memory.forecast import MARGIN, Forecast
from swiftguard.search.memory.predictor import phases_of
from swiftguard.search.strategies.data_limits import DataLimits, loss_of, with_longest_length
from swiftguard.search.strategies.fastest import fastest
from swiftguard.search.strategies.least_memory import memory_needed, no_fit
from swiftguard.search.strategies.measuring import confirm, next_measurement, survey
from swiftguard.search.strategies.regrouping import can_regroup, regrouped, regrouping_for
from swiftguard.search.strategies.savers import saves_above, without_a_needless_chunked_loss

_WORTH_A_LAUNCH = 0.05  # of the limit: the least that sharding must promise to save


class Rehearsal:
    def __init__(self, history: History) -> None:
        self._history = history
        self._candidates = history.candidates
        self._baseline = history.baseline
        self._forecast = Forecast(history)
        self._setups = list(filterfalse(self._forecast.is_hopeless, self._candidates.setups(self._baseline)))

    def plan(self) -> Trial | Verdict:
        found = self._lossless() or self._lossy()
        oom = self._oom_still_to_observe(found)
        if isinstance(found, Trial) and found.work and self._history.live in (None, found.work.launch):
            return found
        if isinstance(found, Settings) and self._history.policy.fastest and not self._history.loses_data(found):
            found, oom = (regrouped if can_regroup(self._forecast, found) else fastest)(self._forecast, found), None
        if isinstance(found, Settings):
            return oom or self._fits(found)
        return oom or found or no_fit(self._forecast)

    def _lossless(self) -> Found:
        forecast = self._forecast
        if self._history.passed(self._baseline, Mode.CONFIRM):
            return self._baseline
        if self._survives_the_typed_batch() and not forecast.is_ruled_out(self._baseline):
            return self._confirmed(self._baseline)
        # Headroom yields to data, and to slowness.
        for slow, with_headroom, setup in product((False, True), (True, False), self._setups):
            if any(KNOBS[name].tier is Tier.SLOW for name in setup.changes_from(self._baseline)) != slow:
                continue
            if forecast.is_surveyed(setup):
                if found := self._choose(setup, with_headroom=with_headroom):
                    return self._confirmed(found)
            elif self._may_suffice(setup, forecast.budget(self._history.policy.headroom if with_headroom else 0)):
                return survey(forecast, setup, self._why_launch(setup))
        return None

    def _survives_the_typed_batch(self) -> bool:
        """Then that is tried first, and a command that fits pays for little else."""
        if not self._forecast.is_surveyed(self._baseline):
            return False
        data = self._forecast.data(self._baseline)
        return data.survey.survives_oom and self._history.live == data.launch

    def _lossy(self) -> Found:
        forecast = self._forecast
        policy = self._history.policy
        # The user who is to be asked may accept more than the budget, so that is searched too, but last.
        budgets = [policy, replace(policy, max_data_loss=1)] if policy.asks_first and policy.max_data_loss else [policy]
        for allowed, sharding in product(budgets, self._shardings_for_less_data()):
            if not forecast.is_surveyed(sharding):
                return survey(forecast, sharding, "sharding leaves more room for the data")
            found = DataLimits(forecast, sharding, allowed).choose()
            if isinstance(found, Settings):
                capped = found
                found = self._choose(capped, with_headroom=True) or self._choose(capped, with_headroom=False)
                found = with_longest_length(forecast, found) if isinstance(found, Settings) else found
            if found is not None:
                return self._confirmed(found)
        return None

    def _choose(self, base: Settings, *, with_headroom: bool) -> Found:
        """The fastest micro-batch, switches and eval batch for `base` that are predicted to fit."""
        options = [settings for chain in self._candidates.chains(base) for settings in chain]
        while isinstance(training := self._first_fitting(options, Saves.TRAINING, with_headroom), Settings):
            sizes = [replace(training, eval_batch_size=size) for size in self._candidates.eval_batch_sizes(base)]
            if found := self._first_fitting(sizes, Saves.EVALUATION, with_headroom):
                return without_a_needless_chunked_loss(self._forecast, found) if isinstance(found, Settings) else found
            options = [settings for settings in options if Saves.EVALUATION in settings.saves_over(training)]
        return training

    def _first_fitting(self, options: list[Settings], side: Saves, with_headroom: bool) -> Found:
        original, headroom = self._history.original, self._history.policy.headroom
        fitting: dict[Settings, int] = {}
        for settings in options:
            if self._history.known_to_oom(settings, phases_of(side)):  # which saves making its predictor
                continue
            predictor = self._forecast.predictor(settings, side is Saves.EVALUATION)
            if predictor.known_to_oom() or self._history.failed_otherwise(settings):
                continue
            if trial := next_measurement(predictor):
                return trial
            # What was seen to pass fits, even where the reading says otherwise.
            if predictor.is_measured() or predictor.peak() <= self._forecast.budget(MARGIN):
                # Headroom is asked of what swiftguard chose, not of what the user typed.
                is_as_typed = settings == options[0] and settings.is_modelled_like(original, side)
                if is_as_typed or predictor.has_room(headroom):
                    return settings
                fitting[settings] = predictor.peak()
        if with_headroom or not fitting:
            return None
        least = min(fitting.values())
        return next(settings for settings, peak in fitting.items() if peak <= least + self._forecast.limit * MARGIN)

    def _confirmed(self, found: Trial | Settings) -> Trial | Settings:
        if isinstance(found, Trial):
            return found
        return confirm(self._forecast, found, "as typed" if found == self._baseline else "predicted to fit")

    def _oom_still_to_observe(self, found: Found) -> Trial | None:
        """The OOM that must still be seen before `found` may be taken, or before this launch is left."""
        chosen = found.settings if isinstance(found, Trial) else found
        surveyed = [self._candidates.leanest(setup) for setup in self._setups if self._forecast.is_surveyed(setup)]
        if found == self._baseline or not (surveyed or isinstance(found, Settings)):
            return None
        is_lossless = chosen is not None and not self._history.loses_data(chosen)
        suspect = self._baseline if is_lossless else min(surveyed, key=self._forecast.peak)
        if self._forecast.is_ruled_out(suspect):
            return None
        trial = confirm(self._forecast, suspect, "predicted not to fit")
        return trial if isinstance(trial, Trial) else None

    def _shardings_for_less_data(self) -> list[Settings]:
        shardings = list(filterfalse(self._forecast.is_hopeless, self._candidates.shardings(self._baseline)))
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
            alike = (other for other in self._candidates.shardings(known) if other.offload == sharding.offload)
            may_fit = self._forecast.model_state(known, sharding) <= self._forecast.limit
            return may_fit or sharding.zero_stage == max(other.zero_stage for other in alike)
        gain = self._forecast.sharding_gain(known, sharding)
        return gain > self._forecast.limit * 0.01 and self._forecast.peak(known) - gain <= budget

    def _why_launch(self, sharding: Settings) -> str:
        if sharding != self._baseline:
            return "no smaller batch is enough"
        is_fragmented = any(failure.is_fragmentation for _, failure in self._history.ooms)
        return "memory is fragmented" if is_fragmented else "as typed"

    def _fits(self, settings: Settings) -> Verdict:
        forecast, confirmed = self._forecast, self._history.passed(settings, Mode.CONFIRM)
        assert confirmed is not None and confirmed.peak is not None and confirmed.limit is not None
        training, evaluation = forecast.sides(settings)
        evidence = "sampled" if any(split.sampled for split in training.data.splits) else "worst-case"
        peak, excess = confirmed.peak, confirmed.excess
        own = training.peak_of_each_ranks_own()
        if own and max(evaluation.peak(), confirmed.step_peak or 0) < own[0] < peak:
            peak, excess = own
        return Verdict(
            Status.FITS,
            settings,
            evidence,
            peak + excess,
            confirmed.limit + excess,
            forecast.parts(settings),
            self._loss(settings),
            transient=max(training.transient(), evaluation.transient()),
            budget=self._budget(settings),
            saves_above=saves_above(forecast, settings),
        )

    def _loss(self, settings: Settings) -> DataLoss:
        loss = loss_of(self._forecast, settings)
        if not self._history.loses_data(settings):
            return loss
        whole = self._candidates.leanest(settings.with_values_of(self._history.original, DATA_KNOBS))
        return replace(loss, kept_in=memory_needed(self._forecast, whole))

    def _budget(self, settings: Settings) -> Budget | None:
        history, is_split = self._history, settings.split != self._history.original.split
        budget = budget_for(self._forecast, settings) if is_split else None
        if not history.policy.fastest or history.loses_data(settings):
            return budget
        # It may be the smaller batch itself that is faster, and not only what fits.
        return regrouping_for(history, settings) or (budget and replace(budget, rows=settings.batch_size))
