"""The request to the planner in a launch: what it may choose from, and what earlier launches have shown."""

from __future__ import annotations

from swiftguard.core import Phase, Trial
from swiftguard.runtime.shared.knobs import DATA_KNOBS, Settings, fast_parts
from swiftguard.runtime.shared.search import Reading, Search
from swiftguard.search.guarding import why_unguarded
from swiftguard.search.history import History, may_cure


def search_for(history: History, trial: Trial) -> Search:
    job, candidates, launch = history.job, history.candidates, trial.launch
    options = candidates.options(trial.settings, upward=history.policy.fastest)
    readings = [
        Reading(o.trial, None, "", o.limit, o.peak, o.excess, o.measures, o.step_peak, o.parts)
        for o in history.recorded
        if o.measures
    ]
    for outcome, failure in history.ooms:
        failed = outcome.trial.settings
        if not may_cure(failed.with_allocator_of(launch), failed, failure):
            readings.append(Reading(outcome.trial, (failure.phase or Phase.FORWARD).value))
    readings += [Reading(o.trial, "forward") for o in history.recorded if o.trial.plan and not o.passed]
    knobs = () if history.loses_data(trial.settings) else DATA_KNOBS  # a loss is counted against the typed data
    return Search(
        trial,
        history.original,
        tuple(own for own in options if not history.failed_otherwise(own)) or (options[0],),
        tuple(candidates.eval_batch_sizes(trial.settings)),
        history.policy.if_asked,
        job.truncation,
        {knob: (caps.start, caps.step) for knob in knobs if (caps := candidates.caps(knob, 1 << 60))},
        tuple(reading for reading in readings if _keeps_its_state_like(reading.trial.settings, launch)),
        job.on_cpu,
        fast_parts=() if why_unguarded(job, history.policy) else fast_parts(candidates.allows),
    )


def _keeps_its_state_like(settings: Settings, launch: Settings) -> bool:
    return settings.zero == launch.zero and settings.streamed_layers == launch.streamed_layers
