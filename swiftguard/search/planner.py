"""The search over launches: which strategy to ask next, and when to stop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from swiftguard.core import DataLoss, Job, Kind, Mode, Outcome, Phase, Policy, Status, Trial, Verdict
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.search.guarding import why_throwaway
from swiftguard.search.history import History, is_searchable, original_settings, rejects_expandable
from swiftguard.search.strategies.bisection import bisect
from swiftguard.search.strategies.rehearsal import Rehearsal
from swiftguard.search.strategies.resume import again, resume


def plan(job: Job, policy: Policy, outcomes: Sequence[Outcome]) -> Trial | Verdict:
    """After a verdict of FITS the caller runs those settings for real, and asks again with that outcome."""
    history = History(job, policy, outcomes)
    return _ending(history) or _within_budget(history, _search(history))


def is_rejected(job: Job, earlier: Sequence[Outcome], outcome: Outcome) -> bool:
    """Whether a trial's error may come from what every trial changes: the output folder, the steps, the probe."""
    failure = outcome.failure
    if outcome.trial.mode is Mode.REAL or failure is None or failure.kind is not Kind.OTHER_ERROR:
        return False
    if rejects_expandable(job, outcome):
        return False
    trials = (o for o in earlier if o.trial.mode not in (Mode.REAL, Mode.RESCUE) and o.launch < outcome.launch)
    trials_work = any(trial.passed or is_searchable(job, trial.failure) for trial in trials)
    return not trials_work or outcome.trial.launch.trains_like(original_settings(job, earlier))


def _ending(history: History) -> Verdict | None:
    if not history.outcomes:
        return None
    last = history.outcomes[-1]
    settings, is_real = last.trial.settings, last.trial.mode is Mode.REAL
    if history.ignored_knobs(last):
        return None
    if is_real and last.passed:
        return _finished(history.job, last, history.loss_of(settings))
    failure = last.failure
    if failure is None or last.rejected or (is_searchable(history.job, failure) and not history.job.unsearchable):
        return None
    # Settings that swiftguard chose are to blame only if nothing has shown that they work.
    resumed_at = next((outcome.checkpoint for outcome in reversed(history.outcomes[:-1]) if outcome.checkpoint), 0)
    trained = is_real and (history.passes(settings).keys() - {Mode.SURVEY, Mode.PLAN} or (last.step or 0) > resumed_at)
    as_typed = history.job.unsearchable or last.trial.launch == history.original or history.launches == 1
    from_outside = failure.held_by_others or (failure.killed and not settings.offload)
    return Verdict(Status.FAILED, settings, failure=failure) if trained or as_typed or from_outside else None


def _finished(job: Job, run: Outcome, loss: DataLoss) -> Verdict:
    """`full-run` is only for settings that ran as they stand."""
    verdict = Verdict(Status.FINISHED, run.trial.settings, "full-run", run.peak, run.limit, loss=loss)
    verdict = replace(verdict, tally=run.tally, saves_above=run.saves_above, plan=run.trial.plan, pace=run.pace)
    if run.settled is None and not (run.tally and run.tally.split):
        return verdict
    # Every batch has passed in pieces that were at least as heavy, but a first piece meets no gradients.
    evidence = "first-steps" if job.trains_all_weights else "worst-case"
    peak = None if run.settled else run.peak
    return replace(verdict, settings=run.settled or verdict.settings, evidence=evidence, peak=peak)


def _search(history: History) -> Trial | Verdict:
    job, policy, real_runs = history.job, history.policy, history.real_runs
    typed_first = job.first_runs_as_typed
    must_wait = typed_first and policy.train and not real_runs and why_throwaway(job, policy)
    rehearse_first = policy.rehearse and history.can_rehearse and not must_wait
    if job.unsearchable or (policy.train and not history.outcomes and not rehearse_first):
        return Trial(Mode.REAL, job.settings, "as typed")
    if job.set_in_code and real_runs and real_runs[0].resolved is None and not _may_stream(history):
        return Verdict(Status.FAILED, job.settings, failure=real_runs[0].failure)
    if trial := again(history):
        return trial
    if job.resume_from or any(outcome.checkpoint is not None for outcome in real_runs):
        return resume(history)
    if rehearse_first and (not real_runs or typed_first) and len(real_runs) < 2:
        return Rehearsal(history).plan()
    return bisect(history, _base(history))


def _may_stream(history: History) -> bool:
    """Whether a script that ran out before it had a Trainer may get one so, which is to show its arguments."""
    first, *later = history.real_runs
    is_at_load = first.failure is not None and first.failure.phase is Phase.LOAD
    may_ask = not later and history.policy.rehearse and history.can_rehearse and not history.job.why_throwaway
    is_known = any(outcome.resolved for outcome in history.valid)
    return is_at_load and history.candidates.allows("streamed_layers") and (may_ask or is_known)


def _base(history: History) -> Settings:
    """The typed settings, or those that a trial or a remembered recipe had already put in their place."""
    proven = (o.trial.settings for o in reversed(history.real_runs) if Mode.CONFIRM in history.passes(o.trial.settings))
    first = history.valid[0].trial if history.valid else None
    return next(proven, first.settings if first and first.mode is Mode.REAL else history.original)


def _within_budget(history: History, step: Trial | Verdict) -> Trial | Verdict:
    if isinstance(step, Verdict) or history.is_affordable(step):
        return step
    untrained = not any(outcome.checkpoint for outcome in history.outcomes)
    may_train = history.policy.train and step.mode is Mode.SHORT and untrained and not history.loses_data(step.settings)
    if history.trials_left == 0 and (step.mode is Mode.REAL or may_train):
        return replace(step, mode=Mode.REAL)  # the run that finishes is not a trial
    return history.giving_up(Status.OUT_OF_TRIALS, step.settings)
