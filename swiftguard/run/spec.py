"""What a launch is to be: its command, and what the probe is to do in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from pathlib import Path

from swiftguard.core import SHORT_TRIAL_STEPS, Command, Mode, Policy, Trial, Verdict
from swiftguard.frameworks import SaverUse, TrainingCommand, TrialRun
from swiftguard.knobs import KNOBS, SAVERS, Settings
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.hooks import with_gpu_limit
from swiftguard.run.resolved import ResolvedJob
from swiftguard.runtime.protocol import Budget, Guard, Hooks, Rehearse, Resume
from swiftguard.search import why_unguarded
from swiftguard.search.candidates import Candidates
from swiftguard.store.runs import RunFolder

# What a trial imposes on a script, whatever that sets in its code.
_NO_TRACES = {"report_to": [], "push_to_hub": False, "save_strategy": "no", "load_best_model_at_end": False}


class Purpose(Enum):
    REHEARSE = "rehearsal"
    SHORT_TRIAL = "short trial"
    TRAIN = "training"


@dataclass(frozen=True)
class LaunchSpec:
    number: int
    trial: Trial
    purpose: Purpose
    settings: Settings  # that it starts with
    resolved: ResolvedJob
    splits_by_flags: bool
    command: Command
    hooks: Hooks


@dataclass(frozen=True)
class Specs:
    """Makes the specs of one run's launches, from what is known so far."""

    training: TrainingCommand
    resolved: ResolvedJob
    policy: Policy
    folder: RunFolder

    def trial(self, number: int, trial: Trial, has_evaluated: bool) -> LaunchSpec:
        """A launch that is thrown away."""
        settings, scratch = trial.launch, self.folder.scratch(number)
        purpose = Purpose.REHEARSE if trial.work else Purpose.SHORT_TRIAL
        trial = replace(trial, evaluate=not self.policy.train) if trial.work else trial
        run = TrialRun(scratch / "output", SHORT_TRIAL_STEPS, trial.evaluate)
        command = self.training.render(settings, self.folder.side_files, original=self.resolved.original, trial=run)
        hooks = Hooks(is_trial=True, rehearse=self._rehearse(settings, has_evaluated) if trial.work else None)
        if self.training.framework.is_script:
            arguments, is_first = _trial_arguments(run.output_dir, purpose), self.policy.train and number == 1
            hooks = replace(hooks, trial_arguments=arguments, stop_if_only_evaluating=is_first)
        return self._spec(number, trial, purpose, settings, command, hooks)

    def in_place(self, number: int, trial: Trial, has_evaluated: bool) -> LaunchSpec:
        """The real launch, which first rehearses."""
        assert trial.work is not None
        job, settings = self.resolved.job, trial.work.launch
        # Until the probe has attached, the first launch may turn out to be the whole run, and must be as typed.
        turns_allocator = number == 1 and settings.expandable_segments > job.settings.expandable_segments
        started = settings.with_allocator_of(job.settings) if turns_allocator else settings
        command = self.training.render(started, self.folder.side_files, original=self.resolved.original)
        config = replace(
            self._rehearse(settings, has_evaluated),
            trial_steps=0,
            only_in_place=job.first_runs_as_typed,
            turns_allocator=turns_allocator,
        )
        hooks = Hooks(rehearse=config, guard=self._guard(number, started, None))
        return self._spec(number, trial, Purpose.TRAIN, settings, command, hooks)

    def real(self, number: int, trial: Trial, proof: Verdict | None, resume: Checkpoint | None) -> LaunchSpec:
        budget, saves_above = (proof.budget, proof.saves_above) if proof else (None, {})
        job, settings, side_files = self.resolved.job, self.started_with(trial.settings, budget), self.folder.side_files
        flag = resume.path if resume and resume.owner is None else None
        command = standing_alone(self.training, self.resolved, settings, side_files, saves_above, flag)
        if not self.resolved.by_flags:
            settings = settings.with_batch(self.resolved.original.batch_size)
        if settings.split != trial.settings.split:
            budget = budget or Budget(rows=trial.settings.batch_size)
        guard = self._guard(number, trial.settings, budget if settings.split == self.resolved.original.split else None)
        guard = guard and replace(guard, saves_above=saves_above)
        hooks = Hooks(guard=guard, resume=Resume(str(resume.path), resume.owner, job.resume_from) if resume else None)
        if job.resumes_by_itself and not (resume or job.resume_from):  # what it would find is of no use
            hooks = replace(hooks, resume=Resume("", None, None))
        return self._spec(number, trial, Purpose.TRAIN, settings, command, hooks)

    def started_with(self, settings: Settings, budget: Budget | None) -> Settings:
        """The typed batch stays wherever the guard can make its pieces fit. Only heavy batches then pay."""
        resolved, typed = self.resolved, self.resolved.original.batch_size
        if not resolved.weighting or why_unguarded(resolved.job, self.policy):
            return settings
        can_stand_in = budget.regroups or settings.batch_size < typed if budget else not resolved.by_flags
        return settings.with_batch(typed) if can_stand_in else settings

    def _guard(self, number: int, settings: Settings, budget: Budget | None) -> Guard | None:
        resolved = self.resolved
        if why_unguarded(resolved.job, self.policy):
            return None
        allows = Candidates(self.training.job, self.policy).allows  # the check has the last word in the probe
        names = (name for name in KNOBS if name in SAVERS or name == "checkpointing")
        changes = (settings.switched_on(name).changes_from(settings) for name in names)
        switches = [{name: new for name, (_, new) in change.items()} for change in changes]
        allocator = {"expandable_segments": True} if resolved.job.on_cuda and not settings.expandable_segments else {}
        savers = tuple(knobs for knobs in (allocator, *switches) if knobs and allows(*knobs))
        may_split = allows("batch_size", "grad_accum"), allows("eval_batch_size")
        return Guard(*may_split, savers, str(self.folder.saved(number)), resolved.check, budget, resolved.training or 1)

    def _rehearse(self, settings: Settings, has_evaluated: bool) -> Rehearse:
        job = self.resolved.job
        steps, length = min(SHORT_TRIAL_STEPS, job.max_steps or SHORT_TRIAL_STEPS), settings.max_length
        evaluates = job.evaluates or has_evaluated
        return Rehearse(
            job.on_cpu, evaluates, job.max_steps, steps, self.policy.min_length, length or job.model_max_length
        )

    def _spec(
        self, number: int, trial: Trial, purpose: Purpose, settings: Settings, command: Command, hooks: Hooks
    ) -> LaunchSpec:
        job, scratch, is_script = self.resolved.job, self.folder.scratch(number), self.training.framework.is_script
        # A script may ignore a flag, so what its Trainer really got is checked before any step is taken.
        is_checked = is_script and (not job.versions or "transformers" in job.versions)
        if is_checked or hooks != Hooks():
            hooks = replace(hooks, channel=str(scratch / "channel"))
        index = self.folder.tokenised_index(settings)
        if not is_script and (trial.mode is not Mode.REAL or index.exists()):
            hooks = replace(hooks, tokenised_index=str(index))
        hooks = with_gpu_limit(hooks, None if job.on_cpu else self.policy.memory_limit, scratch)
        by_flags = self.training.splits_by_flags(settings, self.resolved.original)
        return LaunchSpec(number, trial, purpose, settings, self.resolved, by_flags, command, hooks)


def standing_alone(
    training: TrainingCommand,
    resolved: ResolvedJob,
    settings: Settings,
    side_dir: Path,
    saves_above: Mapping[str, int],
    resume: Path | None = None,
) -> Command:
    """The command that trains with these settings, and needs no swiftguard for it."""
    original, savers = resolved.original, SaverUse(saves_above, resolved.training or 1)
    render = partial(training.render, side_dir=side_dir, original=original, resume=resume, savers=savers)
    if resolved.by_flags or not resolved.weighting or settings.split == original.split:
        return render(settings)
    command = render(settings.with_batch(original.batch_size))
    sizes = {"rows": settings.batch_size, "of": original.batch_size}
    return training.in_pieces(command, side_dir, **sizes, weighting=resolved.weighting, training=resolved.training or 1)


def _trial_arguments(output_dir: Path, purpose: Purpose) -> dict[str, object]:
    steps = {"max_steps": SHORT_TRIAL_STEPS} if purpose is Purpose.SHORT_TRIAL else {}
    return {"output_dir": str(output_dir), "logging_dir": str(output_dir), **_NO_TRACES, **steps}
