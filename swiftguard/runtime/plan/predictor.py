"""Predicting the peak of given settings, in training or in evaluation, from the measurements so far."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import Sequence

from ..shared.cost import BatchCost, cost_of
from ..shared.data import DataView
from ..shared.knobs import MODEL_KNOBS, Saves, Settings
from ..shared.protocol import Parts
from ..shared.search import NO_BATCH, Reading
from .fit import MemoryModel, Point, model_of

MOST_REACH = 4.2  # how many times heavier than those measured a batch may be, for its prediction to be trusted
_LEAST_ROOM = 0.1  # of the limit: with less, the measurements are too light to size a job from
_SMALL = BatchCost(tokens=32, logits=32, pixels=50_176, longest=32, largest_image=50_176)  # below this, size is noise
_NOISE = 0.004  # of the limit
_SURPRISE = 1.15  # an OOM that was predicted to fit is taken to have needed this many times the limit
_NEAR_MISS = 0.03  # of the limit: one that was predicted to come this close is taken to have been as far over


class PeakPredictor:
    def __init__(
        self, readings: Sequence[Reading], data: DataView, limit: int, *, evaluation: bool, on_cpu: bool
    ) -> None:
        self.data = data
        self.limit = limit
        self.evaluation = evaluation
        self._side = Saves.EVALUATION if evaluation else Saves.TRAINING
        # A batch leaves its segments in the cache. Once split, they can be useless to a slightly larger batch.
        self.fragments = not (on_cpu or data.settings.expandable_segments)
        self.batches = data.batches(evaluation)
        self.costs = [cost_of(batch, data.survey) for batch in self.batches]
        # The host's heap keeps what the heaviest batch so far has left, and later readings of the step include that.
        pick = min if on_cpu and not data.settings.zero_stage else max
        self._step_peak = pick((reading.step_peak for reading in readings if reading.step_peak), default=0)
        self._parts = next((reading.parts for reading in reversed(readings) if reading.parts), data.survey.parts)
        self.alike = [reading for reading in readings if self._is_alike(reading.trial.settings)]
        runs = [(own, [measure for measure in own.measures if measure.evaluation == evaluation]) for own in self.alike]
        self._measured_peaks = {
            cost: max(measure.peaks)
            for reading, measures in runs
            for cost, measure in reversed(list(zip(self._asked(reading), measures)))
        }
        self.measures = [measure for _, measures in runs for measure in measures if not measure.batch[0].opens_step]
        measured = [(cost_of(measure.batch, data.survey), measure) for measure in self.measures]
        self.reach = BatchCost(*map(max, zip(_SMALL, _SMALL, *(cost for cost, _ in measured))))
        self.models = [
            model_of(
                tuple(Point(cost, m.peaks[entry], m.resident[entry], m.logits[entry]) for cost, m in measured),
                _NOISE * self.limit,
            )
            for entry in range(min((len(measure.peaks) for measure in self.measures), default=0))
        ]
        self.resident = max((model.resident for model in self.models), default=_total(self._parts))
        ooms = [reading for reading in readings if reading.ran_out and (reading.ran_out == "eval") == evaluation]
        self._fails_at_rest = any(reading.ran_out in NO_BATCH for reading in ooms)
        self._has_failed = any(self._side not in data.settings.saves_over(own.trial.settings) for own in ooms)
        shared = (own for own in ooms if own.ran_out not in NO_BATCH and not self._is_lighter(own.trial.settings))
        self.failed = list(filter(None, map(self._asked, shared)))  # in each, one of the batches is to blame
        self._highest = max((self._fitted(cost) for cost, _ in measured), default=self.resident)
        suspects = (max(failed, key=self._fitted) for failed in self.failed)
        self._surprises = [(cost, fit) for cost in suspects if self.resident < (fit := self._fitted(cost)) < self.limit]

    def known_to_oom(self) -> bool:
        """Whether an OOM was seen on this side, at these settings or on batches that are no heavier."""
        alike = (all(any(cost.within(mine) for mine in self.costs) for cost in failed) for failed in self.failed)
        return self._fails_at_rest or self._has_failed or any(alike)

    def peak(self) -> int:
        if not self.batches:
            return 0
        floor = 0 if self.evaluation else self._step_peak
        return max(floor, *map(self.peak_of, self.costs))

    def may_fit(self) -> bool:
        """Whether the measurements alone leave that open, whatever is inferred from the OOMs of other batches."""
        is_near = all(self._fitted(cost) <= self.limit * (1 + _NEAR_MISS) for cost in self.costs)
        return self.has_measurements and is_near

    def peak_of_each_ranks_own(self) -> tuple[int, int] | None:
        """Every rank is tried on every rank's worst batches, but will meet only its own. The peak, and its excess."""
        batches, excesses = self.data.surveyed_batches(False), self.measures[-1].excesses if self.measures else ()
        ranks = 1 + max((batch[0].rank for batch in batches), default=0)
        if ranks == 1 or not excesses:
            return None
        return max(
            (self._by(model, cost_of(batch, self.data.survey)), excesses[entry])
            for entry, model in enumerate(self.models)
            for batch in batches
            if batch[0].rank == entry * ranks // len(self.models)
        )

    def has_room(self, headroom: float) -> bool:
        rises = (model.predict(cost) - model.resident for model in self.models for cost in self.costs)
        stranded = max(rises, default=0) * self.fragments
        return self.peak() + max(stranded, self.limit * headroom) <= self.limit

    def may_fragment(self) -> bool:
        """Whether that can take more than the room that its peak leaves."""
        return self.fragments and not self.has_room(0)

    def is_too_heavy(self, cost: BatchCost, room: float) -> bool:
        peak = self.predict(cost)
        return peak + (peak - self.resident) * self.fragments > room

    @property
    def has_measurements(self) -> bool:
        return bool(self.models) or not self.batches

    def may_hide_a_square(self) -> bool:
        """Whether attention may take far more than the measurements show."""
        is_far = any(cost.longest > self.reach.longest * MOST_REACH for cost in self.costs)
        return self.data.survey.eager_attention and is_far

    def may_invent_a_square(self) -> bool:
        """Whether it predicts growth far faster than the batch's, which only noise shows unless attention is eager."""
        rise = max(self._highest - self.resident, self.limit * _NOISE)
        is_steep = (self.peak_of(cost) - self.resident > MOST_REACH * rise * self.stretch(cost) for cost in self.costs)
        is_far = any(self.stretch(cost) > MOST_REACH for cost in self.costs)
        return is_far and not self.data.survey.eager_attention and any(is_steep)

    def is_crowded_out(self) -> bool:
        """Whether there was too little room for measurements that say much about these batches."""
        wanted = max(self._parts.gradients + self._parts.optimizer, self.limit * _LEAST_ROOM)
        is_near = all(self.stretch(cost) <= MOST_REACH for cost in self.costs)
        return not self.models or (self.limit - self.resident < wanted and not is_near)

    def is_measured(self) -> bool:
        return all(cost in self._measured_peaks for cost in self.costs)

    def parts(self) -> Parts:
        static = replace(self._parts, activations=0, logits=0)
        if not self.models or self.peak() == self._step_peak:
            copies = max(0, self.peak() - _total(static))  # the optimizer step's own
            return replace(static, optimizer=static.optimizer + copies)
        model, cost = max(product(self.models, self.costs), key=lambda pair: self._by(*pair))
        settings, at_the_loss = self.data.settings, model.logits(cost) > 0
        opens_step = settings.grad_accum == 1 or not cost.meets_gradients
        if not settings.zero_stage and (self.evaluation or (at_the_loss and opens_step)):
            static = replace(static, gradients=0)  # none exist yet
        dynamic = max(0, self.peak() - _total(static))
        logits = min(dynamic, round(model.logits(cost)))
        return replace(static, activations=dynamic - logits, logits=logits)

    def _is_alike(self, theirs: Settings) -> bool:
        ours = self.data.settings
        same_gradients = self._keeps_gradients(ours) == self._keeps_gradients(theirs)
        return same_gradients and ours.is_modelled_like(theirs, self._side)

    def _keeps_gradients(self, settings: Settings) -> bool:
        """Without accumulation no batch meets gradients, which matters where they are large."""
        return self.evaluation or settings.grad_accum > 1 or self._parts.gradients <= _NOISE * self.limit

    def stretch(self, cost: BatchCost) -> float:
        return max(cost.tokens / self.reach.tokens, cost.logits / self.reach.logits, cost.pixels / self.reach.pixels)

    def peak_of(self, cost: BatchCost) -> int:
        return self._measured_peaks[cost] if cost in self._measured_peaks else self.predict(cost)

    def _asked(self, reading: Reading) -> list[BatchCost]:
        work = reading.trial.work
        batches = () if work is None else work.eval_batches if self.evaluation else work.batches
        return [cost_of(batch, self.data.survey) for batch in batches]

    def _fitted(self, cost: BatchCost) -> int:
        return max((self._by(model, cost) for model in self.models), default=self.resident)

    def _by(self, model: MemoryModel, cost: BatchCost) -> int:
        """The first batch of a step has no gradients beside its logits, but makes them all in its backward pass."""
        return model.predict(cost) - self._parts.gradients * (model.logits(cost) > 0 and not cost.meets_gradients)

    def predict(self, cost: BatchCost) -> int:
        fitted = self._fitted(cost)
        return max([fitted, *(self._steepened(cost, fitted, *surprise) for surprise in self._surprises)])

    def _steepened(self, cost: BatchCost, fitted: int, failed: BatchCost, surprise: int) -> int:
        """The fit gave `surprise` for a batch that ran out. If that was heavier than all measured, those hold."""
        sound = self._highest if surprise > self._highest else self.resident
        needed = self.limit * (_SURPRISE if surprise < self.limit * (1 - _NEAR_MISS) else 1 + _NEAR_MISS)
        steep = round(sound + (fitted - sound) * (needed - sound) / (surprise - sound))
        if self.stretch(failed) <= MOST_REACH:
            return steep
        # Noise can leave the fit of light batches flat. It then gives every batch the peak of the one that ran out.
        way = max(0, self.stretch(cost) - 1) / (self.stretch(failed) - 1)
        return min(steep, round(self._highest + (needed - self._highest) * way))

    def _is_lighter(self, theirs: Settings) -> bool:
        """Whether the same batches need less on this side under our settings."""
        ours = self.data.settings
        has_a_further_switch = self._side in theirs.with_values_of(ours, MODEL_KNOBS).saves_over(theirs)
        return has_a_further_switch or self._keeps_gradients(theirs) > self._keeps_gradients(ours)


def _total(parts: Parts) -> int:
    return parts.weights + parts.gradients + parts.optimizer + parts.runtime
