"""The one planner: which source of evidence to ask next, and when to stop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from swiftguard.core import Job, Kind, Mode, Outcome, Policy, Status, Trial, Verdict
from swiftguard.knobs import DATA_KNOBS, KNOBS, Settings
from swiftguard.search.candidates import Candidates
from swiftguard.search.history import History, is_searchable, launched_with, original_settings, rejects_expandable
from swiftguard.search.memory.forecast import Forecast
from swiftguard.search.memory.fragmentation import with_allocator_settled
from swiftguard.search.strategies.bisection import Bisection, failed_late, uncounted_loss
from swiftguard.search.strategies.least_memory import no_fit
from swiftguard.search.strategies.rehearsal import Rehearsal

_MOST_MEASUREMENTS = 200


def plan(job: Job, policy: Policy, outcomes: Sequence[Outcome]) -> Trial | Verdict:
    """After a verdict of FITS the caller runs those settings for real, and asks again with that outcome."""
    history = History(job, policy, outcomes)
    step = _ending(history) or _within_budget(history, _search(history))
    if isinstance(step, Verdict) and step.status in (Status.FITS, Status.CANNOT_RESUME):
        return with_allocator_settled(history, step)
    return step


def is_rejected(job: Job, earlier: Sequence[Outcome], outcome: Outcome) -> bool:
    """Whether a trial's error may come from what every trial changes: the output folder, the steps, the probe."""
    failure = outcome.failure
    if outcome.trial.mode is Mode.REAL or failure is None or failure.kind is not Kind.OTHER_ERROR:
        return False
    if rejects_expandable(job, outcome):
        return False
    trials = (o for o in earlier if o.trial.mode is not Mode.REAL and o.launch < outcome.launch)
    trials_work = any(trial.passed or is_searchable(job, trial.failure) for trial in trials)
    return not trials_work or launched_with(outcome).trains_like(original_settings(job, earlier))


def _ending(history: History) -> Verdict | None:
    if not history.outcomes:
        return None
    last = history.outcomes[-1]
    settings, is_real = last.trial.settings, last.trial.mode is Mode.REAL
    if history.ignored_knobs(last):
        return None
    if is_real and last.passed:
        return Verdict(
            Status.FINISHED,
            settings,
            "full-run",
            last.peak,
            last.limit,
            loss=uncounted_loss(settings, history.original),
        )
    failure = last.failure
    if failure is None or last.rejected:
        return None
    if history.job.unsearchable:
        return Verdict(Status.FAILED, settings, failure=failure)
    if is_searchable(history.job, failure):
        return None
    # Settings that swiftguard chose are to blame only if nothing has shown that they work.
    proven = any(mode is not Mode.SURVEY for mode in _modes_passed(history, settings))
    trained = is_real and (proven or (last.step or 0) > _resumed_step(history.outcomes[:-1]))
    from_outside = failure.killed and not settings.offload
    if (
        launched_with(last) == history.original
        or trained
        or from_outside
        or failure.held_by_others
        or history.launches == 1
    ):
        return Verdict(Status.FAILED, settings, failure=failure)
    return None


def _modes_passed(history: History, settings: Settings) -> list[Mode]:
    return [outcome.trial.mode for outcome in history.valid if outcome.passed and outcome.trial.settings == settings]


def _resumed_step(outcomes: Sequence[Outcome]) -> int:
    return next((outcome.checkpoint for outcome in reversed(outcomes) if outcome.checkpoint), 0)


def _search(history: History) -> Trial | Verdict:
    job, policy = history.job, history.policy
    real_runs = [outcome for outcome in history.valid if outcome.trial.mode is Mode.REAL]
    # What a script that builds its own arguments does before its Trainer is unknown, so it first runs as typed.
    # So does one that may only evaluate, since a trial of it would be the whole work.
    typed_first = job.set_in_code or job.may_not_train
    rehearse_first = policy.rehearse and (not typed_first or not policy.train or bool(real_runs))
    if job.unsearchable or (policy.train and not history.outcomes and not (rehearse_first and _can_rehearse(history))):
        return Trial(Mode.REAL, job.settings, "as typed")
    if job.set_in_code and real_runs and real_runs[0].resolved is None:
        return Verdict(Status.FAILED, job.settings, failure=real_runs[0].failure)
    checkpointed = [outcome for outcome in real_runs if outcome.checkpoint is not None]
    if checkpointed or job.resume_from:
        return _resuming(
            history, checkpointed[-1].trial.settings if checkpointed else history.original, bool(checkpointed)
        )
    if rehearse_first and _can_rehearse(history) and (not real_runs or typed_first) and len(real_runs) < 2:
        return Rehearsal(history).plan()
    return _bisect(history, history.candidates, _base(history, real_runs))


def _base(history: History, real_runs: list[Outcome]) -> Settings:
    """The typed settings, or those that a trial or a remembered recipe had already put in their place."""
    proven = (o.trial.settings for o in reversed(real_runs) if Mode.CONFIRM in _modes_passed(history, o.trial.settings))
    first = history.valid[0].trial if history.valid else None
    return next(proven, first.settings if first and first.mode is Mode.REAL else history.original)


