"""What settings lose, where the search that chose them went by pass or fail and counted nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from swiftguard.core import DataLoss, Outcome, Policy, Verdict
from swiftguard.knobs import DATA_KNOBS, Settings
from swiftguard.run.resolved import ResolvedJob
from swiftguard.search.history import History
from swiftguard.search.memory.forecast import Forecast
from swiftguard.search.strategies.bisection import uncounted_loss
from swiftguard.search.strategies.data_limits import loss_of


def is_counted(loss: DataLoss) -> bool:
    return None not in (loss.rows, loss.images_scaled, loss.frames)


def loss_with(
    settings: Settings, resolved: ResolvedJob, policy: Policy, outcomes: Sequence[Outcome], earlier: Verdict | None
) -> DataLoss:
    """As far as an earlier verdict of this run, or a survey, can tell."""
    proven = earlier.settings if earlier else None
    if earlier and proven and proven.data_limits == settings.data_limits:
        return earlier.loss
    if settings.data_limits in (resolved.job.settings.data_limits, resolved.original.data_limits):
        return DataLoss()
    forecast = Forecast(History(resolved.job, policy, outcomes))
    if forecast.is_surveyed(settings.with_values_of(forecast.history.original, DATA_KNOBS)):
        return loss_of(forecast, settings)
    loss = uncounted_loss(settings, resolved.original)
    if earlier and proven and proven.max_length == settings.max_length:  # smaller images make no row longer
        return replace(earlier.loss, images_scaled=loss.images_scaled, frames=loss.frames)
    return loss
