"""What the page of one search shows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from swiftguard.core import Command, Mode, Outcome, Status, Verdict
from swiftguard.report import charts, wording
from swiftguard.report.excerpts import last_launch_log, log_tail
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.search import original_settings
from swiftguard.store.runs import Run
from swiftguard.units import format_size

_VERDICTS = {
    Status.FITS: ("good", "It fits"),
    Status.FINISHED: ("good", "The training finished"),
    Status.CANNOT_RESUME: ("warn", "It fits, but must start again"),
    Status.NOT_ACCEPTED: ("warn", "It fits only by losing data, so it was not trained"),
    Status.NO_FIT: ("warn", "Nothing fits"),
    Status.OUT_OF_TRIALS: ("warn", "The launches ran out before anything fitted"),
    Status.FAILED: ("bad", "The command failed"),
}


def search_page(run: Run) -> dict[str, Any]:
    job, verdict, original = run.job, _standing_verdict(run), original_settings(run.job, run.outcomes)
    recipe = run.recipe if verdict else None
    settings = verdict.settings if verdict and recipe else None
    limit = (verdict and verdict.limit) or next((o.limit for o in reversed(run.outcomes) if o.limit), None)
    survey = next((outcome.survey for outcome in run.outcomes if outcome.survey), None)
    rows = survey.train.rows if survey else ()
    cut = settings.max_length if settings and settings.max_length != original.max_length else None
    measurements = list(_measurements(run, settings))
    command = Command(tuple(recipe["command"]), recipe["env"]) if recipe else job.command
    parts = (
        {name: size for name, size in asdict(verdict.parts).items() if size > 0} if verdict and verdict.parts else {}
    )
    tone, headline = headline_of(run)
    return {
        "run": run,
        "job": job,
        "verdict": verdict,
        "tone": tone,
        "headline": headline,
        "summary": _summary(run, verdict, settings, original),
        "changes": settings.changes_from(original) if settings else {},
        "recipe": recipe,
        "limit": limit,
        "effective_batch": original.rows_per_step * job.data_parallel,
        "launches": len({outcome.launch for outcome in run.outcomes} | {real.launch for real in run.real_launches}),
        "seconds": sum(outcome.seconds for outcome in run.outcomes),
        "losses": [*wording.data_loss(job, original, settings, verdict.loss), *verdict.loss.places]
        if settings and verdict
        else [],
        "by_size": charts.memory_by_size(measurements, limit, "tokens in the batch (rows × longest row)")
        or charts.memory_by_size(list(_launches(run, settings)), limit, "micro-batch size"),
        "over_time": charts.memory_over_time(run.outcomes, _is_oom),
        "lengths": charts.row_lengths(rows, cut),
        "data": survey and survey.train,
        "parts": sorted(parts.items(), key=lambda part: -part[1]),
        "trials": [_trial(outcome, original) for outcome in run.outcomes if not outcome.is_only_a_finding],
        "line": wording.shell_line(command),
        "log_tail": log_tail(last_launch_log(run.folder)) if verdict is None or verdict.status is Status.FAILED else "",
    }


def _standing_verdict(run: Run) -> Verdict | None:
    """A recipe that the real run has since disproved is no verdict."""
    verdict = run.verdict
    if verdict and verdict.status is Status.FITS:
        real = (outcome for outcome in run.outcomes if outcome.trial.mode is Mode.REAL)
        if any(_is_oom(outcome) and outcome.trial.settings == verdict.settings for outcome in real):
            return None
    return verdict


def headline_of(run: Run) -> tuple[str, str]:
    """Its tone, and its words."""
    verdict, original = _standing_verdict(run), original_settings(run.job, run.outcomes)
    if verdict is None:
        return "idle", "This run has not ended" if run.exit_code is None else "This run was stopped"
    tone, words = _VERDICTS[verdict.status]
    if verdict.status is Status.FITS and verdict.settings and run.recipe:
        words += " as typed" if verdict.settings == original else f" with {_in_short(verdict.settings, original)}"
    return tone, words


def _in_short(settings: Settings, original: Settings) -> str:
    changed = settings.changes_from(original)
    words = [f"batch {settings.batch_size} × {settings.grad_accum} accumulation steps"] * ("batch_size" in changed)
    others = (knob for knob in changed if knob not in ("batch_size", "grad_accum"))
    return ", ".join((*words, *(f"{knob} {wording.value(changed[knob][1])}" for knob in others)))


def _summary(run: Run, verdict: Verdict | None, settings: Settings | None, original: Settings) -> list[str]:
    if verdict is None:
        if run.exit_code is None:
            return ["It is still going, or its swiftguard died. This is what its journal holds so far."]
        return [f"It ended with exit code {run.exit_code} before it had a verdict."]
    if settings is not None:
        oom = next((o.failure for o in run.outcomes if _is_oom(o) and o.trial.settings == original), None)
        sentences = [f"As typed, it ran {wording.failure(oom)}."] if oom and settings != original else []
        if verdict.tally:
            sentences.append(f"{wording.tally(verdict.tally).capitalize()}.")
        if run.exit_code is None and run.policy.train:
            sentences.append("The training itself has not ended.")
        return sentences
    failure = verdict.failure
    sentences = [f"The last trial: {wording.failure(failure)}."] if failure else []
    if verdict.status is Status.NO_FIT and verdict.peak:
        sentences.append(f"Losing no data, it is predicted to need {format_size(verdict.peak)} on each device.")
    if verdict.status is Status.FAILED and failure and failure.advice:
        sentences.append(failure.advice)
    return sentences


def _is_oom(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.is_oom


def _shapes(outcome: Outcome) -> list[tuple[int, int]]:
    """The rows and the longest row of each batch of a measurement."""
    work = outcome.trial.work
    batches = [measure.batch for measure in outcome.measures] or (work and (work.batches or work.eval_batches)) or ()
    return [(len(batch), max(row.length for row in batch)) for batch in batches if batch]


def _measurements(run: Run, settings: Settings | None) -> Iterator[charts.Point]:
    for outcome in run.outcomes:
        is_chosen = outcome.trial.mode is Mode.CONFIRM and outcome.trial.settings == settings
        heaviest = max((max(m.peaks) for m in outcome.measures if not m.evaluation), default=None)
        for measure, (rows, length) in zip(outcome.measures, _shapes(outcome), strict=False):
            peak = max(measure.peaks)
            kind = "evaluation" if measure.evaluation else "chosen" if is_chosen and peak == heaviest else "passed"
            yield charts.Point(rows * length, peak, f"{rows} × {length:,}", kind)
        if _is_oom(outcome) and (shapes := _shapes(outcome)):
            rows, length = max(shapes, key=lambda shape: shape[0] * shape[1])
            yield charts.Point(rows * length, None, f"{rows} × {length:,}", "oom")


def _launches(run: Run, settings: Settings | None) -> Iterator[charts.Point]:
    for outcome in run.outcomes:
        tried = outcome.trial.settings
        if (_is_oom(outcome) and not outcome.remedy) or (outcome.passed and outcome.peak):
            kind = "oom" if _is_oom(outcome) else "chosen" if tried == settings else "passed"
            label = f"{tried.batch_size} × {tried.max_length:,}" if tried.max_length else f"batch {tried.batch_size}"
            yield charts.Point(tried.batch_size, outcome.peak, label, kind)


def _trial(outcome: Outcome, original: Settings) -> dict[str, Any]:
    shape = max(_shapes(outcome), key=lambda shape: shape[0] * shape[1], default=None)
    if outcome.failure:
        tone, result = "bad", wording.failure(outcome.failure)
        if outcome.remedy:
            tone, result = "warn", f"{result}; done again {outcome.remedy}"
    else:
        tone, result = ("idle", f"not probed: {outcome.unprobed}") if outcome.unprobed else ("good", "passed")
    # A measurement's batch is its own, whatever the settings.
    is_as_typed_measurement = outcome.trial.mode is Mode.MEASUREMENT and outcome.trial.settings.trains_like(original)
    return {
        "launch": outcome.launch,
        "mode": wording.mode(outcome.trial.mode),
        "changes": "" if is_as_typed_measurement else wording.changes(outcome.trial.settings, original),
        "shape": f"{shape[0]} × {shape[1]:,}" if shape else "",
        "tone": tone,
        "result": result,
        "peak": outcome.peak if outcome.passed else None,
        "seconds": outcome.seconds,
    }
