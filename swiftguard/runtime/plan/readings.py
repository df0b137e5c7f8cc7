"""What all ranks have seen, as one reading or survey."""

from __future__ import annotations

from dataclasses import astuple, replace
from itertools import cycle
from operator import sub
from typing import Iterable, NamedTuple, Sequence

from ..shared.protocol import Measure, Parts, Survey
from ..shared.search import Reading, Trial


class Answer(NamedTuple):
    """Of one rank. Sizes have an entry for each of its devices."""

    limits: Sequence[int]
    parts: Parts
    step_peaks: Sequence[int]
    measures: Sequence[Measure] = ()


def merged(trial: Trial, answers: Sequence[Answer]) -> Reading:
    least = min(min(answer.limits) for answer in answers)

    def shifted(ranks: Iterable[Sequence[int]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The sizes, and by how much the device of each is larger than the smallest."""
        pairs = [pair for sizes, answer in zip(ranks, answers) for pair in zip(sizes, cycle(answer.limits))]
        excesses = tuple(limit - least for _, limit in pairs)
        return tuple(map(sub, (size for size, _ in pairs), excesses)), excesses

    def joined(ranks: Sequence[Measure]) -> Measure:
        (peaks, excesses), (resident, _) = shifted(m.peaks for m in ranks), shifted(m.resident for m in ranks)
        logits = tuple(size for measure in ranks for size in measure.logits)
        return replace(ranks[0], peaks=peaks, resident=resident, logits=logits, excesses=excesses)

    measures = tuple(map(joined, zip(*(answer.measures for answer in answers))))
    of_the_step = shifted(answer.step_peaks for answer in answers)
    everything = (of_the_step, *((measure.peaks, measure.excesses) for measure in measures))
    peak, excess = max(pair for sizes, excesses in everything for pair in zip(sizes, excesses))
    parts = max((answer.parts for answer in answers), key=lambda own: sum(astuple(own)))
    return Reading(
        trial, limit=least, peak=peak, excess=excess, measures=measures, step_peak=max(of_the_step[0]), parts=parts
    )


def merged_survey(surveys: Sequence[Survey]) -> Survey:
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
    parts = max((survey.parts for survey in surveys), key=lambda own: sum(astuple(own)))
    return replace(surveys[0], train=replace(first, worst=worst), parts=parts)
