"""Both sides of a rehearsal, training and evaluation, for any settings."""

from __future__ import annotations

from swiftguard.knobs import Settings
from swiftguard.runtime.shared.cost import BatchCost
from swiftguard.runtime.shared.protocol import Parts
from swiftguard.search.history import STATIC_PHASES, History
from swiftguard.search.memory.batches import DataView, startup_of, surveyed_data
from swiftguard.search.memory.predictor import PeakPredictor, allowance

MARGIN = 0.02  # of the limit: a prediction closer to it than this is not relied on


class Forecast:
    def __init__(self, history: History) -> None:
        self.history = history
        self.limit = history.limit or 0
        self.room = self.budget(max(history.policy.headroom, MARGIN))  # for a peak that is only predicted
        self._predictors: dict[tuple[Settings, bool], PeakPredictor] = {}

    def is_surveyed(self, settings: Settings) -> bool:
        return surveyed_data(settings, self.history) is not None

    def data(self, settings: Settings) -> DataView:
        data = surveyed_data(settings, self.history)
        assert data is not None
        return data

    def needs_a_launch(self, settings: Settings) -> bool:
        """Whether no launch so far could confirm them."""
        return not self.is_surveyed(settings) or self.data(settings).launch != startup_of(settings, self.history)

    def predictor(self, settings: Settings, evaluation: bool = False) -> PeakPredictor:
        key = (settings, evaluation)
        if key not in self._predictors:
            self._predictors[key] = PeakPredictor(self.history, self.data(settings), evaluation=evaluation)
        return self._predictors[key]

    def sides(self, settings: Settings) -> tuple[PeakPredictor, PeakPredictor]:
        return self.predictor(settings), self.predictor(settings, evaluation=True)

    def peak(self, settings: Settings) -> int:
        return max(side.peak() for side in self.sides(settings))

    def parts(self, settings: Settings) -> Parts:
        return max(self.sides(settings), key=PeakPredictor.peak).parts()

    def is_ruled_out(self, settings: Settings) -> bool:
        """By a failure at these settings, or by an OOM on batches that are no heavier than theirs."""
        sides = self.sides(settings) if self.is_surveyed(settings) else ()
        return self.history.is_ruled_out(settings) or any(side.known_to_oom() for side in sides)

    def is_hopeless(self, setup: Settings) -> bool:
        """Whether it failed before any batch mattered, or cannot start at all."""
        history = self.history
        fails_at_rest = history.known_to_oom(history.candidates.leanest(setup), STATIC_PHASES)
        return fails_at_rest or history.failed_otherwise(startup_of(setup, history))

    def budget(self, headroom: float) -> float:
        return self.limit * (1 - headroom)

    def is_too_heavy(self, settings: Settings, cost: BatchCost) -> bool:
        """Whether such a training batch is predicted to take the headroom."""
        side = self.predictor(settings)
        peak = side.predict(cost)
        return peak + allowance(self.history.job, settings, peak - side.resident) > self.room

    def sharding_gain(self, settings: Settings, sharding: Settings) -> int:
        """The most that going from the sharding of `settings` to another can save. Negative when going down."""
        leaves_ddp = settings.zero_stage == 0 and sharding.zero_stage > 0 and self.history.job.data_parallel > 1
        second_copy = self.predictor(settings).parts().gradients if leaves_ddp else 0  # which DDP holds
        return self.model_state(settings, settings) - self.model_state(settings, sharding) + second_copy

    def model_state(self, surveyed: Settings, sharding: Settings) -> int:
        """The optimizer state, gradients and weights that one device would keep under `sharding`."""
        parts, ranks = self.predictor(surveyed).parts(), self.history.job.data_parallel

        def kept(of: Settings) -> list[float]:
            if of.offload:
                return [0, 0, of.zero_stage != 3]
            return [1 / ranks if of.zero_stage >= stage else 1 for stage in (1, 2, 3)]

        sizes = (parts.optimizer, parts.gradients, parts.weights)
        shares = zip(sizes, kept(surveyed), kept(sharding), strict=True)
        return round(sum(size * new / old if old else size for size, old, new in shares))
