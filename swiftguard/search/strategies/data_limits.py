"""The data knobs in a rehearsal: the largest pixel cap, then the most frames, then the length that loses the least."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from math import inf

from swiftguard.core import DataLoss, Job, Mode, Outcome, Policy
from swiftguard.knobs import DATA_KNOBS, Settings
from swiftguard.runtime.shared.cost import cost_of
from swiftguard.search.candidates import Found
from swiftguard.search.history import History
from swiftguard.search.losses import is_within_budget, loses_few_tokens
from swiftguard.search.memory.batches import DataView, startup_of
from swiftguard.search.memory.forecast import MARGIN, Forecast
from swiftguard.search.strategies.measuring import next_measurement, whole_measurement

_ROOMY = 0.4  # of the limit: with this much left beside the model, a cap keeps the whole headroom
_CLOSE_ENOUGH = 1.06  # a cap that was tried is kept unless the prediction now allows this many times more


class DataLimits:
    def __init__(self, forecast: Forecast, sharding: Settings, policy: Policy) -> None:
        """`policy` has the budgets for the loss."""
        self._policy = policy
        self._forecast = forecast
        self._history = forecast.history
        self._sharding = sharding
        self._lean = self._history.candidates.leanest(sharding)
        self._budgets = [forecast.budget(self._headroom()), forecast.budget(MARGIN)]
        self._pixel_caps = self._history.candidates.pixel_caps(self._largest_image(self._lean))
        if self._pixel_cap_is_ignored():
            self._pixel_caps = range(0)
        rows = forecast.data(self._lean).scaled_rows()
        self._frame_caps = self._history.candidates.frame_caps(
            max((max(r.clips)[0] for r in rows if r.clips), default=0)
        )

    def _headroom(self) -> float:
        """It shrinks where the model leaves little of the device, or it would take most of what the data could have."""
        free = 1 - self._forecast.predictor(self._lean).resident / max(1, self._forecast.limit)
        return max(MARGIN, self._policy.headroom * min(1, free / _ROOMY))

    def choose(self) -> Found:
        """The sharding with the limits at which its leanest settings are predicted to fit."""
        if trial := next_measurement(*self._forecast.sides(self._lean)):
            return trial
        capped = self._capped()
        if capped is None:
            return None
        if trial := next_measurement(*self._forecast.sides(capped)):
            return trial
        unmeasured = [side for side in self._forecast.sides(capped) if not side.is_measured()]
        is_doubtful = self._forecast.peak(capped) > self._budgets[-1]
        if unmeasured and (is_doubtful or self._forecast.needs_a_launch(capped)):
            return whole_measurement(unmeasured[0])  # a launch is dear: see the cap fit in this one first
        return self._sharding.with_values_of(capped, DATA_KNOBS)

    def _capped(self) -> Settings | None:
        by_pixels = (self._by_pixels(budget) for budget in self._budgets)
        by_frames = (self._by_frames(budget) for budget in self._budgets)
        # A dropped row is lost whole, so there headroom yields at once.
        by_length = (self._by_length(budget) for budget in self._budgets[self._history.job.truncation == "delete" :])
        return self._held() or next(filter(None, chain(by_pixels, by_frames, by_length)), None) or self._last_resort()

    def _last_resort(self) -> Settings | None:
        """The least data that is allowed, where only a doubtful prediction speaks against it. An OOM is to decide."""
        base = self._at_the_floors()
        lengths = self._lengths(base)

        def is_allowed(length: int) -> bool:
            return is_within_budget(loss_of(self._forecast, replace(base, max_length=length)), self._policy)

        def may_fit(settings: Settings) -> bool:
            is_near = all(side.may_fit() for side in self._forecast.sides(settings))
            return settings != self._lean and is_near and self._fits(settings, inf)

        shortest = lengths[bisect_left(lengths, True, key=is_allowed) :][:1]
        return next(filter(may_fit, (base, *(replace(base, max_length=length) for length in shortest))), None)

    def _held(self) -> Settings | None:
        """The limits that the last trial launch was started for, unless it shows that they need clearly more memory.

        No two launches read quite the same, and choosing again by each one's readings would cost launch after launch.
        """
        history = self._history
        last = next((outcome for outcome in reversed(history.valid) if outcome.survey), None)
        if last is None or not history.loses_data(last.trial.settings) or self._pixel_cap_is_ignored():
            return None
        earlier = Forecast(history.before(last.launch))
        capped = (
            DataLimits(earlier, self._sharding, self._policy)._capped() if earlier.is_surveyed(self._lean) else None
        )
        if capped is None or startup_of(capped, history) != last.trial.settings:
            return None
        with_headroom, at_most = self._budgets
        tolerated = max(with_headroom, earlier.peak(capped)) + self._forecast.limit * MARGIN
        return capped if self._fits(capped, min(tolerated, at_most)) else None

    def _by_pixels(self, budget: float) -> Settings | None:
        return self._largest(self._lean, "max_pixels", self._pixel_caps, lambda capped: self._fits(capped, budget))

    def _at_the_pixel_floor(self) -> Settings:
        return replace(self._lean, max_pixels=self._pixel_caps[0]) if self._pixel_caps else self._lean

    def _by_frames(self, budget: float) -> Settings | None:
        base = self._at_the_pixel_floor()
        capped = self._largest(base, "max_frames", self._frame_caps, lambda capped: self._fits(capped, budget))
        return capped and self._raised(capped, "max_pixels", self._pixel_caps, budget)

    def _at_the_floors(self) -> Settings:
        base = self._at_the_pixel_floor()
        return replace(base, max_frames=self._frame_caps[0]) if self._frame_caps else base

    def _lengths(self, base: Settings) -> Sequence[int]:
        row_lengths = sorted({row.length for row in self._forecast.data(base).scaled_rows()})
        lengths: Sequence[int] = self._history.candidates.lengths(row_lengths[-1])
        if self._history.job.truncation == "delete":
            lengths = sorted({max(length, lengths[0]) for length in row_lengths[:-1]} if lengths else ())
        return lengths

    def _by_length(self, budget: float) -> Settings | None:
        base = self._at_the_floors()
        capped = self._largest(base, "max_length", self._lengths(base), lambda settings: self._fits(settings, budget))
        if capped is None:
            return None
        loss = loss_of(self._forecast, capped)
        if not is_within_budget(loss, self._policy):
            return None
        capped = self._raised(capped, "max_frames", self._frame_caps, budget)
        return self._with_pixels_back(capped, budget, loss.rows) if self._pixel_caps else capped

    def _loses_only(self, settings: Settings, rows: int | None) -> bool:
        """That many rows, and no more tokens than the user allows."""
        loss = loss_of(self._forecast, settings)
        return loss.rows == rows and loses_few_tokens(loss, self._policy)

    def _raised(self, floored: Settings, knob: str, caps: Sequence[int], budget: float) -> Settings:
        """Its floor was only there to spare a later knob: the largest cap that fits and loses no more rows."""
        if not caps:
            return floored
        rows_lost = loss_of(self._forecast, floored).rows

        def fits(settings: Settings) -> bool:
            return self._fits(settings, budget) and self._loses_only(settings, rows_lost)

        uncapped = floored.with_values_of(self._lean, [knob])
        return uncapped if fits(uncapped) else self._largest(floored, knob, caps, fits) or floored

    def _with_pixels_back(self, floored: Settings, budget: float, rows_lost: int | None) -> Settings:
        """The pixel floor was only there to keep rows: the largest cap that fits and loses no more of them."""

        def lengthened(settings: Settings) -> Settings:
            """Larger images make longer rows, so under `delete` the length follows the longest that stays."""
            if self._history.job.truncation != "delete" or rows_lost is None:
                return settings
            rows = sorted(_as_typed(self._forecast, settings).scaled_rows(), key=lambda row: -row.length)
            counted = zip(rows, accumulate(row.count for row in rows), strict=True)
            longest = next((row.length for row, count in counted if count > rows_lost), 0)
            return replace(settings, max_length=max(longest, settings.max_length or 0))

        def fits(settings: Settings, within: float) -> bool:
            settings = lengthened(settings)
            return self._fits(settings, within) and self._loses_only(settings, rows_lost)

        uncapped = replace(floored, max_pixels=self._lean.max_pixels)
        if fits(uncapped, budget):
            return lengthened(uncapped)
        with_headroom = max(self._budgets[0], self._forecast.peak(floored))
        best = self._largest(floored, "max_pixels", self._pixel_caps, lambda capped: fits(capped, with_headroom))
        return floored if best is None else lengthened(best)

    def _largest(
        self, base: Settings, knob: str, values: Sequence[int], fits: Callable[[Settings], bool]
    ) -> Settings | None:
        def at(value: int) -> Settings:
            return base.with_switch(knob, value)

        is_continuous = knob != "max_length" or self._history.job.truncation != "delete"

        def values_in(outcomes: Iterable[Outcome]) -> list[int]:
            own = dict.fromkeys(getattr(outcome.trial.settings, knob) for outcome in outcomes)
            return [value for value in own if is_continuous and value is not None and value in values]

        tried = values_in(outcome for outcome in reversed(self._history.valid) if outcome.passed)
        ran_out = values_in(outcome for outcome, _ in self._history.ooms)
        # Images are rounded to whole patches, so a cap just under one that was too large gives the same image.
        too_large = min((value for value in (*tried, *ran_out) if not fits(at(value))), default=inf) / _CLOSE_ENOUGH
        count = bisect_left(values, True, key=lambda value: value > max(too_large, values[0]) or not fits(at(value)))
        if not count:
            return None
        best = values[count - 1]
        return at(next((value for value in tried if best / _CLOSE_ENOUGH <= value and fits(at(value))), best))

    def _fits(self, settings: Settings, budget: float) -> bool:
        forecast = self._forecast
        keeps_rows = bool(forecast.predictor(settings).batches)
        unusable = self._history.failed_otherwise(startup_of(settings, self._history))
        ran_out = any(side.known_to_oom() for side in forecast.sides(settings))
        return keeps_rows and not unusable and not ran_out and forecast.peak(settings) <= budget

    def _largest_image(self, settings: Settings) -> int:
        return max((area for row in self._forecast.data(settings).scaled_rows() for area in row.images), default=0)

    def _pixel_cap_is_ignored(self) -> bool:
        """Whether a launch with a lower cap still saw images as large as before."""
        largest = self._largest_image(self._lean)
        return any(
            max(outcome.survey.train.image_areas, default=0) >= largest
            for outcome in self._history.valid
            if outcome.survey and outcome.trial.settings.max_pixels != self._lean.max_pixels
            if (outcome.trial.settings.max_pixels or 0) * 1.5 < largest
        )


def with_longest_length(forecast: Forecast, capped: Settings) -> Settings:
    """Any `max_length` short of the dropped rows keeps the same data. The recipe gets the longest that would fit."""
    history, length = forecast.history, capped.max_length
    drops_rows = history.job.truncation == "delete" and length != startup_of(capped, history).max_length
    if length is None or not drops_rows:
        return capped
    rows = _as_typed(forecast, capped).scaled_rows()
    dropped = min((row for row in rows if row.length > length), key=lambda row: row.length, default=None)
    if dropped is None or dropped.images:
        return capped
    lengths = range(length, int(dropped.length / _CLOSE_ENOUGH))  # a row's length may be an estimate
    for outcome in history.valid:
        tried = outcome.trial.settings
        is_alike = tried.max_length in lengths and replace(tried, max_length=length) == capped
        if is_alike and outcome.trial.mode is Mode.CONFIRM:
            return tried

    # No such row is run, and the host's readings are too rough to predict up to the limit.
    budget = forecast.room if history.job.on_cpu else forecast.budget(MARGIN)
    # The leanest settings need no more than these, and it is they that were measured on long rows.
    leanest = history.candidates.leanest(capped)
    sides = [side for own in (capped, leanest) for side in forecast.sides(own) if side.batches]

    def is_too_long(candidate: int) -> bool:
        row = replace(dropped, length=candidate, prompt=0, supervised=candidate)
        return any(s.peak_of(cost_of((row,) * s.data.size(s.evaluation), s.data.survey)) > budget for s in sides)

    return replace(capped, max_length=max(length, length + bisect_left(lengths, True, key=is_too_long) - 1))


def loss_of(forecast: Forecast, settings: Settings) -> DataLoss:
    return _as_typed(forecast, settings).loss()


def is_within_the_budgets(job: Job, policy: Policy, outcomes: Sequence[Outcome], settings: Settings) -> bool:
    """As far as a survey shows. Without one, the planner lowers the length only under a budget of everything."""
    forecast = Forecast(History(job, policy, outcomes))
    original = forecast.history.original
    if settings.max_length == original.max_length or policy.asks_first:  # several nodes then train on no loss at all
        return True
    is_counted = forecast.is_surveyed(settings.with_values_of(original, DATA_KNOBS))
    return not is_counted or is_within_budget(loss_of(forecast, settings), policy)


def _as_typed(forecast: Forecast, settings: Settings) -> DataView:
    """What the limits of `settings` make of the data as the typed command sees it."""
    return forecast.data(settings.with_values_of(forecast.history.original, DATA_KNOBS)).under(settings)
