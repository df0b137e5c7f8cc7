"""The memory model of one device: a resident part, the logits, and activations that grow with tokens and pixels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from swiftguard.runtime.shared.cost import BatchCost

_FEATURES = ("tokens", "attention", "pixels", "vision_attention")


class Point(NamedTuple):
    cost: BatchCost
    peak: int
    resident: int
    logits: int


class MemoryModel:
    def __init__(self, points: Sequence[Point], noise: float) -> None:
        """`noise` is the error that a further term must remove to be believed."""
        self._points = points
        with_most_logits = max(points, key=lambda point: point.cost.logits)
        self._per_logit = with_most_logits.logits / max(1, with_most_logits.cost.logits)
        self.resident = min(point.resident for point in points)
        samples = [(point.cost, point.peak - self.logits(point.cost)) for point in points]
        if len({cost for cost, _ in samples}) < 2:
            samples.append((BatchCost(), self.resident))
        fits = (_fit(names, samples) for size in range(len(_FEATURES) + 1) for names in combinations(_FEATURES, size))
        # Growth with tokens is certain, so only the other terms have to earn their place.
        self._terms = min(
            (fit for fit in fits if fit is not None),
            key=lambda fit: fit.error + noise * len(set(fit.slopes) - {"tokens"}),
        )

    def logits(self, cost: BatchCost) -> float:
        return self._per_logit * cost.logits

    def predict(self, cost: BatchCost) -> int:
        """The fit, shifted to agree with the nearest measurement."""
        nearest = min(reversed(self._points), key=lambda point: abs(self._raw(point.cost) - self._raw(cost)))
        return round(nearest.peak + self._raw(cost) - self._raw(nearest.cost))

    def _raw(self, cost: BatchCost) -> float:
        return self.logits(cost) + sum(slope * int(getattr(cost, name)) for name, slope in self._terms.slopes.items())


model_of = lru_cache(maxsize=1024)(MemoryModel)  # many candidates, and each new plan, have the same points


class _Fit(NamedTuple):
    slopes: dict[str, float]
    error: float


def _fit(names: tuple[str, ...], samples: list[tuple[BatchCost, float]]) -> _Fit | None:
    """Least squares with an intercept. None if a slope is negative or the samples cannot tell the terms apart."""
    scales = [max(getattr(cost, name) for cost, _ in samples) or 1 for name in names]
    rows = [
        [1.0, *(getattr(cost, name) / scale for name, scale in zip(names, scales, strict=True))] for cost, _ in samples
    ]
    values = [value for _, value in samples]
    width = len(names) + 1
    # The normal equations, solved by elimination: five unknowns do not justify numpy in the user's environment.
    system = [
        [sum(row[i] * row[j] for row in rows) for j in range(width)]
        + [sum(row[i] * value for row, value in zip(rows, values, strict=True))]
        for i in range(width)
    ]
    for i in range(width):
        if system[i][i] < 1e-9:
            return None
        system[i] = [entry / system[i][i] for entry in system[i]]
        for j in range(width):
            if j != i:
                system[j] = [a - system[j][i] * b for a, b in zip(system[j], system[i], strict=True)]
    solution = [equation[-1] for equation in system]
    if any(slope < 0 for slope in solution[1:]):
        return None
    errors = (
        sum(a * b for a, b in zip(row, solution, strict=True)) - value for row, value in zip(rows, values, strict=True)
    )
    slopes = {name: slope / scale for name, slope, scale in zip(names, solution[1:], scales, strict=True)}
    return _Fit(slopes, max(map(abs, errors)))
