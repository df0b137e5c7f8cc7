"""Both sides of a rehearsal, training and evaluation, for any settings; and the best settings of one launch."""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import MeasureRequest, Mode, Trial
from swiftguard.knobs import Saves, Settings
from swiftguard.probe.protocol import Parts
from swiftguard.search.candidates import Found
from swiftguard.search.history import STATIC_PHASES, History
from swiftguard.search.memory.batches import DataView, startup_of, surveyed_data
from swiftguard.search.memory.predictor import PeakPredictor

MARGIN = 0.02  # of the limit: a prediction closer to it than this is not relied on


class Forecast:
    def __init__(self, history: History) -> None:
        self.history = history
        self.limit = history.limit or 0
        self._predictors: dict[tuple[Settings, bool], PeakPredictor] = {}

    def is_surveyed(self, settings: Settings) -> bool:
        return surveyed_data(settings, self.history) is not None

    def data(self, settings: Settings) -> DataView:
        data = surveyed_data(settings, self.history)
        assert data is not None
        return data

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

    def known_to_oom(self, settings: Settings) -> bool:
        if self.history.known_to_oom(settings):
            return True
        return self.is_surveyed(settings) and any(side.known_to_oom() for side in self.sides(settings))

    def is_hopeless(self, setup: Settings) -> bool:
        """Whether it failed before any batch mattered, or cannot start at all."""
        history = self.history
        fails_at_rest = history.known_to_oom(history.candidates.leanest(setup), STATIC_PHASES)
        return fails_at_rest or history.failed_otherwise(startup_of(setup, history))

    def budget(self, headroom: float) -> float:
        return self.limit * (1 - headroom)

    def next_measurement(self, settings: Settings) -> Trial | None:
        return next(filter(None, (side.next_measurement() for side in self.sides(settings))), None)

    def survey(self, settings: Settings, reason: str) -> Trial:
        launch = startup_of(settings, self.history)
        return Trial(Mode.SURVEY, launch, reason, MeasureRequest(launch))

    def confirm(self, settings: Settings, reason: str) -> Trial | Settings:
        """The settings once a confirmation has passed, and until then the trial that leads to one."""
        if self.history.passed(settings, Mode.CONFIRM):
            return settings
        if not self.is_surveyed(settings) or self.data(settings).launch != startup_of(settings, self.history):
            return self.survey(settings, reason)
        data = self.data(settings)
        return Trial(Mode.CONFIRM, settings, reason, data.work(data.batches(False), data.batches(True)))

    def choose(self, base: Settings, *, with_headroom: bool) -> Found:
        """The fastest micro-batch, switches and eval batch for `base` that are predicted to fit."""
        candidates = self.history.candidates
        options = [settings for chain in candidates.chains(base) for settings in chain]
        while isinstance(training := self._first_fitting(options, Saves.TRAINING, with_headroom), Settings):
            sizes = [replace(training, eval_batch_size=size) for size in candidates.eval_batch_sizes(base)]
            if found := self._first_fitting(sizes, Saves.EVALUATION, with_headroom):
                return found
            options = [settings for settings in options if Saves.EVALUATION in settings.saves_over(training)]
        return training

    def _first_fitting(self, options: list[Settings], side: Saves, with_headroom: bool) -> Found:
        original, headroom = self.history.original, self.history.policy.headroom
        fitting: dict[Settings, int] = {}
        for settings in options:
            predictor = self.predictor(settings, side is Saves.EVALUATION)
            if predictor.known_to_oom() or self.history.failed_otherwise(settings):
                continue
            trial = predictor.next_measurement()
            if trial is not None:
                return trial
            # What was seen to pass fits, even where the reading says otherwise.
            if predictor.is_measured() or predictor.peak() <= self.budget(MARGIN):
                # Headroom is asked of what swiftguard chose, not of what the user typed.
                is_as_typed = settings == options[0] and settings.is_modelled_like(original, side)
                if is_as_typed or predictor.has_room(headroom):
                    return settings
                fitting[settings] = predictor.peak()
        if with_headroom or not fitting:
            return None
        least = min(fitting.values())
        return next(settings for settings, peak in fitting.items() if peak <= least + self.limit * MARGIN)

    def sharding_gain(self, settings: Settings, sharding: Settings) -> int:
        """The most that going from the sharding of `settings` to another can save. Negative when going down."""
        leaves_ddp = settings.zero_stage == 0 and sharding.zero_stage > 0 and self.history.job.data_parallel > 1
        second_copy = self.predictor(settings).parts().gradients if leaves_ddp else 0  # which DDP holds
        return self.model_state(settings, settings) - self.model_state(settings, sharding) + second_copy

    def model_state(self, surveyed: Settings, sharding: Settings) -> int:
        """The optimizer state, gradients and weights that one device would keep under `sharding`."""
        parts, ranks = self.predictor(surveyed).parts(), self.history.job.data_parallel

        def kept(of: Settings) -> tuple[float, float, float]:
            shares = [1 / ranks if of.zero_stage >= stage else 1.0 for stage in (1, 2, 3)]
            if of.offload:
                shares = [0.0, 0.0, 0.0 if of.zero_stage == 3 else 1.0]
            return shares[0], shares[1], shares[2]

        sizes = (parts.optimizer, parts.gradients, parts.weights)
        shares = zip(sizes, kept(surveyed), kept(sharding), strict=True)
        return round(sum(size * new / old if old else size for size, old, new in shares))
