"""Scaling up: the next lighter version of a heavy batch that is safe to run, and says more about it."""

from __future__ import annotations

from dataclasses import replace
from math import sqrt
from typing import Iterator, Tuple

from ..shared.cost import BatchCost, cost_of, cut, pixels_per_token, scaled, thinned
from ..shared.plan import TILE
from ..shared.protocol import Batch, Row, Survey
from ..shared.search import MeasureRequest, Mode, Trial
from .predictor import MOST_REACH, PeakPredictor

_LEAST_REACH = 1.6
_LEAST_FRAMES = 2
_SAFE_SHARE = 0.55  # of the free memory: the most that a measurement may be expected to take
_HEAVIER = 1.25  # the least that a measurement must add
_HIDDEN = 0.015  # of the limit: what a measurement can take from memory that was already there

_Step = Tuple[BatchCost, MeasureRequest]


def next_measurement(*sides: PeakPredictor) -> Trial | None:
    """A lighter batch to run first. None once the prediction is as good as it can safely get."""
    return next(filter(None, (_towards(side, batch) for side in sides for batch in side.batches)), None)


def next_heavier(side: PeakPredictor) -> Trial | None:
    """The least step up from the measurements so far, whether it is safe or not."""
    steps = [step for batch in side.batches for step in _untried(side, batch) if side.stretch(step[0]) > _HEAVIER]
    return _trial(side, *min(steps, key=lambda step: step[0].tokens)) if steps else next_measurement(side)


def whole_measurement(side: PeakPredictor) -> Trial:
    work = _request(side, side.data.work(), *side.batches)
    return Trial(Mode.MEASUREMENT, side.data.settings, "measuring", work, predicted=side.peak())


def _towards(side: PeakPredictor, batch: Batch) -> Trial | None:
    room, target = side.limit - side.resident, cost_of(batch, side.data.survey)
    if room < 0 and side.failed and not side.models:
        return None  # the model's state alone is too large, and each lighter measurement would cost a launch
    rise = max((max(measure.peaks) for measure in side.measures), default=0) - side.resident
    is_too_heavy = side.predict(target) > side.limit and rise > room / 4
    # One measurement cannot tell what grows with the batch from what does not, such as gathered weights.
    is_unsure = not side.models or (is_too_heavy and len(side.measures) == 1)
    if not is_unsure and (is_too_heavy or _is_within_reach(side, target)):
        return None
    failed = [cost for costs in side.failed for cost in costs]
    steps = [(cost, work) for cost, work in _untried(side, batch) if not any(oom.within(cost) for oom in failed)]
    useful = [
        (cost, work)
        for cost, work in steps
        if _is_within_reach(side, cost)
        if not side.models
        or (side.stretch(cost) > _HEAVIER and side.predict(cost) - side.resident < room * _SAFE_SHARE)
    ]
    if useful:
        return _trial(side, *max(useful, key=lambda step: step[0].tokens + step[0].logits + 2 * step[0].longest))
    return _trial(side, *min(steps, key=lambda step: step[0].tokens)) if is_unsure and steps else None


def _is_within_reach(side: PeakPredictor, cost: BatchCost) -> bool:
    """Safe even if all the activations measured so far, and some that noise hides, grow with the square."""
    activations = max((max(m.peaks) - max(m.resident) - max(m.logits) for m in side.measures), default=0)
    room = side.limit - side.resident - max((model.logits(cost) for model in side.models), default=0)
    safe = sqrt(max(0, room) * _SAFE_SHARE / (max(0, activations) + _HIDDEN * side.limit))
    if side.data.survey.survives_oom and not side.data.survey.eager_attention:  # unlikely, and it would cost little
        safe = MOST_REACH
    quadratic = max(cost.longest / side.reach.longest, cost.largest_image / side.reach.largest_image)
    return side.stretch(cost) <= MOST_REACH and quadratic <= min(MOST_REACH, max(_LEAST_REACH, safe))


def _untried(side: PeakPredictor, batch: Batch) -> list[_Step]:
    tried = {replace(own.trial.work, launch=side.data.launch) for own in side.alike if own.trial.work}
    # Up to the size of a slice, memory grows as it does without the saver, and says nothing of longer rows.
    settings, target = side.data.settings, cost_of(batch, side.data.survey)
    is_sliced = settings.chunked_loss or (settings.tiled_mlp and target.tokens > TILE)
    least = min(TILE * is_sliced, target.tokens)
    return [(cost, work) for cost, work in _lighter_versions(side, batch) if work not in tried and cost.tokens >= least]


def _lighter_versions(side: PeakPredictor, batch: Batch) -> Iterator[_Step]:
    """Fewer, shorter and smaller versions of `batch`."""
    survey, base = side.data.survey, side.data.work()
    batch = tuple(replace(row, opens_step=False) for row in batch)
    longest = max(batch, key=lambda row: row.length)
    # These two decide the padding and the logits, so two rows already have the shape of the whole batch.
    ordered = [longest, *sorted((row for row in batch if row is not longest), key=lambda row: row.prompt)]
    ordered += [longest] * (len(batch) - len(ordered))
    ceiling = max(longest.length, cost_of(batch, survey).largest_image // pixels_per_token(survey))
    lengths = [
        size for half in range(2 * ceiling.bit_length(), 0, -1) if (size := int(ceiling / 2 ** (half / 2))) >= 32
    ]
    for count in sorted({min(len(batch), 1 << power) for power in range(len(batch).bit_length() + 1)}):
        for length in (*lengths, None):
            work = base if length is None else shrunk(base, longest, length, survey)
            rows = tuple(shaped(row, work, survey) for row in ordered[:count])
            yield cost_of(rows, survey), _request(side, work, rows)
    if longest.images:  # it cannot be cut, and its images may not shrink, so lighter rows lead up to it
        by_size = {row.length.bit_length(): row for row in reversed(side.data.rows(side.evaluation))}
        for row in by_size.values():
            if row.length < longest.length:
                yield cost_of((row,), survey), replace(_request(side, base, (row,)), typical_batch=(row,))


def shrunk(base: MeasureRequest, longest: Row, length: int, survey: Survey) -> MeasureRequest:
    """With the caps that bring that row down to about this length."""
    if longest.clips and length < longest.length:  # a video's frames have a floor on their size
        frames = max(_LEAST_FRAMES, max(longest.clips)[0] * length // longest.length // 2 * 2)
        return replace(base, cut=length, keep_head=False, frames=min(frames, base.frames or frames))
    pixels = length * pixels_per_token(survey)
    return replace(base, cut=length, keep_head=False, pixels=min(pixels, base.pixels or pixels))


def shaped(row: Row, work: MeasureRequest, survey: Survey) -> Row:
    return cut(thinned(scaled(row, work.pixels, survey), work.frames, survey), work.cut)


def _request(side: PeakPredictor, work: MeasureRequest, *batches: Batch) -> MeasureRequest:
    work = replace(work, typical_batch=work.typical_batch[:1])
    return replace(work, eval_batches=batches) if side.evaluation else replace(work, batches=batches)


def _trial(side: PeakPredictor, cost: BatchCost, work: MeasureRequest) -> Trial:
    predicted = side.predict(cost) if side.models else None
    return Trial(Mode.MEASUREMENT, side.data.settings, "scaling up", work, predicted=predicted)
