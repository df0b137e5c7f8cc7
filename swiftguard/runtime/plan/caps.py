"""The data knobs, by prediction: the largest pixel cap, then the most frames, then the length that loses the least."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from math import inf
from typing import Callable, Iterator, Sequence

from ..shared.cost import cost_of
from ..shared.knobs import DATA_KNOBS, Settings
from ..shared.losses import is_within_budget, loses_few_tokens
from ..shared.protocol import Row
from .forecast import MARGIN, Forecast, last_that

_ROOMY = 0.4  # of the limit: with this much left beside the model, a cap keeps the whole headroom
_CLOSE_ENOUGH = 1.06  # a cap that was tried is kept unless the prediction now allows this many times more


class Caps:
    def __init__(self, forecast: Forecast, lean: Settings) -> None:
        self._forecast = forecast
        self._policy = forecast.search.policy
        self._lean = lean
        self._drops_rows = forecast.search.truncation == "delete"
        # The headroom shrinks where the model leaves little, or it would take most of what the data could have.
        free = 1 - forecast.predictor(lean).resident / max(1, forecast.limit)
        self._roomy = forecast.budget(max(MARGIN, self._policy.headroom * min(1, free / _ROOMY)))
        self._tight = forecast.budget(MARGIN)

    def choose(self) -> Settings | None:
        """The leanest settings, with the limits at which they are predicted to fit."""
        return next(self._choices(), None)

    def _choices(self) -> Iterator[Settings]:
        """Each knob is lowered with those before it at their floors, which then go back up as far as they can."""
        floored = self._lean
        for knob in DATA_KNOBS:
            is_lost_whole = knob == "max_length" and self._drops_rows  # so there headroom yields at once
            for budget in [self._tight] if is_lost_whole else [self._roomy, self._tight]:
                capped = self._largest(floored, knob, lambda own: self._fits(own, budget))  # noqa: B023
                if capped and self._is_allowed(capped):
                    for earlier in reversed(DATA_KNOBS[: DATA_KNOBS.index(knob)]):
                        capped = self._raised(capped, earlier, budget)
                    yield capped
            lower = (floored.with_switch(knob, value) for value in self._values(floored, knob)[:1])
            floored = floored if knob == "max_length" else next(lower, floored)
        yield from self._last_resorts(floored)

    def _last_resorts(self, floored: Settings) -> Iterator[Settings]:
        """The least data that is allowed, where only a doubtful prediction speaks against it. An OOM is to decide."""
        lengths = self._values(floored, "max_length")[::-1]
        shortest = last_that(lambda length: self._is_allowed(replace(floored, max_length=length)), lengths)
        for settings in (floored, replace(floored, max_length=shortest or floored.max_length)):
            is_near = all(side.may_fit() for side in self._forecast.sides(settings))
            if settings != self._lean and is_near and self._fits(settings, inf):
                yield settings

    def _raised(self, floored: Settings, knob: str, budget: float) -> Settings:
        """Its floor was only there to spare a later knob: the largest cap that fits and loses no more rows."""
        rows_lost = self._forecast.data(floored).loss().rows

        def lengthened(settings: Settings) -> Settings:
            """Larger images make longer rows, so where rows are dropped the length follows the longest that stays."""
            if not (self._drops_rows and rows_lost):
                return settings
            rows = sorted(self._rows(settings), key=lambda row: -row.length)
            counted = zip(rows, accumulate(row.count for row in rows))
            longest = next((row.length for row, count in counted if count > rows_lost), 0)
            return replace(settings, max_length=max(longest, settings.max_length or 0))

        def fits(settings: Settings, within: float) -> bool:
            settings = lengthened(settings)
            loss = self._forecast.data(settings).loss()
            return self._fits(settings, within) and loss.rows == rows_lost and loses_few_tokens(loss, self._policy)

        uncapped = floored.with_values_of(self._lean, [knob])
        if fits(uncapped, budget):
            return lengthened(uncapped)
        with_headroom = max(self._roomy, self._forecast.peak(floored))
        return lengthened(self._largest(floored, knob, lambda own: fits(own, with_headroom)) or floored)

    def _largest(self, base: Settings, knob: str, fits: Callable[[Settings], bool]) -> Settings | None:
        def holds(value: int) -> bool:
            return fits(base.with_switch(knob, value))

        values = self._values(base, knob)
        readings = reversed(self._forecast.readings) if isinstance(values, range) else ()
        tried = [value for value in (getattr(own.trial.settings, knob) for own in readings) if value in values]
        # Images are rounded to whole patches, so a cap just under one that was too large gives the same image.
        too_large = min((value for value in set(tried) if not holds(value)), default=inf) / _CLOSE_ENOUGH
        best = last_that(lambda value: value <= max(too_large, values[0]) and holds(value), values)
        if best is None:
            return None
        return base.with_switch(knob, next((own for own in tried if best / _CLOSE_ENOUGH <= own and holds(own)), best))

    def _values(self, base: Settings, knob: str) -> Sequence[int]:
        """From its floor up to just under what the data has."""
        if knob not in self._forecast.search.caps:
            return []
        floor, step = self._forecast.search.caps[knob]
        rows = self._rows(base.with_values_of(self._lean, [knob]))
        sizes = {
            "max_pixels": (area for row in rows for area in row.images),
            "max_frames": (frames for row in rows for frames, _ in row.clips),
            "max_length": (row.length for row in rows),
        }
        *lower, highest = sorted({0, *sizes[knob]})
        if knob == "max_length" and self._drops_rows:
            return sorted({max(length, floor) for length in lower[1:] if floor < highest})
        return range(floor, highest, step)

    def _rows(self, settings: Settings) -> list[Row]:
        return self._forecast.data(settings).scaled_rows()

    def _is_allowed(self, settings: Settings) -> bool:
        return is_within_budget(self._forecast.data(settings).loss(), self._policy)

    def _fits(self, settings: Settings, budget: float) -> bool:
        forecast = self._forecast
        keeps_rows = bool(forecast.predictor(settings).batches)
        return keeps_rows and not forecast.is_ruled_out(settings) and forecast.peak(settings) <= budget

    def with_longest_length(self, capped: Settings) -> Settings:
        """Any `max_length` short of the dropped rows keeps the same data. The recipe gets the longest that fits."""
        forecast = self._forecast
        length = capped.max_length or inf
        dropped = min((row for row in self._rows(capped) if row.length > length), key=lambda r: r.length, default=None)
        if not (self._drops_rows and capped.max_length and dropped) or dropped.images:
            return capped
        # No such row is run, and the host's readings are too rough to predict up to the limit.
        budget = forecast.room if forecast.search.on_cpu else self._tight
        # The leanest settings need no more than these, and it is they that were measured on long rows.
        leanest = self._lean.with_values_of(capped, DATA_KNOBS)
        sides = [side for own in (capped, leanest) for side in forecast.sides(own) if side.batches]

        def fits(candidate: int) -> bool:
            row = replace(dropped, length=candidate, prompt=0, supervised=candidate)
            return all(s.peak_of(cost_of((row,) * s.data.size(s.evaluation), s.data.survey)) <= budget for s in sides)

        lengths = range(capped.max_length, int(dropped.length / _CLOSE_ENOUGH))  # a row's length may be an estimate
        return replace(capped, max_length=last_that(fits, lengths) or capped.max_length)
