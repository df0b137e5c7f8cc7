"""`--fastest` with the guard: each step's rows are regrouped by length, so no batch size has to be searched for.

The time of a batch is taken to be that of its tokens and of a fixed overhead. That names the best fixed batch for the
recipe, and only three things are timed: regrouping, that batch, and the settings that fit anyway.
"""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import Mode, Outcome, Trial
from swiftguard.knobs import Settings
from swiftguard.runtime.shared.cost import cost_of
from swiftguard.runtime.shared.plan import Budget
from swiftguard.search.history import History
from swiftguard.search.memory.budget import budget_for
from swiftguard.search.memory.forecast import Forecast
from swiftguard.search.strategies.fastest import fastest, is_clearly_faster, timing, variants
from swiftguard.search.strategies.measuring import confirm, next_measurement

_SHORT_RUN = 1000  # steps. Timing must stay a small part of such a run, so it gets two steps and no warm-up


def can_regroup(forecast: Forecast, fitting: Settings) -> bool:
    history = forecast.history
    check = next((outcome.check for outcome in history.valid if outcome.survey), None)
    has_one_sum = check is not None and check.weighting == "scaled" and not check.in_lockstep
    has_failed = any(outcome.trial.mode is Mode.TIMING and not outcome.passed for outcome in history.valid)
    trains_here = not forecast.data(fitting).survey.why_throwaway
    return has_one_sum and trains_here and not has_failed and history.candidates.allows("batch_size", "grad_accum")


def regrouped(forecast: Forecast, fitting: Settings) -> Trial | Settings:
    """The fixed settings for the recipe. `regrouping_for` then says whether the run is to regroup."""
    history = forecast.history
    options = _with_room(forecast, fitting)
    if isinstance(options, Trial):
        return options
    if not options:
        return fastest(forecast, fitting)
    typed_split = options[-1].with_batch(history.original.batch_size)
    regrouping = _timed(history, typed_split, regroups=True)
    if regrouping is None:
        return _timing(forecast, typed_split, replace(budget_for(forecast, options[-1]), regroups=True))
    best = min(options, key=lambda settings: _tokens(forecast, settings, regrouping.overhead or 0))
    fixed = {settings: _timed(history, settings) for settings in (best, fitting)}
    if untimed := [settings for settings, outcome in fixed.items() if outcome is None]:
        return _timing(forecast, untimed[0], None)
    seconds = {settings: outcome.timings for settings, outcome in fixed.items() if outcome}
    return confirm(forecast, best if is_clearly_faster(seconds[best], seconds[fitting]) else fitting, "the fastest")


def regrouping_for(history: History, settings: Settings) -> Budget | None:
    """The budget under which regrouping was timed, if the run ends sooner with it than with these fixed settings."""
    regrouping = _timed(history, settings.with_batch(history.original.batch_size), regroups=True)
    fixed, surveyed = _timed(history, settings), next(outcome for outcome in history.valid if outcome.survey)
    if not (regrouping and fixed and surveyed.survey and (work := regrouping.trial.work) and work.budget):
        return None
    loss = (sum(regrouping.timings) - sum(fixed.timings)) / len(fixed.timings) * surveyed.survey.steps
    restart = surveyed.seconds * (settings.batch_size > history.original.batch_size)
    return replace(work.budget, overhead=regrouping.overhead or work.budget.overhead) if loss < restart else None


def _with_room(forecast: Forecast, fitting: Settings) -> Trial | list[Settings]:
    """The batch sizes that fit with headroom, smallest first: without checkpointing if any does."""
    history = forecast.history
    for variant in variants(forecast, fitting):
        options = []
        for size in reversed(history.candidates.batch_sizes(variant, upward=True)):
            settings = variant.with_batch(size)
            if forecast.is_ruled_out(settings):
                break
            if trial := next_measurement(forecast.predictor(settings)):
                return trial
            if not forecast.predictor(settings).has_room(history.policy.headroom):
                break
            options.append(settings)
        if options:
            return options
    return []


def _tokens(forecast: Forecast, settings: Settings, overhead: int) -> int:
    data = forecast.data(settings)
    return sum(cost_of(batch, data.survey).tokens + overhead for batch in data.ordinary_batches())


def _timed(history: History, settings: Settings, *, regroups: bool = False) -> Outcome | None:
    timings = (outcome for outcome in history.valid if outcome.timings and outcome.trial.settings == settings)
    return next((o for o in timings if o.trial.work and bool(o.trial.work.budget) == regroups), None)


def _timing(forecast: Forecast, settings: Settings, budget: Budget | None) -> Trial:
    trial = timing(forecast, settings)
    assert trial.work is not None
    work = replace(trial.work, budget=budget)
    if forecast.data(settings).survey.steps < _SHORT_RUN:
        work = replace(work, batches=work.batches[-2 * settings.grad_accum :], warms_up=False)
    return replace(trial, work=work)
