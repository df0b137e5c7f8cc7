"""The planner for all that needs no restart. Every rank runs it on the same readings, and so takes the same turns.

Where an OOM would end the launch, it predicts, confirms the best replacement, and only then meets the likely OOM.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Callable, Collection, Optional, Sequence

from ..shared.cost import cost_of
from ..shared.knobs import DATA_KNOBS, SCALING_KNOBS, Saves, Settings
from ..shared.plan import SLOW_SAVERS, Budget, Plan
from ..shared.protocol import Survey
from ..shared.search import NO_BATCH, Finding, Mode, Need, Reading, Search, Trial
from .budget import budget_for, saves_above
from .caps import Caps
from .fastest import Fast, FastPlanner
from .forecast import MARGIN, Forecast
from .scaling import next_heavier, next_measurement, whole_measurement

_MOST_READINGS = 200
_SIZINGS_USED = 3
_RECOMPUTING = 4 / 3  # times as long as a step without

Run = Callable[[Trial, Optional[Finding]], Reading]  # see `Trying`
CheckParts = Callable[[Sequence[str]], Collection[str]]  # those of these parts that give the typed step


class Planner:
    def __init__(self, search: Search, survey: Survey, limit: int, run: Run, check: CheckParts) -> None:
        self._search = search
        self._survey = survey
        self._limit = limit
        self._run = run
        self._check = check
        self._lean = replace(search.options[-1], eval_batch_size=search.eval_sizes[-1])
        self._readings = [own for own in search.readings if not own.trial.plan]
        self._may_be_fast = not any(own.ran_out for own in search.readings if own.trial.plan)
        self._confirmed: dict[Settings, Reading] = {}  # in this launch
        self._forecast = self._foresee()

    def answer(self) -> Finding:
        return self._size() if self._search.trial.mode is Mode.SIZING else self._find()

    def _find(self) -> Finding:
        search = self._search
        typed = search.options[0]
        must_fail = typed.trains_like(search.original) and not search.policy.fastest
        if must_fail and self._survey.survives_oom and self._passes(typed, "as typed"):
            return self._finding(typed)  # so a command that fits pays for little else
        for _ in range(_MOST_READINGS):
            lossless = self._choose(self._in_order(search.options))
            chosen = lossless or self._with_less_data()
            is_new = chosen not in self._confirmed
            if chosen and not self._passes(chosen, "as typed" if chosen == typed else "predicted to fit"):
                continue
            if lossless and is_new and self._saves_in_vain(lossless):
                continue
            finding = self._with_speed(self._finding(chosen))
            suspect = typed if lossless else self._lean  # only its OOM justifies the change
            if lossless and (lossless == typed or not must_fail):
                return finding
            if not self._passes(suspect, "predicted not to fit", finding):
                return finding
            if lossless:
                return self._finding(typed)
        raise NotImplementedError("no prediction has held")

    def _saves_in_vain(self, settings: Settings) -> bool:
        """Whether a saver that costs time has not given the headroom for which it may have been chosen."""
        is_costly = any(name in SLOW_SAVERS for name in settings.changes_from(self._search.trial.settings))
        return is_costly and not self._has_room(settings, Saves.TRAINING)

    def _in_order(self, options: Sequence[Settings]) -> Sequence[Settings]:
        """Where only flags can give speed: by the tokens of ordinary batches, padding included, and a cost for each."""

        def time(settings: Settings) -> float:
            rows = self._forecast.data(settings).ordinary_rows() * settings.rows_per_step
            size = settings.batch_size
            batches = (tuple(rows[start : start + size]) for start in range(0, len(rows), size))
            tokens = sum(cost_of(batch, self._survey).tokens + Budget().overhead for batch in batches)
            return tokens * (_RECOMPUTING if settings.checkpointing else 1)

        is_by_flags = self._search.policy.fastest and "pieces" not in self._parts
        return sorted(options, key=time) if is_by_flags else options

    @cached_property
    def _parts(self) -> Collection[str]:
        return self._check(self._search.fast_parts) if self._may_be_fast and self._search.fast_parts else ()

    def _with_speed(self, finding: Finding) -> Finding:
        """A training that fits as typed stays so, unless speed was asked for."""
        settings, original = finding.settings, self._search.original
        if settings is None or finding.peak is None:
            return finding
        if any(knob in SCALING_KNOBS for knob in settings.changes_from(finding.asked)):
            return finding  # a further launch is rehearsed with these caps, and plans for itself
        is_as_typed = replace(settings, eval_batch_size=original.eval_batch_size).trains_like(original)
        streams = self._may_be_fast and settings.streamed_layers and self._survey.resident_sizes
        if (is_as_typed and not self._search.policy.fastest) or not (self._parts or streams):
            return finding
        confirmed = self._confirmed[settings]
        peak = confirmed.peak or 0
        planner = FastPlanner(self._forecast, settings, peak, self._parts, lambda trial: self._run(trial, None))
        fast = planner.find() if self._parts else None
        if streams and confirmed.trial.work:
            fast = planner.with_resident_layers(fast or Fast(Plan(), peak, confirmed.trial.work))
        if fast is None:
            return finding
        excess = (finding.limit or 0) - (confirmed.limit or 0)
        parts = finding.parts
        if parts and (count := fast.plan.streamed_layers):
            parts = replace(parts, weights=parts.weights + self._survey.resident_sizes[count])
        return replace(finding, plan=fast.plan, peak=max(finding.peak, fast.peak + excess), parts=parts)

    def _choose(self, options: Sequence[Settings]) -> Settings | None:
        """The first that is predicted to fit, with its eval batch. Headroom yields to slowness, and to data."""
        for slow, with_headroom in product((False, True), (True, False)):
            left = [own for own in options if own.is_slower_than(self._search.trial.settings) == slow]
            while training := self._first_fitting(left, Saves.TRAINING, with_headroom):
                sizes = [replace(training, eval_batch_size=size) for size in self._search.eval_sizes]
                if found := self._first_fitting(sizes, Saves.EVALUATION, with_headroom):
                    return found
                left = [own for own in left if Saves.EVALUATION in own.saves_over(training)]
        return None

    def _first_fitting(self, options: Sequence[Settings], side: Saves, with_headroom: bool) -> Settings | None:
        evaluation = side is Saves.EVALUATION
        fitting: dict[Settings, int] = {}
        for settings in options:
            predictor = self._forecast.predictor(settings, evaluation)
            while not predictor.known_to_oom() and (trial := next_measurement(predictor)):
                self._read(trial)
                predictor = self._forecast.predictor(settings, evaluation)
            # What was seen to pass fits, even where the reading says otherwise.
            may_fit = predictor.is_measured() or predictor.peak() <= self._forecast.budget(MARGIN)
            if may_fit and not predictor.known_to_oom():
                if self._has_room(settings, side):
                    return settings
                fitting[settings] = predictor.peak()
        if with_headroom or not fitting:
            return None
        least = min(fitting.values())
        return next(settings for settings, peak in fitting.items() if peak <= least + self._limit * MARGIN)

    def _has_room(self, settings: Settings, side: Saves) -> bool:
        """Headroom is asked of what swiftguard chose, not of what the user typed."""
        original = self._search.original
        size = "eval_batch_size" if side is Saves.EVALUATION else "batch_size"
        is_as_typed = getattr(settings, size) == getattr(original, size) and settings.is_modelled_like(original, side)
        predictor = self._forecast.predictor(settings, side is Saves.EVALUATION)
        return is_as_typed or predictor.has_room(self._search.policy.headroom)

    def _with_less_data(self) -> Settings | None:
        """Each cap is run whole, and chosen again by what that shows."""
        self._approach(self._lean)
        while capped := Caps(self._forecast, self._lean).choose():
            sides = self._forecast.sides(capped)
            unmeasured = (whole_measurement(side) for side in sides if not side.is_measured())
            if trial := next_measurement(*sides) or next(unmeasured, None):
                self._read(trial)
            elif found := self._choose([own.with_values_of(capped, DATA_KNOBS) for own in self._search.options]):
                alike = [own for own in self._confirmed if replace(own, max_length=found.max_length) == found]
                longest = Caps(self._forecast, self._lean).with_longest_length(found)
                return next(own for own in (*alike, longest, found) if not self._forecast.is_ruled_out(own))
            else:
                break
        return None

    def _approach(self, settings: Settings, otherwise: Callable[[], Finding | None] = lambda: None) -> None:
        while not self._fails_at_rest() and (trial := next_measurement(*self._forecast.sides(settings))):
            self._read(trial, otherwise())

    def _fails_at_rest(self) -> bool:
        return any(reading.ran_out in NO_BATCH for reading in self._readings)

    def _passes(self, settings: Settings, reason: str, otherwise: Finding | None = None) -> bool:
        """Whether its heaviest batches do."""
        if settings not in self._confirmed and not self._forecast.is_ruled_out(settings):
            training, evaluation = self._forecast.sides(settings)
            work = training.data.work(training.batches, evaluation.batches)
            predicted = self._forecast.peak(settings) if training.models else None
            self._confirmed[settings] = self._read(
                Trial(Mode.CONFIRM, settings, reason, work, predicted=predicted), otherwise
            )
        return not self._forecast.is_ruled_out(settings)

    def _read(self, trial: Trial, otherwise: Finding | None = None) -> Reading:
        if len(self._readings) > _MOST_READINGS:
            raise NotImplementedError(f"{_MOST_READINGS} measurements have led nowhere")
        reading = self._run(trial, otherwise)
        self._readings.append(reading)
        self._limit = reading.limit or self._limit
        self._forecast = self._foresee()
        return reading

    def _foresee(self) -> Forecast:
        """Sizing shows nothing of what fits."""
        readings = [own for own in self._readings if own.trial.mode is not Mode.SIZING]
        return Forecast(self._search, self._survey, self._limit, readings)

    def _finding(self, settings: Settings | None) -> Finding:
        forecast = self._forecast
        asked = self._search.trial.settings
        is_lossless = settings and settings.data_limits == asked.data_limits
        finding = Finding(asked, None if is_lossless else self._need(forecast))
        if settings is None:
            return finding
        confirmed = self._confirmed[settings]
        assert confirmed.peak is not None and confirmed.limit is not None
        training, evaluation = forecast.sides(settings)
        peak, excess = confirmed.peak, confirmed.excess
        own = training.peak_of_each_ranks_own()
        if own and max(evaluation.peak(), confirmed.step_peak or 0) < own[0] < peak:
            peak, excess = own
        evidence = "worst-case"
        if any(split.sampled for split in training.data.splits):
            evidence = "sampled"
        elif training.may_fragment() or evaluation.may_fragment():
            evidence = "first-steps"
        is_split = settings.split != self._search.original.split
        return replace(
            finding,
            settings=settings,
            has_room=all(map(partial(self._has_room, settings), (Saves.TRAINING, Saves.EVALUATION))),
            evidence=evidence,
            peak=peak + excess,
            limit=confirmed.limit + excess,
            parts=forecast.parts(settings),
            budget=budget_for(forecast, settings) if is_split else None,
            saves_above=saves_above(forecast, settings),
        )

    def _need(self, forecast: Forecast) -> Need:
        sides = forecast.sides(self._lean)
        return Need(
            self._lean,
            forecast.parts(self._lean),
            forecast.peak(self._lean) if all(side.has_measurements for side in sides) else None,
            sides[0].is_crowded_out() and not self._lean.zero_stage,
            any(side.may_hide_a_square() for side in sides),
            any(side.may_invent_a_square() for side in sides),
        )

    def _size(self) -> Finding:
        """Where nothing fits. Training is scaled up until it runs out, which may end the launch, so it goes last."""

        def so_far() -> Finding:
            sized = self._as_on_a_larger_device()
            source = sized if sized.predictor(self._lean).models else self._forecast
            return Finding(self._search.trial.settings, replace(self._need(source), is_crowded=False), is_a_size=True)

        if not self._forecast.predictor(self._lean).models:
            self._approach(self._lean, so_far)
        while self._need(self._forecast).is_crowded:
            training, evaluation = self._as_on_a_larger_device().sides(self._lean)
            trial = next_measurement(evaluation) or next_heavier(training)
            if trial is None or self._read(replace(trial, mode=Mode.SIZING), so_far()).ran_out:
                break
        return so_far()

    def _as_on_a_larger_device(self) -> Forecast:
        """By the sizing measurements, on a device that also has room for what they leave out."""
        sized = [own for own in self._readings if own.trial.mode is Mode.SIZING and own.measures]
        left_out = next((own.parts.gradients + own.parts.optimizer for own in reversed(sized) if own.parts), 0)
        # Light measurements peak at other moments of the step than heavy ones do, and would bend the line.
        heaviest = [own for own in sized if not own.measures[0].evaluation][-_SIZINGS_USED:]
        evaluations = [own for own in sized if own.measures[0].evaluation]
        return Forecast(self._search, self._survey, self._limit + left_out, evaluations + heaviest)
