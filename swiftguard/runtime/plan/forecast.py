"""Both sides of a rehearsal, training and evaluation, for any settings. It chooses what to try, and proves nothing."""

from __future__ import annotations

from typing import Callable, Sequence, TypeVar

from ..shared.data import DataView
from ..shared.knobs import Settings
from ..shared.protocol import Parts, Survey
from ..shared.search import Reading, Search
from .predictor import PeakPredictor

MARGIN = 0.02  # of the limit: a prediction closer to it than this is not relied on

T = TypeVar("T")


class Forecast:
    def __init__(self, search: Search, survey: Survey, limit: int, readings: Sequence[Reading]) -> None:
        self.search = search
        self.survey = survey
        self.limit = limit
        self.readings = readings
        self.room = self.budget(max(search.policy.headroom, MARGIN))  # for a peak that is only predicted
        self._predictors: dict[tuple[Settings, bool], PeakPredictor] = {}

    def data(self, settings: Settings) -> DataView:
        return DataView(settings, self.search.trial.launch, self.survey, self.search.truncation)

    def predictor(self, settings: Settings, evaluation: bool = False) -> PeakPredictor:
        key = (settings, evaluation)
        if key not in self._predictors:
            self._predictors[key] = PeakPredictor(
                self.readings, self.data(settings), self.limit, evaluation=evaluation, on_cpu=self.search.on_cpu
            )
        return self._predictors[key]

    def sides(self, settings: Settings) -> tuple[PeakPredictor, PeakPredictor]:
        return self.predictor(settings), self.predictor(settings, evaluation=True)

    def peak(self, settings: Settings) -> int:
        return max(side.peak() for side in self.sides(settings))

    def parts(self, settings: Settings) -> Parts:
        return max(self.sides(settings), key=PeakPredictor.peak).parts()

    def is_ruled_out(self, settings: Settings) -> bool:
        return any(side.known_to_oom() for side in self.sides(settings))

    def budget(self, headroom: float) -> float:
        return self.limit * (1 - headroom)


def last_that(holds: Callable[[T], bool], values: Sequence[T]) -> T | None:
    """By bisection: it holds for the first values, and for none after those."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if holds(values[middle]) else (low, middle)
    return values[low - 1] if low else None
