"""How heavy a piece of a typed batch may be, and which pieces need a slow saver."""

from __future__ import annotations

from ..shared.cost import BatchCost
from ..shared.knobs import Settings
from ..shared.plan import SLOW_SAVERS, Budget
from .forecast import Forecast, last_that

_FACTORS = [1 + step / 20 for step in range(21)]


def budget_for(forecast: Forecast, settings: Settings) -> Budget:
    """The confirmed batches, and larger ones that are predicted to keep the headroom if an OOM can be redone."""
    side = forecast.predictor(settings)

    def largest(cost: BatchCost) -> tuple[int, ...]:
        rest = cost[len(cost.drivers) :]
        factors = _FACTORS if forecast.survey.survives_oom and side.models else []
        larger = [BatchCost(*(int(size * factor) for size in cost.drivers), *rest) for factor in factors]
        return (last_that(lambda own: not side.is_too_heavy(own, forecast.room), larger) or cost).drivers

    # The first batch of a step may have passed only because it met no gradients.
    costs = [cost for cost in side.costs if cost.meets_gradients]
    return Budget(tuple(map(largest, costs))) if costs else Budget(rows=settings.batch_size)


def saves_above(forecast: Forecast, settings: Settings) -> dict[str, int]:
    """For each slow saver that the search turned on: the tokens of a batch that fits without it and the later ones."""
    found = {}
    lighter = settings
    for name in reversed(SLOW_SAVERS):
        if name in settings.changes_from(forecast.search.original):
            lighter = lighter.with_switch(name, False)
            found[name] = _most_tokens(forecast, lighter)
    return {name: tokens for name, tokens in reversed(found.items()) if tokens}


def _most_tokens(forecast: Forecast, settings: Settings) -> int | None:
    """No more than were measured, in one row, and beside the most pixels that any batch has."""
    side = forecast.predictor(settings)
    pixels, pairs = (max(getattr(cost, name) for cost in side.costs) for name in ("pixels", "vision_attention"))

    def fits(tokens: int) -> bool:
        return not side.is_too_heavy(BatchCost(tokens, tokens * tokens, tokens, pixels, pairs), forecast.room)

    return last_that(fits, range(side.reach.tokens + 1)) if side.models and pixels <= side.reach.pixels else None
