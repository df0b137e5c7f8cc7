"""Using no more of the savers than the measurements call for."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace

from swiftguard.knobs import Settings
from swiftguard.runtime.shared.cost import BatchCost
from swiftguard.runtime.shared.plan import SLOW_SAVERS
from swiftguard.search.memory.forecast import Forecast

_BYTES_PER_LOGIT = 16  # the logits, their float32 copy, the softmax and a gradient


def without_a_needless_chunked_loss(forecast: Forecast, fitting: Settings) -> Settings:
    """It is tried first, and is still on when a later knob turns out to be the one that was needed."""
    history, plain = forecast.history, replace(fitting, chunked_loss=forecast.history.original.chunked_loss)
    if plain == fitting or forecast.is_ruled_out(plain):
        return fitting
    for side in forecast.sides(fitting):
        logits = max((cost.logits for cost in side.costs), default=0) * side.data.survey.vocabulary * _BYTES_PER_LOGIT
        if not side.data.survey.vocabulary or side.peak() + logits > forecast.room:
            return fitting
    confirmed = forecast.predictor(plain)
    return fitting if confirmed.is_measured() and not confirmed.has_room(history.policy.headroom) else plain


def saves_above(forecast: Forecast, settings: Settings) -> dict[str, int]:
    """For each slow saver that the search turned on: the tokens of a batch that fits without it and the later ones."""
    found, lighter = {}, settings
    for name in reversed(SLOW_SAVERS):
        if name in settings.changes_from(forecast.history.original):
            lighter = lighter.with_switch(name, False)
            found[name] = _most_tokens(forecast, lighter)
    return {name: tokens for name, tokens in reversed(found.items()) if tokens}


def _most_tokens(forecast: Forecast, settings: Settings) -> int:
    """No more than were measured, in one row, and beside the most pixels that any batch has."""
    side = forecast.predictor(settings)
    if not side.models:
        return 0
    pixels, pairs = (max(getattr(cost, name) for cost in side.costs) for name in ("pixels", "vision_attention"))
    sizes = range(side.reach.tokens + 1 if pixels <= side.reach.pixels else 1)

    def is_too_heavy(tokens: int) -> bool:
        return forecast.is_too_heavy(settings, BatchCost(tokens, tokens * tokens, tokens, pixels, pairs))

    return max(0, bisect_left(sizes, True, key=is_too_heavy) - 1)
