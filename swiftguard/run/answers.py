"""The answers of all ranks as one outcome. Devices differ in size, so readings are shifted to the smallest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from itertools import cycle
from operator import sub

from swiftguard.core import Outcome
from swiftguard.runtime.shared.protocol import Answer, Measure, Survey


def within(answer: Answer, given_limit: int | None) -> Answer:
    return replace(answer, limits=tuple(min(filter(None, (limit, given_limit))) for limit in answer.limits))


def merge(outcome: Outcome, answers: Sequence[Answer]) -> Outcome:
    limits = [[limit or 0 for limit in answer.limits] for answer in answers]
    least = min(map(min, limits))

    def shifted(ranks: Iterable[Sequence[int]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The readings, and by how much the device of each is larger than the smallest."""
        pairs = [pair for sizes, own in zip(ranks, limits, strict=True) for pair in zip(sizes, cycle(own))]
        excesses = tuple(limit - least for _, limit in pairs)
        return tuple(map(sub, (size for size, _ in pairs), excesses)), excesses

    def joined(ranks: Sequence[Measure]) -> Measure:
        (peaks, excesses), (resident, _) = shifted(m.peaks for m in ranks), shifted(m.resident for m in ranks)
        logits = tuple(size for measure in ranks for size in measure.logits)
        return replace(ranks[0], peaks=peaks, resident=resident, logits=logits, excesses=excesses)

    measures = tuple(map(joined, zip(*(answer.measures for answer in answers), strict=True)))
    of_the_step = shifted(answer.step_peaks for answer in answers)
    parts = max((answer.parts for answer in answers), key=lambda parts: sum(astuple(parts)))
    outcome = replace(outcome, limit=least, measures=measures, parts=parts)
    if surveys := [replace(answer.survey, parts=parts) for answer in answers if answer.survey]:
        return replace(outcome, peak=max(of_the_step[0]), survey=_merge_surveys(surveys))
    readings = (of_the_step, *((measure.peaks, measure.excesses) for measure in measures))
    peak, excess = max(pair for sizes, excesses in readings for pair in zip(sizes, excesses, strict=True))
    timings = tuple(map(max, zip(*(answer.timings for answer in answers), strict=True)))
    return replace(
        outcome, peak=peak, excess=excess, step_peak=max(of_the_step[0]), timings=timings, overhead=answers[0].overhead
    )


def _merge_surveys(surveys: Sequence[Survey]) -> Survey:
    """Every rank sees the same rows, but meets its own batches."""
    first = surveys[0].train
    worst = {
        size: tuple(
            tuple(replace(row, rank=rank) for row in batch)
            for rank, survey in enumerate(surveys)
            for batch in survey.train.worst[size]
        )
        for size in first.worst
        if all(size in survey.train.worst for survey in surveys)
    }
    return replace(surveys[0], train=replace(first, worst=worst))
