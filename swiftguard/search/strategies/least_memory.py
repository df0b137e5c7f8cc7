"""When nothing fits: the least memory that would, with no data lost."""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import Mode, Outcome, Phase, Status, Trial, Verdict
from swiftguard.knobs import Settings
from swiftguard.search.history import History
from swiftguard.search.memory.batches import startup_of
from swiftguard.search.memory.forecast import Forecast
from swiftguard.search.strategies.measuring import next_heavier, next_measurement, survey

_SAFETY = 1.04  # the figure is a prediction, and must be enough
_MEASUREMENTS_USED = 3
_REASON = "nothing fits; measuring how much memory would"


def no_fit(forecast: Forecast) -> Trial | Verdict:
    """The verdict, or a trial that its figure still needs."""
    history = forecast.history
    verdict = history.giving_up(Status.NO_FIT)
    sources: dict[Settings, Forecast] = {}
    for sharding in history.candidates.shardings(history.baseline):
        lean = history.candidates.leanest(sharding)
        source, trial = _source(forecast, lean)
        is_new = trial and not any((o.trial.mode, o.trial.work) == (trial.mode, trial.work) for o in history.recorded)
        if trial and is_new and history.is_affordable(trial) and _may_need_less(forecast, lean, sources):
            return replace(trial, reason=_REASON)
        if source.is_surveyed(lean):
            sources[lean] = source
    if not sources:
        return verdict
    measured = [lean for lean, source in sources.items() if all(side.has_measurements for side in source.sides(lean))]
    lean = min(measured or sources, key=lambda lean: sources[lean].peak(lean))
    source = sources[lean]
    verdict = replace(verdict, settings=lean, parts=source.parts(lean))
    is_unsure = any(side.may_hide_a_square() for side in source.sides(lean))
    need = round(source.peak(lean) * (1 if is_unsure else _SAFETY))
    # A prediction under the limit is known to be wrong, and is not passed on.
    return replace(verdict, peak=need, may_need_more=is_unsure) if measured and need > forecast.limit else verdict


def memory_needed(forecast: Forecast, lean: Settings) -> int | None:
    """None without measurements, where they mislead, or are known to be wrong since these settings did not fit."""
    if not forecast.is_surveyed(lean) or not all(side.has_measurements for side in forecast.sides(lean)):
        return None
    if any(side.may_invent_a_square() for side in forecast.sides(lean)):
        return None
    need = round(forecast.peak(lean) * _SAFETY)
    return need if need > forecast.limit else None


def _source(forecast: Forecast, lean: Settings) -> tuple[Forecast, Trial | None]:
    """What best predicts the peak of `lean`, and the trial that would improve it."""
    history = forecast.history
    cannot_start = history.known_to_oom(lean, [Phase.LOAD]) or history.failed_otherwise(startup_of(lean, history))
    if not forecast.is_surveyed(lean):
        is_of_use = not cannot_start and not (lean.zero_stage and forecast.is_hopeless(lean))
        return forecast, survey(forecast, lean, _REASON) if is_of_use else None
    training, evaluation = forecast.sides(lean)
    if lean.zero_stage or not training.is_crowded_out():
        lacks_evaluation = training.has_measurements and not evaluation.has_measurements
        return forecast, next_measurement(evaluation) if lacks_evaluation else None
    sized = Forecast(_as_on_a_larger_device(history))
    # Training is scaled up until it runs out, which ends the launch, so evaluation goes first.
    heavier = next_measurement(sized.predictor(lean, evaluation=True)) or next_heavier(sized.predictor(lean))
    has_failed = any(outcome.trial.mode is Mode.SIZING and not outcome.passed for outcome in history.recorded)
    trial = None if heavier is None or has_failed else replace(heavier, mode=Mode.SIZING)
    return sized if sized.predictor(lean).has_measurements else forecast, trial


def _may_need_less(forecast: Forecast, lean: Settings, sources: dict[Settings, Forecast]) -> bool:
    """A launch goes to another sharding only if that is the leanest on offer, and may save enough to matter."""
    history = forecast.history
    if forecast.is_surveyed(lean) or lean.zero == history.original.zero:
        return True
    is_leanest = lean.zero == history.candidates.shardings(history.baseline)[-1].zero
    gains = (source.sharding_gain(known, lean) / source.peak(known) for known, source in sources.items())
    return is_leanest and min(gains, default=1) > _SAFETY - 1


def _as_on_a_larger_device(history: History) -> History:
    """The sizing measurements as ordinary ones, on a device that also has room for what they leave out."""

    def ordinary(outcome: Outcome) -> Outcome:
        assert outcome.limit and outcome.parts
        limit = outcome.limit + outcome.parts.gradients + outcome.parts.optimizer
        return replace(outcome, trial=replace(outcome.trial, mode=Mode.MEASUREMENT), limit=limit)

    passed = [outcome for outcome in history.recorded if outcome.passed]
    surveys = [outcome for outcome in passed if outcome.survey]
    sized = [ordinary(outcome) for outcome in passed if outcome.trial.mode is Mode.SIZING]
    # Light measurements peak at other moments of the step than heavy ones do, and would bend the line.
    evaluations = [o for o in sized if o.measures[0].evaluation]
    heaviest = [o for o in sized if not o.measures[0].evaluation][-_MEASUREMENTS_USED:]
    return History(history.job, history.policy, surveys + evaluations + heaviest)
