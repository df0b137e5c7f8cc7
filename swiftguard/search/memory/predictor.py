"""Predicting the peak of given settings, in training or in evaluation, from the measurements so far."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from swiftguard.core import Failure, Job, Outcome, Phase
from swiftguard.knobs import MODEL_KNOBS, Saves, Settings
from swiftguard.runtime.shared.cost import BatchCost, cost_of
from swiftguard.runtime.shared.protocol import Parts
from swiftguard.search.history import STATIC_PHASES, History, may_be_fragmentation
from swiftguard.search.memory.batches import DataView
from swiftguard.search.memory.fit import MemoryModel, Point, model_of

MOST_REACH = 4.2  # how many times heavier than those measured a batch may be, for its prediction to be trusted
_LEAST_ROOM = 0.1  # of the limit: with less, the measurements are too light to size a job from
_SMALL = BatchCost(tokens=32, logits=32, pixels=50_176, longest=32, largest_image=50_176)  # below this, size is noise
_NOT_EVALUATION = (None, *(phase for phase in Phase if phase is not Phase.EVAL))
_NOISE = 0.004  # of the limit
_SURPRISE = 1.15  # an OOM that was predicted to fit is taken to have needed this many times the limit
_NEAR_MISS = 0.03  # of the limit: one that was predicted to come this close is taken to have been as far over


class PeakPredictor:
    def __init__(self, history: History, data: DataView, *, evaluation: bool) -> None:
        self._history = history
        self.data = data
        self.evaluation = evaluation
        self._side = Saves.EVALUATION if evaluation else Saves.TRAINING
        self.limit = history.limit or 0
        self.batches = data.batches(evaluation)
        self.costs = [cost_of(batch, data.survey) for batch in self.batches]
        rehearsed = (outcome for outcome in history.valid if outcome.trial.work)
        sharded_alike = [o for o in rehearsed if o.trial.settings.is_modelled_like(data.settings, Saves.STATE)]
        # The host's heap keeps what the heaviest batch so far has left, and later readings of the step include that.
        pick = min if history.job.on_cpu and not data.settings.zero_stage else max
        self._step_peak = pick((outcome.step_peak for outcome in sharded_alike if outcome.step_peak), default=0)
        self._parts = next((o.parts for o in reversed(sharded_alike) if o.parts), data.survey.parts)
        self.alike = [outcome for outcome in sharded_alike if self._is_alike(outcome.trial.settings)]
        runs = [(o, [measure for measure in o.measures if measure.evaluation == evaluation]) for o in self.alike]
        self._measured_peaks = {
            cost: max(measure.peaks)
            for outcome, measures in runs
            for cost, measure in reversed(list(zip(self._asked(outcome), measures, strict=False)))
        }
        self.measures = [measure for _, measures in runs for measure in measures if not measure.batch[0].opens_step]
        measured = [(cost_of(measure.batch, data.survey), measure) for measure in self.measures]
        self.reach = BatchCost(*map(max, zip(_SMALL, _SMALL, *(cost for cost, _ in measured), strict=True)))
        self.models = [
            model_of(
                tuple(Point(cost, m.peaks[entry], m.resident[entry], m.logits[entry]) for cost, m in measured),
                _NOISE * self.limit,
            )
            for entry in range(min((len(measure.peaks) for measure in self.measures), default=0))
        ]
        self.resident = max((model.resident for model in self.models), default=_total(self._parts))
        shared = (outcome for outcome, failure in history.ooms if self._shares_oom(outcome.trial.settings, failure))
        self.failed = list(filter(None, map(self._asked, shared)))  # in each, one of the batches is to blame
        self._highest = max((self._fitted(cost) for cost, _ in measured), default=self.resident)
        suspects = (max(failed, key=self._fitted) for failed in self.failed)
        self._surprises = [(cost, fit) for cost in suspects if self.resident < (fit := self._fitted(cost)) < self.limit]

    def known_to_oom(self) -> bool:
        """Whether an OOM was seen on this side, at these settings or on batches that are no heavier."""
        return self._history.known_to_oom(self.data.settings, phases_of(self._side)) or any(
            all(any(cost.within(mine) for mine in self.costs) for cost in failed) for failed in self.failed
        )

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

    def transient(self) -> int:
        """The part of the peak that is allocated and freed again in each step."""
        rises = (model.predict(cost) - model.resident for model in self.models for cost in self.costs)
        return max(rises, default=0)

    def has_room(self, headroom: float) -> bool:
        stranded = allowance(self._history.job, self.data.settings, self.transient())
        return self.peak() + max(stranded, self.limit * headroom) <= self.limit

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

    def _asked(self, outcome: Outcome) -> list[BatchCost]:
        work = outcome.trial.work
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

    def _shares_oom(self, theirs: Settings, failure: Failure) -> bool:
        """Whether the same batches would have run out on this side under our settings too."""
        ours = self.data.settings
        other_side = failure.phase in STATIC_PHASES or (failure.phase is Phase.EVAL) != self.evaluation
        cured = ours.expandable_segments > theirs.expandable_segments and may_be_fragmentation(failure)
        lighter = self._side in theirs.with_values_of(ours, MODEL_KNOBS).saves_over(theirs)
        lighter |= self._keeps_gradients(theirs) > self._keeps_gradients(ours)
        return ours.is_modelled_like(theirs, Saves.STATE) and not (other_side or cured or lighter)


def phases_of(side: Saves) -> tuple[Phase | None, ...]:
    return (Phase.EVAL,) if side is Saves.EVALUATION else _NOT_EVALUATION


def allowance(job: Job, settings: Settings, transient: int) -> int:
    """A batch leaves its segments in the cache. Once split, they can be useless to a slightly larger batch."""
    return 0 if job.on_cpu or settings.expandable_segments else transient


def _total(parts: Parts) -> int:
    return parts.weights + parts.gradients + parts.optimizer + parts.runtime
