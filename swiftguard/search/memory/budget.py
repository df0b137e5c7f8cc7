"""How heavy a piece of a typed batch may be, once a smaller batch has been confirmed."""

from __future__ import annotations

from bisect import bisect_left
from functools import partial

from swiftguard.knobs import Settings
from swiftguard.runtime.shared.cost import BatchCost
from swiftguard.runtime.shared.plan import Budget
from swiftguard.search.memory.forecast import Forecast

_FACTORS = [1 + step / 20 for step in range(21)]


def budget_for(forecast: Forecast, settings: Settings) -> Budget:
    """The confirmed batches, and larger ones that are predicted to keep the headroom if an OOM can be redone."""
    predictor, is_too_heavy = forecast.predictor(settings), partial(forecast.is_too_heavy, settings)

    def largest(cost: BatchCost) -> tuple[int, ...]:
        if not (predictor.data.survey.survives_oom and predictor.models):
            return cost.drivers
        larger = [
            BatchCost(*(int(size * factor) for size in cost.drivers), *cost[len(cost.drivers) :]) for factor in _FACTORS
        ]
        return larger[max(0, bisect_left(larger, True, key=is_too_heavy) - 1)].drivers

    # The first batch of a step may have passed only because it met no gradients.
    costs = [cost for cost in predictor.costs if cost.meets_gradients]
    return Budget(tuple(map(largest, costs))) if costs else Budget(rows=settings.batch_size)
