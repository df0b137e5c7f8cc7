"""Whether two sets of observations differ by more than rounding, as their own spread measures it.

Rounding turns a gradient, in bfloat16 by a tenth, but hardly changes how far it reaches along the typed one, or the
loss. A wrong weight does. So each tensor's distance and its reach are held to their own noise, and so are the mean
reach of all tensors, and the loss.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from ..redo.reach import Path, name_of
from ..step.ledger import KEPT, Change, is_the_trainings
from .observing import Observation

# Times the noise between two runs. A length over many elements varies less than a single number does.
_FOR_A_LENGTH = 3
_FOR_A_NUMBER = 4
# Relative gaps that need no noise to be measured, since no training could show them.
_LEAST_OF_A_TENSOR = 1e-4
_LEAST_OF_A_NUMBER = 1e-5
_TINY = 1e-30


@dataclass
class Noise:
    """Relative, between two runs of the same step."""

    distances: Mapping[str, float] = field(default_factory=dict)
    reaches: Mapping[str, float] = field(default_factory=dict)
    mean_reach: float = 0.0
    loss: float = 0.0
    count: int = 0  # of the comparisons that it is the mean of

    @property
    def typical(self) -> float:
        return float(np.median([own for own in self.distances.values() if own] or [0]))

    def pooled(self, other: Noise) -> Noise:
        share = 1 / min(self.count + 1, 8)  # it drifts as the model learns

        def mean(mine: float, theirs: float) -> float:
            return math.sqrt(mine**2 * (1 - share) + theirs**2 * share)

        def means(mine: Mapping[str, float], theirs: Mapping[str, float]) -> dict[str, float]:
            return {name: mean(mine.get(name, value), value) for name, value in theirs.items()}

        tensors = means(self.distances, other.distances), means(self.reaches, other.reaches)
        return Noise(*tensors, mean(self.mean_reach, other.mean_reach), mean(self.loss, other.loss), self.count + 1)


class Judgement(NamedTuple):
    difference: float  # relative: the larger of the loss's and the whole gradient's
    excess: float  # the largest gap, in what rounding may cause. Over 1, they differ
    typical_excess: float  # of the median tensor
    what: str  # has that gap
    noise: Noise
    errors: Mapping[Path, Mapping[str, float]]  # of each rule that can merge a number, the likeliest first


def judge(
    typed: Sequence[Observation], changed: Sequence[Observation], known: Noise, rule_for: Callable[[Path, Change], str]
) -> Judgement:
    """With one observation on each side, the `known` noise is used."""
    names = sorted({name for seen in (*typed, *changed) for name in seen.sketches})
    ours, theirs = (_stacked(side, names) for side in (typed, changed))
    middle = (ours.mean(0) + theirs.mean(0)) / 2
    sizes = np.maximum(np.linalg.norm(ours.mean(0), axis=1), np.linalg.norm(theirs.mean(0), axis=1)) + _TINY
    directions = middle / (np.linalg.norm(middle, axis=1, keepdims=True) + _TINY)
    tensors = [side / sizes[:, None] for side in (ours, theirs)]
    reaches = [(side * directions).sum(2) for side in tensors]
    mean_reaches = [side.sum(1) / max(1, len(names)) for side in reaches]
    scale = max(abs(seen.loss) for seen in (*typed, *changed)) + _TINY
    losses = [np.array([seen.loss for seen in side]) / scale for side in (typed, changed)]
    noise = known
    if len(typed) > 1:
        turns = dict(zip(names, np.linalg.norm(_spread(tensors), axis=1)))
        noise = Noise(
            turns, dict(zip(names, _spread(reaches))), float(_spread(mean_reaches)), float(_spread(losses)), count=1
        )

    turned, stretched = (np.array([own.get(name, 0) for name in names]) for own in (noise.distances, noise.reaches))
    # A few runs say little of one number, but all tensors together say how much of their noise lies along them.
    stretched = np.maximum(stretched, turned * np.linalg.norm(stretched) / (np.linalg.norm(turned) + _TINY))
    distances = np.linalg.norm(_gap(tensors), axis=1)
    by_distance = distances / (_FOR_A_LENGTH * turned + _LEAST_OF_A_TENSOR)
    by_reach = np.abs(_gap(reaches)) / (_FOR_A_NUMBER * stretched + turned**2 + _LEAST_OF_A_TENSOR)
    resolution = max(seen.resolution for seen in (*typed, *changed))
    allowed = _FOR_A_NUMBER * noise.mean_reach + (turned**2).sum() / max(1, len(names)) + _LEAST_OF_A_TENSOR
    gaps = [
        (abs(_gap(losses)) / (_FOR_A_NUMBER * noise.loss + resolution + _LEAST_OF_A_NUMBER), "the loss", _gap(losses)),
        (abs(_gap(mean_reaches)) / allowed, "the gradient's size", _gap(mean_reaches)),
        *zip(np.maximum(by_distance, by_reach), map(_in_words, names), distances),
    ]
    slack = _FOR_A_LENGTH * noise.typical + resolution + _LEAST_OF_A_TENSOR
    errors = {}
    paths = (path for seen in (*typed, *changed) for path in seen.changes if is_the_trainings(path[-1], path[-2]))
    for path in dict.fromkeys(paths) if changed[0].batches == 1 else ():
        own, tolerance = _errors(path, typed, changed, rule_for, _LEAST_OF_A_NUMBER * max(1, scale))
        errors[path] = {rule: error for rule, error in own.items() if error <= tolerance + slack}
        gaps.append((min(own.values()) / (tolerance + slack), f"the number `{name_of(path)}`", min(own.values())))
    excess, what, gap = max(gaps, key=lambda own: np.nan_to_num(own[0], nan=np.inf))
    whole = np.linalg.norm(distances * sizes) / (np.linalg.norm(sizes) + _TINY)
    difference = float(np.nan_to_num(np.max([abs(_gap(losses)), whole]), nan=1))
    typical = float(np.median(by_distance[distances > 0])) if (distances > 0).any() else 0
    what += f" differs by {abs(gap):.1e}" if np.isfinite(gap) else " differs"
    return Judgement(difference, float(np.nan_to_num(excess, nan=np.inf)), typical, what, noise, errors)


def _stacked(side: Sequence[Observation], names: Sequence[str]) -> Any:
    """Observations, tensors, elements."""
    present = [own for seen in side for own in seen.sketches.values()]
    if not present:
        return np.zeros((len(side), len(names), 1))
    device = present[0].device
    zeros = torch.zeros_like(present[0])
    rows = [seen.sketches.get(name, zeros).to(device) for seen in side for name in names]
    return torch.stack(rows).cpu().double().numpy().reshape(len(side), len(names), -1)


def _gap(sides: Sequence[Any]) -> Any:
    return sides[1].mean(0) - sides[0].mean(0)


def _spread(sides: Sequence[Any]) -> Any:
    """How far two observations of one side lie apart."""
    squares = sum(((side - side.mean(0)) ** 2).sum(0) for side in sides)
    return np.sqrt(2 * squares / max(1, sum(len(side) - 1 for side in sides)))


def _errors(
    path: Path,
    typed: Sequence[Observation],
    changed: Sequence[Observation],
    rule_for: Callable[[Path, Change], str],
    least_gap: float,
) -> tuple[dict[str, float], float]:
    """The relative error of each rule, and what noise allows.

    A number near zero may be the difference of two large ones, as DPO's margin is. It has their rounding, which is too
    coarse to show as noise. So the best rule may miss by `least_gap`, as the loss may.
    """

    def under(side: Sequence[Observation], rule: str | None) -> list[Any]:
        changes = [(seen.changes.get(path), seen.is_whole) for seen in side]
        return [own.under(KEPT if whole else rule or rule_for(path, own)) if own else () for own, whole in changes]

    wanted = under(typed, None)
    sample = next((seen.changes[path] for seen in changed if path in seen.changes), None)
    is_list = next(seen.changes[path] for seen in (*typed, *changed) if path in seen.changes).start is None
    rules = [KEPT] if sample is None or changed[0].is_whole else [rule_for(path, sample), *sample.rules("tokens")]
    errors = {}
    tolerance = 0.0
    for rule in dict.fromkeys(rules):
        sides = _aligned([wanted, under(changed, rule)], is_list=is_list)
        if sides is not None:
            scale = max(np.linalg.norm(side, axis=1).max() for side in sides) + _TINY
            errors[rule] = float(np.nan_to_num(np.linalg.norm(_gap(sides)) / scale, nan=np.inf))
            if errors[rule] == min(errors.values()):
                tolerance = _FOR_A_NUMBER * float(np.linalg.norm(_spread(sides)) / scale)
                tolerance = max(tolerance, errors[rule] if errors[rule] * scale <= least_gap else 0)
    return errors or {KEPT: np.inf if is_list else 0.0}, tolerance  # what takes the batch's shape is a cache


def _aligned(sides: Sequence[Sequence[Any]], *, is_list: bool) -> list[Any] | None:
    """A number that is missing has not changed. The order of what a list gains is that of the rows, and may differ."""
    if any(own is None for side in sides for own in side):
        return None
    lengths = {len(own) for side in sides for own in side if is_list or len(own)}
    if len(lengths) != 1:
        return None
    zeros = np.zeros(lengths.pop())
    ordered = np.sort if is_list else np.asarray
    return [np.nan_to_num(np.stack([ordered(own) if len(own) else zeros for own in side])) for side in sides]


def _in_words(name: str) -> str:
    return name if " " in name else f"the gradient of {name}"
