"""The memory model of one device: a resident part, the logits, and activations that grow with tokens and pixels."""

from __future__ import annotations

from functools import lru_cache
from itertools import combinations
from typing import NamedTuple, Sequence

import numpy as np

from ..shared.cost import BatchCost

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


model_of = lru_cache(maxsize=1024)(MemoryModel)  # many candidates, and each new reading, have the same points


class _Fit(NamedTuple):
    slopes: dict[str, float]
    error: float


def _fit(names: tuple[str, ...], samples: list[tuple[BatchCost, float]]) -> _Fit | None:
    """Least squares with an intercept. None if a slope is negative or the samples cannot tell the terms apart."""
    terms = np.array([[1, *(getattr(cost, name) for name in names)] for cost, _ in samples], dtype=float)
    scales = np.maximum(terms.max(axis=0), 1)
    values = np.array([value for _, value in samples])
    solution, _, rank, _ = np.linalg.lstsq(terms / scales, values, rcond=1e-5)
    slopes = solution / scales
    if rank <= len(names) or (slopes[1:] < 0).any():
        return None
    return _Fit(dict(zip(names, slopes[1:].tolist())), float(np.abs(terms @ slopes - values).max()))
