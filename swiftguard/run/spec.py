"""What a launch is to be: its command, and what the probe is to do in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from swiftguard.core import SHORT_TRIAL_STEPS, Command, Mode, Policy, Trial, Verdict
from swiftguard.frameworks import TrainingCommand, TrialRun
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.hooks import with_gpu_limit
from swiftguard.run.resolved import ResolvedJob
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.plan import Budget, Plan
from swiftguard.runtime.shared.protocol import Guard, Hooks, Rehearse, Resume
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
        hooks = Hooks(rehearse=config, guard=self._guard(number, started, Plan(training=self.resolved.training or 1)))
        return self._spec(number, trial, Purpose.TRAIN, settings, command, hooks)

    def real(self, number: int, trial: Trial, proof: Verdict | None, resume: Checkpoint | None) -> LaunchSpec:
        budget, saves_above = (proof.budget, proof.saves_above) if proof else (None, {})
        resolved, job, side_files = self.resolved, self.resolved.job, self.folder.side_files
        wanted = wanted_plan(trial.plan, saves_above, trial.settings)
        budget = wanted.budget or budget
        settings = self._with_the_typed_batch(trial.settings, budget)
        flag = resume.path if resume and resume.owner is None else None
        command = standing_alone(self.training, resolved, settings, side_files, wanted, flag)
        started, plan = _by_flags_and_by_plan(resolved, settings, wanted)
        if started.split == resolved.original.split and resolved.weighting:
            by_rows = Budget(rows=trial.settings.batch_size) if started.split != trial.settings.split else None
            plan = replace(plan, weighting=resolved.weighting, budget=budget or by_rows)
        switched = {name: new for name, (_, new) in settings.changes_from(resolved.original).items()}
        guard = self._guard(number, trial.settings, plan.with_switches(switched))
        hooks = Hooks(guard=guard, resume=Resume(str(resume.path), resume.owner, job.resume_from) if resume else None)
        if job.resumes_by_itself and not (resume or job.resume_from):  # what it would find is of no use
            hooks = replace(hooks, resume=Resume("", None, None))
        return self._spec(number, trial, Purpose.TRAIN, started, command, hooks)

    def _with_the_typed_batch(self, settings: Settings, budget: Budget | None) -> Settings:
        """It stays wherever the guard can make its pieces fit. Only heavy batches then pay, and each is checked."""
        typed = self.resolved.original.batch_size
        can_stand_in = settings.batch_size < typed or (budget and budget.regroups)
        return settings.with_batch(typed) if self.resolved.weighting and can_stand_in else settings

    def _guard(self, number: int, settings: Settings, plan: Plan) -> Guard | None:
        resolved = self.resolved
        if why_unguarded(resolved.job, self.policy):
            return None
        allows = Candidates(self.training.job, self.policy).allows  # the check has the last word in the probe
        savers = tuple(knobs for knobs in settings.switches_in_a_step(on_cuda=resolved.job.on_cuda) if allows(*knobs))
        check = None if resolved.is_remembered else resolved.check
        may_split = allows("batch_size", "grad_accum") and not (check and check.why_whole)
        guard = Guard(may_split, allows("eval_batch_size"), savers, str(self.folder.saved(number)), check, plan)
        return replace(guard, rehearses_rollouts=self.policy.rehearse, packs_rollouts=allows("packing"))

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
        if purpose is Purpose.TRAIN and not job.unsearchable:  # so that no change is made before a Trainer has been met
            hooks = replace(hooks, carried=str(self.folder.carried))
            hooks = replace(hooks, notice=None if job.why_not_resumed else str(scratch / "sigterm"))
        if is_checked or hooks != Hooks():
            hooks = replace(hooks, channel=str(scratch / "channel"))
        index = self.folder.tokenised_index(settings)
        if not is_script and (trial.mode is not Mode.REAL or index.exists()):
            hooks = replace(hooks, tokenised_index=str(index))
        hooks = with_gpu_limit(hooks, None if job.on_cpu else self.policy.memory_limit, scratch)
        by_flags = self.training.splits_by_flags(settings, self.resolved.original)
        return LaunchSpec(number, trial, purpose, settings, self.resolved, by_flags, command, hooks)


def wanted_plan(fast: Plan | None, saves_above: Mapping[str, int], settings: Settings) -> Plan:
    """What a search has found beyond its settings."""
    above = {name: tokens for name, tokens in saves_above.items() if getattr(settings, name)}
    return (fast or Plan()).over(Plan(savers=above))


def standing_alone(
    training: TrainingCommand,
    resolved: ResolvedJob,
    settings: Settings,
    side_dir: Path,
    wanted: Plan,
    resume: Path | None = None,
    *,
    anew: bool = False,
) -> Command:
    """The command that trains with these settings, and needs no swiftguard for it."""
    flagged, plan = _by_flags_and_by_plan(resolved, settings, wanted)
    return training.render(flagged, side_dir, original=resolved.original, resume=resume, plan=plan, anew=anew)


def as_flags(resolved: ResolvedJob, settings: Settings) -> Settings:
    """What the trainer's own arguments are to say. The rest is the plan's."""
    return _by_flags_and_by_plan(resolved, settings, Plan())[0]


def _by_flags_and_by_plan(resolved: ResolvedJob, settings: Settings, wanted: Plan) -> tuple[Settings, Plan]:
    """A batch changes by its flag only where that is the same training. An evaluation is a mean of means."""
    original = resolved.original
    plan = replace(wanted, training=resolved.training or 1)
    if settings.split != original.split and not resolved.by_flags:
        if resolved.weighting:
            plan = replace(plan, budget=plan.budget or Budget(rows=settings.batch_size))
        settings = settings.with_batch(original.batch_size)
    if plan.budget:
        plan = replace(
            plan, weighting=resolved.weighting, keeps_width=bool(resolved.check and resolved.check.keeps_width)
        )
    if settings.eval_batch_size < original.eval_batch_size and resolved.evaluates_in_pieces:
        plan = replace(plan, eval_rows=settings.eval_batch_size)
        settings = replace(settings, eval_batch_size=original.eval_batch_size)
    if settings.checkpointing > original.checkpointing and resolved.check and resolved.check.moves_buffers:
        plan = replace(plan, checkpointing=True)
    return settings, plan


def _trial_arguments(output_dir: Path, purpose: Purpose) -> dict[str, object]:
    steps = {"max_steps": SHORT_TRIAL_STEPS} if purpose is Purpose.SHORT_TRIAL else {}
    return {"output_dir": str(output_dir), "logging_dir": str(output_dir), **_NO_TRACES, **steps}
