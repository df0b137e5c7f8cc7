"""Predicting the peak of given settings, and choosing the measurements that make the prediction good enough."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import sqrt

from swiftguard.core import MeasureRequest, Mode, Outcome, Phase, Trial
from swiftguard.knobs import MODEL_KNOBS, Saves, Settings
from swiftguard.probe.protocol import Batch, Parts
from swiftguard.search.history import STATIC_PHASES, History, may_be_fragmentation
from swiftguard.search.memory import loads
from swiftguard.search.memory.batches import DataView
from swiftguard.search.memory.fit import MemoryModel, Point
from swiftguard.search.memory.fragmentation import allowance
from swiftguard.search.memory.loads import BatchCost, cost_of

_MOST_REACH = 4.2  # how many times heavier than those measured the next batch may be
_LEAST_REACH = 1.6
_SAFE_SHARE = 0.55  # of the free memory: the most that a measurement may be expected to take
_LEAST_ROOM = 0.1  # of the limit: with less, the measurements are too light to size a job from
_HEAVIER = 1.25  # the least that a measurement must add
_HIDDEN = 0.015  # of the limit: what a measurement can take from memory that was already there
_SMALL = BatchCost(tokens=32, logits=32, pixels=50_176, longest=32, largest_image=50_176)  # below this, size is noise
_NOISE = 0.004  # of the limit
_SURPRISE = 1.15  # an OOM that was predicted to fit is taken to have needed this many times the limit
_NEAR_MISS = 0.03  # of the limit: one that was predicted to come this close is taken to have been as far over


class PeakPredictor:
    """The measurements that bear on the training or the evaluation batches of given settings."""

    def __init__(self, history: History, data: DataView, *, evaluation: bool) -> None:
        self._history = history
        self._data = data
        self._evaluation = evaluation
        self._side = Saves.EVALUATION if evaluation else Saves.TRAINING
        self.limit = history.limit or 0
        self.batches = data.batches(evaluation)
        self._costs = [cost_of(batch, data.survey) for batch in self.batches]
        rehearsed = (outcome for outcome in history.valid if outcome.trial.work)
        sharded_alike = [o for o in rehearsed if o.trial.settings.is_modelled_like(data.settings, Saves.STATE)]
        self._step_peak = max((outcome.step_peak or 0 for outcome in sharded_alike), default=0)
        self._parts = next((o.parts for o in reversed(sharded_alike) if o.parts), data.survey.parts)
        self._alike = [outcome for outcome in sharded_alike if self._is_alike(outcome.trial.settings)]
        measures = (measure for outcome in self._alike for measure in outcome.measures)
        self._measures = [m for m in measures if m.evaluation == evaluation and not m.batch[0].opens_step]
        measured = [(cost_of(measure.batch, data.survey), measure) for measure in self._measures]
        self._reach = BatchCost(*map(max, zip(_SMALL, _SMALL, *(cost for cost, _ in measured), strict=True)))
        self._models = [
            MemoryModel(
                [Point(cost, m.peaks[entry], m.resident[entry], m.logits[entry]) for cost, m in measured],
                _NOISE * self.limit,
            )
            for entry in range(min((len(measure.peaks) for measure in self._measures), default=0))
        ]
        self._resident = max((model.resident for model in self._models), default=_total(self._parts))
        self._failed = [failed for o in sharded_alike if (failed := self._failed_costs(o))]
        self._highest = max((self._fitted(cost) for cost, _ in measured), default=self._resident)
        underrated = (max(map(self._fitted, failed)) for failed in self._failed)
        self._surprises = [fitted for fitted in underrated if self._resident < fitted < self.limit]

    def known_to_oom(self) -> bool:
        """Whether an OOM was seen on this side, at these settings or on batches that are no heavier."""
        phases = (Phase.EVAL,) if self._evaluation else (None, *(phase for phase in Phase if phase is not Phase.EVAL))
        return self._history.known_to_oom(self._data.settings, phases) or any(
            all(any(cost.within(mine) for mine in self._costs) for cost in failed) for failed in self._failed
        )

    def peak(self) -> int:
        if not self.batches:
            return 0
        floor = 0 if self._evaluation else self._step_peak
        return max(floor, *(self.peak_of(batch) for batch in self.batches))

    def peak_of_each_ranks_own(self) -> tuple[int, int] | None:
        """Every rank is tried on every rank's worst batches, but will meet only its own. The peak, and its excess."""
        batches, excesses = self._data.surveyed_batches(False), self._measures[-1].excesses if self._measures else ()
        ranks = 1 + max((batch[0].rank for batch in batches), default=0)
        if ranks == 1 or not excesses:
            return None
        return max(
            (self._by(model, cost_of(batch, self._data.survey)), excesses[entry])
            for entry, model in enumerate(self._models)
            for batch in batches
            if batch[0].rank == entry * ranks // len(self._models)
        )

    def transient(self) -> int:
        """The part of the peak that is allocated and freed again in each step."""
        rises = (model.predict(cost) - model.resident for model in self._models for cost in self._costs)
        return max(rises, default=0)

    def has_room(self, headroom: float) -> bool:
        stranded = allowance(self._history.job, self._data.settings, self.transient())
        return self.peak() + max(stranded, self.limit * headroom) <= self.limit

    @property
    def has_measurements(self) -> bool:
        return bool(self._models) or not self.batches

    def may_hide_a_square(self) -> bool:
        """Whether attention may take far more than the measurements show."""
        is_far = any(cost.longest > self._reach.longest * _MOST_REACH for cost in self._costs)
        return self._data.survey.eager_attention and is_far

    def is_crowded_out(self) -> bool:
        """Whether there was too little room for measurements that say much about these batches."""
        wanted = max(self._parts.gradients + self._parts.optimizer, self.limit * _LEAST_ROOM)
        is_near = all(self._stretch(cost) <= _MOST_REACH for cost in self._costs)
        return not self._models or (self.limit - self._resident < wanted and not is_near)

    def is_measured(self) -> bool:
        return all(self._measured_peak(batch) is not None for batch in self.batches)

    def parts(self) -> Parts:
        static = replace(self._parts, activations=0, logits=0)
        if not self._models or self.peak() == self._step_peak:
            copies = max(0, self.peak() - _total(static))  # the optimizer step's own
            return replace(static, optimizer=static.optimizer + copies)
        model, cost = max(product(self._models, self._costs), key=lambda pair: self._by(*pair))
        settings, at_the_loss = self._data.settings, model.logits(cost) > 0
        opens_step = settings.grad_accum == 1 or not cost.meets_gradients
        if not settings.zero_stage and (self._evaluation or (at_the_loss and opens_step)):
            static = replace(static, gradients=0)  # none exist yet
        dynamic = max(0, self.peak() - _total(static))
        logits = min(dynamic, round(model.logits(cost)))
        return replace(static, activations=dynamic - logits, logits=logits)

    def next_measurement(self) -> Trial | None:
        """A lighter batch to run first. None once the prediction is as good as it can safely get."""
        room = self.limit - self._resident
        if room < 0 and self._failed and not self._models:
            return None  # the model's state alone is too large, and each lighter measurement would cost a launch
        rise = max((max(measure.peaks) for measure in self._measures), default=0) - self._resident
        for batch, cost in zip(self.batches, self._costs, strict=True):
            is_too_heavy = self._predict(cost) > self.limit and rise > room / 4
            # One measurement cannot tell what grows with the batch from what does not, such as gathered weights.
            is_unsure = is_too_heavy and len(self._measures) == 1
            if self._models and not is_unsure and (is_too_heavy or self._is_within_reach(cost)):
                continue
            tried = {outcome.trial.work for outcome in self._alike}
            steps = [
                (step, work)
                for step, work in self._steps_towards(batch)
                if work not in tried and not any(failed.within(step) for each in self._failed for failed in each)
            ]
            useful = [
                (step, work)
                for step, work in steps
                if self._is_within_reach(step)
                if not self._models
                or (self._stretch(step) > _HEAVIER and self._predict(step) - self._resident < room * _SAFE_SHARE)
            ]
            if not self._models or is_unsure:
                useful = useful or sorted(steps, key=lambda pair: pair[0].tokens)[:1]
            if useful:
                _, work = max(useful, key=lambda pair: pair[0].tokens + pair[0].logits + 2 * pair[0].longest)
                return Trial(Mode.MEASUREMENT, self._data.settings, "scaling up", work)
        return None

    def next_heavier(self) -> Trial | None:
        """The least step up from the measurements so far, whether it is safe or not."""
        tried = {outcome.trial.work for outcome in self._alike}
        steps = [
            (step, work)
            for batch in self.batches
            for step, work in self._steps_towards(batch)
            if work not in tried and self._stretch(step) > _HEAVIER
        ]
        if not steps:
            return self.next_measurement()
        return Trial(
            Mode.MEASUREMENT, self._data.settings, "scaling up", min(steps, key=lambda pair: pair[0].tokens)[1]
        )

    def _steps_towards(self, batch: Batch) -> Iterator[tuple[BatchCost, MeasureRequest]]:
        """Fewer, shorter and smaller versions of `batch`."""
        survey, base = self._data.survey, self._data.work()
        batch = tuple(replace(row, opens_step=False) for row in batch)
        longest = max(batch, key=lambda row: row.length)
        # These two decide the padding and the logits, so two rows already have the shape of the whole batch.
        ordered = [longest, *sorted((row for row in batch if row is not longest), key=lambda row: row.prompt)]
        ordered += [longest] * (len(batch) - len(ordered))
        ceiling = max(longest.length, cost_of(batch, survey).largest_image // loads.pixels_per_token(survey))
        lengths = [
            size for half in range(2 * ceiling.bit_length(), 0, -1) if (size := int(ceiling / 2 ** (half / 2))) >= 32
        ]
        for count in sorted({min(len(batch), 1 << power) for power in range(len(batch).bit_length() + 1)}):
            for length in (*lengths, None):
                work = base
                if length is not None:
                    pixels = length * loads.pixels_per_token(survey)
                    work = replace(base, cut=length, keep_head=False, pixels=min(pixels, base.pixels or pixels))
                rows = tuple(loads.cut(loads.scaled(row, work.pixels, survey), work.cut) for row in ordered[:count])
                yield cost_of(rows, survey), self._request(work, rows)
        if longest.images:  # it cannot be cut, and its images may not shrink, so lighter rows lead up to it
            lighter = {row.length.bit_length(): row for row in reversed(self._data.rows(self._evaluation))}
            for row in lighter.values():
                if row.length < longest.length:
                    yield cost_of((row,), survey), replace(self._request(base, (row,)), typical_batch=(row,))

    def _request(self, work: MeasureRequest, *batches: Batch) -> MeasureRequest:
        work = replace(work, typical_batch=work.typical_batch[:1])
        return replace(work, eval_batches=batches) if self._evaluation else replace(work, batches=batches)

    def whole_measurement(self) -> Trial:
        return Trial(
            Mode.MEASUREMENT, self._data.settings, "measuring", self._request(self._data.work(), *self.batches)
        )

    def _is_alike(self, theirs: Settings) -> bool:
        ours = self._data.settings
        return ours.is_modelled_like(theirs, self._side) and self._keeps_gradients(ours) == self._keeps_gradients(
            theirs
        )

    def _keeps_gradients(self, settings: Settings) -> bool:
        """Without accumulation no batch meets gradients, which matters where they are large."""
        return self._evaluation or settings.grad_accum > 1 or self._parts.gradients <= _NOISE * self.limit

    def _stretch(self, cost: BatchCost) -> float:
        return max(cost.tokens / self._reach.tokens, cost.logits / self._reach.logits, cost.pixels / self._reach.pixels)

    def _is_within_reach(self, cost: BatchCost) -> bool:
        """Safe even if all the activations measured so far, and some that noise hides, grow with the square."""
        activations = max((max(m.peaks) - max(m.resident) - max(m.logits) for m in self._measures), default=0)
        room = self.limit - self._resident - max((model.logits(cost) for model in self._models), default=0)
        safe = sqrt(max(0, room) * _SAFE_SHARE / (max(0, activations) + _HIDDEN * self.limit))
        quadratic = max(cost.longest / self._reach.longest, cost.largest_image / self._reach.largest_image)
        return self._stretch(cost) <= _MOST_REACH and quadratic <= min(_MOST_REACH, max(_LEAST_REACH, safe))

    def peak_of(self, batch: Batch) -> int:
        measured = self._measured_peak(batch)
        return self._predict(cost_of(batch, self._data.survey)) if measured is None else measured

    def _measured_peak(self, batch: Batch) -> int | None:
        wanted = cost_of(batch, self._data.survey)
        for outcome in reversed(self._alike):
            measures = [measure for measure in outcome.measures if measure.evaluation == self._evaluation]
            for asked, measure in zip(self._asked(outcome), measures, strict=False):
                if cost_of(asked, self._data.survey) == wanted:
                    return max(measure.peaks)
        return None

    def _asked(self, outcome: Outcome) -> tuple[Batch, ...]:
        work = outcome.trial.work
        return () if work is None else work.eval_batches if self._evaluation else work.batches

    def _fitted(self, cost: BatchCost) -> int:
        return max((self._by(model, cost) for model in self._models), default=self._resident)

    def _by(self, model: MemoryModel, cost: BatchCost) -> int:
        """The first batch of a step has no gradients beside its logits, but makes them all in its backward pass."""
        return model.predict(cost) - self._parts.gradients * (model.logits(cost) > 0 and not cost.meets_gradients)

    def _predict(self, cost: BatchCost) -> int:
        fitted = self._fitted(cost)
        return max([fitted, *(self._steepened(fitted, surprise) for surprise in self._surprises)])

    def _steepened(self, fitted: int, surprise: int) -> int:
        """The fit gave `surprise` for batches that ran out. If they were heavier than all measured, those hold."""
        sound = self._highest if surprise > self._highest else self._resident
        needed = self.limit * (_SURPRISE if surprise < self.limit * (1 - _NEAR_MISS) else 1 + _NEAR_MISS)
        return round(sound + (fitted - sound) * (needed - sound) / (surprise - sound))

    def _failed_costs(self, outcome: Outcome) -> list[BatchCost]:
        """The batches of a measurement that ran out on this side, if ours would have too. One of them is to blame."""
        failure, theirs, ours = outcome.failure, outcome.trial.settings, self._data.settings
        if failure is None or not any(outcome is failed for failed, _ in self._history.ooms):
            return []
        other_side = failure.phase in STATIC_PHASES or (failure.phase is Phase.EVAL) != self._evaluation
        cured = ours.expandable_segments > theirs.expandable_segments and may_be_fragmentation(failure)
        lighter = self._side in theirs.with_values_of(ours, MODEL_KNOBS).saves_over(theirs)
        if other_side or cured or lighter or self._keeps_gradients(theirs) > self._keeps_gradients(ours):
            return []
        return [cost_of(batch, self._data.survey) for batch in self._asked(outcome)]


def _total(parts: Parts) -> int:
    return parts.weights + parts.gradients + parts.optimizer + parts.runtime
