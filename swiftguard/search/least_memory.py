"""When nothing fits: the least memory that would, with no data lost."""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import Mode, Outcome, Settings, Status, Trial, Verdict
from swiftguard.search.evidence import Evidence, launched_with
from swiftguard.search.forecast import Forecast

_SAFETY = 1.04  # the figure is a prediction, and must be enough
_RUNGS_USED = 3


def no_fit(forecast: Forecast) -> Trial | Verdict:
    """The verdict, or the sizing rung that its figure still needs."""
    evidence = forecast.evidence
    verdict = Verdict(Status.NO_FIT, limit=evidence.limit, failure=evidence.last_oom)
    forecasts: dict[Settings, Forecast] = {}
    for sharding in filter(forecast.is_surveyed, evidence.space.shardings(evidence.baseline)):
        lean = evidence.space.leanest(sharding)
        forecasts[lean] = forecast
        if not lean.zero_stage and forecast.ladder(lean).is_crowded_out():
            sized = Forecast(_as_on_a_larger_device(evidence))
            # Training climbs until it runs out, which ends the launch, so evaluation goes first.
            rung = sized.ladder(lean, evaluation=True).next_rung() or sized.ladder(lean).next_heavier()
            if rung is not None and _may_size(evidence, rung):
                return replace(rung, mode=Mode.SIZING, reason="nothing fits; measuring how much memory would")
            if sized.ladder(lean).has_rungs:
                forecasts[lean] = sized
    needs = {lean: source.peak(lean) for lean, source in forecasts.items() if source.ladder(lean).has_rungs}
    if not forecasts:
        return verdict
    lean = min(needs or forecasts, key=lambda lean: forecasts[lean].peak(lean))
    need = round(needs.get(lean, 0) * _SAFETY)
    # A prediction under the limit is known to be wrong, and is not passed on.
    return replace(
        verdict, settings=lean, peak=need if need > forecast.limit else None, parts=forecasts[lean].parts(lean)
    )


def _as_on_a_larger_device(evidence: Evidence) -> Evidence:
    """The sizing rungs as ordinary ones, on a device that also has room for what they leave out."""

    def ordinary(outcome: Outcome) -> Outcome:
        assert outcome.limit and outcome.parts
        limit = outcome.limit + outcome.parts.gradients + outcome.parts.optimizer
        return replace(outcome, trial=replace(outcome.trial, mode=Mode.RUNG), limit=limit)

    passed = [outcome for outcome in evidence.recorded if outcome.passed]
    surveys = [outcome for outcome in passed if outcome.survey]
    rungs = [ordinary(outcome) for outcome in passed if outcome.trial.mode is Mode.SIZING]
    # Light rungs peak at other moments of the step than heavy ones do, and would bend the line.
    evaluations = [rung for rung in rungs if rung.measures[0].evaluation]
    heaviest = [rung for rung in rungs if not rung.measures[0].evaluation][-_RUNGS_USED:]
    return Evidence(evidence.job, evidence.policy, surveys + evaluations + heaviest)


def _may_size(evidence: Evidence, rung: Trial) -> bool:
    last = evidence.recorded[-1]
    is_live = last.passed and rung.work is not None and launched_with(last) == rung.work.launch
    sizing = [outcome for outcome in evidence.recorded if outcome.trial.mode is Mode.SIZING]
    is_repeated = any(outcome.trial.work == rung.work for outcome in sizing)
    return all(outcome.passed for outcome in sizing) and not is_repeated and (is_live or evidence.trials_left > 0)
