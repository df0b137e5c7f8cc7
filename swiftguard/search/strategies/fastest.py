"""`--fastest`: of the settings that keep the same training and fit, the one with the most rows a second."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from statistics import median

from swiftguard.core import Mode, Trial
from swiftguard.knobs import Settings
from swiftguard.search.memory.forecast import Forecast
from swiftguard.search.strategies.measuring import confirm, next_measurement, survey

_LEAST_GAIN = 0.03
_CLOSE = 1.3  # settings that take no more than this many times the best are timed again
_CLOSE_WHILE_ROUGH = 2  # one busy moment must not put the best out of the running
_ROUGH_ROUNDS = 3
_MOST_RIVALS = 4
_MOST_ROUNDS = 8
_ENOUGH_SECONDS = 10  # of timed steps; a shorter timing is noisy, and cheap to repeat

Timings = dict[Settings, tuple[float, ...]]  # seconds for each step
Rounds = dict[Settings, list[tuple[float, ...]]]


def fastest(forecast: Forecast, fitting: Settings) -> Trial | Settings:
    """`fitting` is known to fit. It is kept unless other settings are faster by more than the noise."""
    timings: Timings = {}
    rounds: Rounds = {}
    for outcome in forecast.history.valid:
        if outcome.timings and (work := outcome.trial.work) and work.warms_up and not work.budget:
            rounds.setdefault(outcome.trial.settings, []).append(outcome.timings)
    for sharding in _shardings(forecast, fitting):
        if not forecast.is_surveyed(sharding):
            return survey(forecast, sharding, "a lower ZeRO stage may be faster")
        first = _first_round(forecast, rounds, sharding, fitting)
        timed = first if isinstance(first, Trial) else _run_off(forecast, first, fitting)
        if isinstance(timed, Trial):
            return timed
        timings |= timed
    best = min(timings, key=lambda settings: sum(timings[settings]), default=fitting)
    if fitting in timings and not is_clearly_faster(timings[best], timings[fitting]):
        return fitting
    return confirm(forecast, best, "the fastest that fits")


def _first_round(forecast: Forecast, rounds: Rounds, sharding: Settings, fitting: Settings) -> Trial | Rounds:
    history = forecast.history
    candidates: Rounds = {}
    covered = 0  # a micro-batch that fits without checkpointing cannot be faster with it
    for variant in variants(forecast, sharding):
        for size in reversed(history.candidates.batch_sizes(variant, upward=True)):
            settings = variant.with_batch(size)
            if settings != fitting:
                if size <= covered or forecast.is_ruled_out(settings):
                    continue
                predictor = forecast.predictor(settings)
                if trial := next_measurement(predictor):
                    return trial
                if not predictor.has_room(history.policy.headroom):
                    continue
            if settings not in rounds:
                return timing(forecast, settings)
            candidates[settings] = rounds[settings]
            covered = max(covered, size)
    return candidates


def _run_off(forecast: Forecast, rounds: Rounds, fitting: Settings) -> Trial | Timings:
    """Close rivals take turns. Other work on the machine only ever adds time, so each step's least time counts."""
    least = {settings: tuple(map(min, zip(*own, strict=True))) for settings, own in rounds.items()}
    ranked = sorted(least, key=lambda settings: sum(least[settings]))
    best = min(map(sum, least.values()), default=0)

    def is_rival(place: int, settings: Settings) -> bool:
        seconds, count = sum(least[settings]), len(rounds[settings])
        if count < _ROUGH_ROUNDS and seconds * count < _ENOUGH_SECONDS:
            return seconds <= best * _CLOSE_WHILE_ROUGH
        return seconds <= best * _CLOSE and (place < _MOST_RIVALS or settings == fitting)

    rivals = [settings for place, settings in enumerate(ranked) if is_rival(place, settings)]
    if len(rivals) > 1:
        due = min(rivals, key=lambda settings: len(rounds[settings]))
        if len(rounds[due]) < min(_MOST_ROUNDS, max(2, ceil(_ENOUGH_SECONDS / best))):
            return timing(forecast, due)
    return least


def variants(forecast: Forecast, sharding: Settings) -> list[Settings]:
    off, on = (sharding.with_switch("checkpointing", enabled) for enabled in (False, True))
    both = dict.fromkeys([off, sharding, on])
    return [variant for variant in both if forecast.history.candidates.allows(*variant.changes_from(sharding))]


def _shardings(forecast: Forecast, fitting: Settings) -> Iterator[Settings]:
    yield fitting
    history = forecast.history
    lean = history.candidates.leanest(fitting)
    for stage in sorted(history.job.zero_stages, reverse=True):
        lower = replace(fitting, zero_stage=stage)
        if stage >= fitting.zero_stage or fitting.offload or not history.candidates.allows("zero_stage"):
            continue
        affordable = forecast.is_surveyed(lower) or history.trials_left > 1
        roomy = forecast.peak(lean) - forecast.sharding_gain(lean, lower) <= forecast.budget(history.policy.headroom)
        if affordable and roomy and not forecast.is_hopeless(lower):
            yield lower


def timing(forecast: Forecast, settings: Settings) -> Trial:
    """Every candidate is timed on the same rows, so that padding costs what it will in the run."""
    data = forecast.data(settings)
    return Trial(Mode.TIMING, settings, "timing", data.work(data.ordinary_batches()))


def is_clearly_faster(seconds: tuple[float, ...], baseline: tuple[float, ...]) -> bool:
    gains = [1 - mine / theirs for mine, theirs in zip(seconds, baseline, strict=True)]
    spread = median(abs(gain - median(gains)) for gain in gains)
    return median(gains) > max(_LEAST_GAIN, 2 * spread)
