"""What a launch is to be: its command, and what the probe is to do in it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from swiftguard.core import SHORT_TRIAL_STEPS, Command, Mode, Policy, Trial
from swiftguard.frameworks import TrainingCommand, TrialRun
from swiftguard.knobs import Settings
from swiftguard.probe.protocol import Hooks, Rehearse, Resume
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.hooks import with_gpu_limit
from swiftguard.run.resolved import ResolvedJob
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


def launch_spec(
    training: TrainingCommand,
    resolved: ResolvedJob,
    policy: Policy,
    folder: RunFolder,
    number: int,
    trial: Trial,
    resume: Checkpoint | None,
    has_evaluated: bool,
) -> LaunchSpec:
    job, original, is_script = resolved.job, resolved.original, training.framework.is_script
    settings = trial.work.launch if trial.work else trial.settings
    purpose = Purpose.REHEARSE if trial.work else Purpose.TRAIN if trial.mode is Mode.REAL else Purpose.SHORT_TRIAL
    scratch, index = folder.scratch(number), folder.tokenised_index(settings)
    hooks = Hooks(channel=str(scratch / "channel"))
    if purpose is Purpose.TRAIN:
        flag = resume.path if resume and resume.owner is None else None
        command = training.render(settings, folder.side_files, original=original, resume=flag)
        # A script may ignore a flag, so what its Trainer really got is checked before any step is taken.
        if not is_script or (job.versions and "transformers" not in job.versions):
            hooks = Hooks(tokenised_index=str(index) if index.exists() else None)
        elif resume is not None:
            hooks = replace(hooks, resume=Resume(str(resume.path), resume.owner, job.resume_from))
    else:
        run = TrialRun(scratch / "output", SHORT_TRIAL_STEPS, not policy.train if trial.work else trial.evaluate)
        command = training.render(settings, folder.side_files, original=original, trial=run)
        if is_script:
            arguments = _trial_arguments(run.output_dir, purpose)
            hooks = replace(hooks, trial_arguments=arguments, stop_if_only_evaluating=policy.train and number == 1)
        else:
            hooks = replace(hooks, tokenised_index=str(index))
    if purpose is Purpose.REHEARSE:
        steps, length = min(SHORT_TRIAL_STEPS, job.max_steps or SHORT_TRIAL_STEPS), settings.max_length
        evaluates = job.evaluates or has_evaluated
        config = Rehearse(
            job.on_cpu, evaluates, job.max_steps, steps, policy.min_length, length or job.model_max_length
        )
        hooks = replace(hooks, rehearse=config)
        trial = replace(trial, evaluate=not policy.train)
    hooks = with_gpu_limit(hooks, None if job.on_cpu else policy.memory_limit, scratch)
    by_flags = training.splits_by_flags(settings, original)
    return LaunchSpec(number, trial, purpose, settings, resolved, by_flags, command, hooks)


def _trial_arguments(output_dir: Path, purpose: Purpose) -> dict[str, object]:
    steps = {"max_steps": SHORT_TRIAL_STEPS} if purpose is Purpose.SHORT_TRIAL else {}
    return {"output_dir": str(output_dir), "logging_dir": str(output_dir), **_NO_TRACES, **steps}
