"""Training with a recipe as it was measured, and saying where that cannot be done."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import asdict, replace

from swiftguard import frameworks
from swiftguard.core import Command, Job, UserError
from swiftguard.frameworks import overrides
from swiftguard.frameworks.command.invocation import PLACING_VARIABLE, SHAPING_VARIABLE
from swiftguard.frameworks.command.topology import Topology
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.run import hooks
from swiftguard.run.locating import in_folder
from swiftguard.runtime import PLAN_FILE
from swiftguard.side_files.plans import other_files, plans_in
from swiftguard.side_files.python_path import hooks_in
from swiftguard.store import migrate
from swiftguard.store.files import as_they_run, text_of, write_side_files
from swiftguard.store.recipe import Recipe
from swiftguard.store.secrets import MASK
from swiftguard.supervise import Machine


def prepare(recipe: Recipe, workdir: str | None, console: Console) -> tuple[Command, dict[str, str]]:
    """The recipe's command, with its side files written, and the environment to run it in."""
    command = replace(recipe.command, files=as_they_run(recipe.command.files))
    if workdir is None and not os.path.isdir(command.cwd):
        console.warn(f"the recipe's workdir {command.cwd} is not here, so it runs in this folder")
        workdir = "."
    edited = _edited_side_files(recipe.command)
    command = in_folder(command, os.path.abspath(workdir or command.cwd), console)
    console.say(f"training in {command.cwd}")
    overrides.check_reachable(command)
    write_side_files(command.files)
    environ = _environment(recipe, console)
    if hooks_in(command.files) and environ.get("PYTHONPATH"):
        folders = dict.fromkeys(f"{command.env.get('PYTHONPATH', '')}:{environ['PYTHONPATH']}".strip(":").split(":"))
        command = replace(command, env={**command.env, "PYTHONPATH": ":".join(folders)})
    if job := _job_of(command, environ, Machine().gpu_count):
        _check_ranks(recipe, job)
    for warning in (*edited, *_stated_otherwise(recipe, job), *_missing_secrets(recipe, environ)):
        console.warn(warning)
    return command, environ


def edits_without_effect(recipe: Recipe) -> list[str]:
    """Read apart from this machine, for an export."""
    job = None
    with contextlib.suppress(UserError):  # the export names a broken config, if it needs it
        job = _job_of(recipe.command, {}, None, recipe.document["versions"])
    return [*_edited_side_files(recipe.command), *_stated_otherwise(recipe, job)]


def _environment(recipe: Recipe, console: Console) -> dict[str, str]:
    environ, own = hooks.own_environment(), recipe.command.env
    for name, value in list(environ.items()):
        if not SHAPING_VARIABLE.fullmatch(name) or own.get(name) == value:
            continue
        if name in own:
            console.warn(f"the exported {name}={value} is not used: the recipe's `env` sets it to {own[name]!r}")
        elif recipe.is_measured and not PLACING_VARIABLE.fullmatch(name):
            del environ[name]
            console.warn(
                f"the exported {name}={value} is not used: the recipe was measured without it. "
                "To use it, add it to the recipe's `env`."
            )
    return environ


def _job_of(
    command: Command, environ: Mapping[str, str], gpus: int | None, versions: Mapping[str, str] | None = None
) -> Job | None:
    """None if the command does not say how it trains. What a side file sets in a script's Trainer counts as flags."""
    training = frameworks.read(overrides.as_flags(migrate.described(command)), environ, gpus, versions=versions)
    return training.job if training and (training.job.started_outside or not training.job.unsearchable) else None


def _check_ranks(recipe: Recipe, job: Job) -> None:
    measured, settings = recipe.document.get("effective_batch"), recipe.section("settings")
    batch, accumulation = settings.get("batch_size"), settings.get("grad_accum")
    if not (isinstance(measured, int) and isinstance(batch, int) and isinstance(accumulation, int)):
        return
    may_start_its_own = job.origins.get("world_size") == Topology().origin and recipe.document.get("world_size") != 1
    here = batch * accumulation * job.data_parallel
    if measured not in (here, job.effective_batch) and not may_start_its_own:
        raise UserError(
            f"the recipe has an effective batch of {measured}, but here its settings would give {here}: {batch} × "
            f"{accumulation} on each of {job.data_parallel} device(s). Give it as many as it was measured on, as with "
            f"CUDA_VISIBLE_DEVICES, or accept the change by writing `effective_batch: {here}` in the recipe."
        )


def _edited_side_files(command: Command) -> list[str]:
    warnings = []
    others = other_files(command.files)
    for name in (name for name, text in command.files.items() if text_of(name) not in (None, text)):
        if name in others:
            warnings.append(
                f"the side file {name} differs from its text in the recipe, and the file is what runs. "
                "Delete it to have it written from the recipe."
            )
        elif name.endswith(PLAN_FILE):
            warnings.append(f"{name} differs from the recipe's `plan`, which is what runs: make any change there.")
    return warnings


def _stated_otherwise(recipe: Recipe, job: Job | None) -> list[str]:
    if job is None:
        return []
    warnings = []
    settings, original = recipe.section("settings"), recipe.section("original")
    steps = [plan.step for plan in plans_in(migrate.described(recipe.command).files).values()]
    in_pieces = dict.fromkeys(("batch_size", "grad_accum"), any(step.budget for step in steps))
    in_pieces["eval_batch_size"] = any(step.eval_rows for step in steps)
    for knob, runs in asdict(job.settings).items():
        stated = settings.get(knob, runs)
        # Where the command is silent, the trainer may have chosen another value than its documented default.
        is_assumed = job.origins.get(knob, "default").startswith(("default", "unknown"))
        if stated != runs and not in_pieces.get(knob) and not (is_assumed and stated == original.get(knob)):
            warnings.append(
                f"the recipe's `settings` say {knob} {wording.value(stated)}, but its command gives "
                f"{wording.value(runs)}. The command is what runs: make any change there."
            )
    return warnings


def _missing_secrets(recipe: Recipe, environ: Mapping[str, str]) -> list[str]:
    command, warnings = recipe.command, []
    if missing := [name for name in recipe.omitted_secrets if name not in environ]:
        warnings.append(f"the recipe leaves out these secrets, and runs without them: {', '.join(missing)}")
    if any(MASK in word for word in (*command.argv, *command.env.values())):
        warnings.append("a word of the recipe's command was masked when it was stored. Type it in again.")
    return warnings