def _trials_are_useless(history: History) -> bool:
    """Whether only a real run can tell what fits."""
    outcomes = history.outcomes
    # A real run of the same settings that fails too clears the trial of the blame.
    rejected = any(outcome.rejected and not history.failed_otherwise(outcome.trial.settings) for outcome in outcomes)
    fails_in_a_later_training = any(outcome.training > 1 for outcome, _ in history.ooms)  # a trial ends at the first
    has_run = any(outcome.trial.mode is Mode.REAL for outcome in outcomes)
    only_evaluates = history.job.may_not_train and has_run and not any(outcome.resolved for outcome in outcomes)
    return rejected or fails_in_a_later_training or only_evaluates


def _can_rehearse(history: History) -> bool:
    gave_up = _trials_are_useless(history) or any(outcome.unprobed for outcome in history.outcomes)
    measurements = sum(
        outcome.trial.mode is not Mode.TIMING for outcome in history.outcomes
    )  # timings have their own bound
    return not (history.job.unrehearsable or gave_up or measurements > _MOST_MEASUREMENTS)


def _bisect(history: History, candidates: Candidates, base: Settings) -> Trial | Verdict:
    policy = history.policy
    only_real_runs = _trials_are_useless(history)
    if only_real_runs and not policy.train:
        return Verdict(Status.FAILED, history.original, failure=history.outcomes[-1].failure)
    if policy.train and not history.known_to_oom(base) and not history.failed_otherwise(base):
        return Trial(Mode.REAL, base, "as typed")
    is_real = policy.train and (only_real_runs or failed_late(history))
    bisection = Bisection(history, candidates, base, Mode.REAL if is_real else Mode.SHORT)
    found = bisection.lossless()
    if found is None and _can_rehearse(history) and _data_may_help(history, candidates, base):
        # Only the probe can count what a lower cap loses, and find the least loss.
        step = Rehearsal(history).plan()
        if not (
            isinstance(step, Verdict) and step.status is Status.FITS and history.known_to_oom(step.settings or base)
        ):
            return step
    found = found or bisection.lossy()
    if found is None and _can_rehearse(history):
        return no_fit(Forecast(history))
    if found is None:
        return Verdict(Status.NO_FIT, limit=history.limit, failure=history.last_oom)
    return found if isinstance(found, Trial) else bisection.verdict(found)


def _data_may_help(history: History, candidates: Candidates, base: Settings) -> bool:
    floors: dict[str, Any] = dict.fromkeys(DATA_KNOBS, 1)
    least_data = replace(candidates.leanest(base), **floors)
    return any(map(candidates.allows, DATA_KNOBS)) and not history.known_to_oom(least_data)


def _resuming(history: History, base: Settings, has_trained: bool) -> Trial | Verdict:
    """From a checkpoint, this run's or one that the user typed, only some knobs may change."""
    frozen = {name for name, knob in KNOBS.items() if not knob.survives_resume}
    frozen |= {"batch_size", "grad_accum"} if history.job.order_follows_batch else set()
    candidates = replace(history.candidates, frozen=history.candidates.frozen | frozen)
    if not has_trained:
        history.candidates = candidates
        untried = not any(outcome.trial.mode is Mode.REAL for outcome in history.valid)
        rehearsing = untried and history.policy.rehearse and _can_rehearse(history)
        return Rehearsal(history).plan() if rehearsing else _bisect(history, candidates, base)
    found = Bisection(history, candidates, base, Mode.REAL).lossless()
    if isinstance(found, Trial):
        return found
    if _trials_are_useless(history):
        return Verdict(Status.NO_FIT, limit=history.limit, failure=history.last_oom)
    searching = History(history.job, replace(history.policy, train=False), history.recorded)
    # A short trial would end before the step that failed, so the probe is asked where there is one.
    step = Rehearsal(searching).plan() if _can_rehearse(history) else _bisect(searching, searching.candidates, base)
    return (
        replace(step, status=Status.CANNOT_RESUME) if isinstance(step, Verdict) and step.status is Status.FITS else step
    )


def _within_budget(history: History, step: Trial | Verdict) -> Trial | Verdict:
    if isinstance(step, Verdict):
        return step
    last = history.outcomes[-1:]
    same_launch = step.work is not None and any(o.passed and launched_with(o) == step.work.launch for o in last)
    if same_launch or history.trials_left > 0 or (step.mode is Mode.REAL and history.trials_left == 0):
        return step
    untrained = not any(outcome.checkpoint for outcome in history.outcomes)
    lossless = step.settings.data_limits == history.original.data_limits
    if history.policy.train and history.trials_left == 0 and step.mode is Mode.SHORT and untrained and lossless:
        return replace(step, mode=Mode.REAL)  # the run that finishes is not a trial
    return Verdict(Status.OUT_OF_TRIALS, step.settings, limit=history.limit, failure=history.last_oom)
