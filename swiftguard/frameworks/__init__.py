"""Command ⇄ Job: what a training command means, and the same command with other settings."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from functools import partial

from swiftguard.core import Command, Job, UserError
from swiftguard.frameworks import axolotl, hf_trainer, llama_factory, megatron, ms_swift, trl
from swiftguard.frameworks.command import program_kind
from swiftguard.frameworks.command.installation import installed_versions
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import LAUNCHERS
from swiftguard.frameworks.framework import CheckpointLayout, Framework
from swiftguard.frameworks.writing import TrainingCommand, TrialRun

__all__ = ["CheckpointLayout", "Framework", "TrainingCommand", "TrialRun"]

FRAMEWORKS: list[type[TrainingCommand]] = [
    *(ms_swift.SwiftCommand, megatron.MegatronCommand, hf_trainer.ScriptCommand),
    *(trl.TrlCommand, trl.TrlProgram, llama_factory.LlamaFactoryCommand, axolotl.AxolotlCommand),
]

_MOST_MARKS = 4
_OWN_PROGRAMS = [program for reader in FRAMEWORKS for program in reader.framework.programs]
_MODULES = {name for name in LAUNCHERS if "." in name}.union(*(reader.framework.packages for reader in FRAMEWORKS))
# Every program that can start a training.
PROGRAMS = (*_OWN_PROGRAMS, *(name for name in LAUNCHERS if "." not in name))
# Searched in a word of a Python process's command line: one of them, or their code as a module or as a file.
LAUNCH_PATTERN = r"(^|/)(({})$|({})([/.]|$))".format(
    "|".join(map(re.escape, PROGRAMS)), "|".join(name.replace(".", "[/.]") for name in sorted(_MODULES))
)

is_shell_script = partial(program_kind.is_shell_script, programs=_OWN_PROGRAMS)
starts_a_python_program = partial(program_kind.starts_a_python_program, programs=_OWN_PROGRAMS)


def read(
    command: Command, environ: Mapping[str, str], gpus: int | None, versions: Mapping[str, str] | None = None
) -> TrainingCommand | None:
    """None if the command does not train. Only a broken config file raises UserError.

    `environ` is the inherited environment, and `gpus` counts the machine's GPUs before CUDA_VISIBLE_DEVICES.
    `versions` replaces those found beside the program.
    """
    invocation = Invocation.split(command, environ, _OWN_PROGRAMS)
    if invocation is None:
        return None
    program = os.path.basename(invocation.launcher.target[-1])
    asked = [reader for reader in FRAMEWORKS if program in reader.framework.programs] or FRAMEWORKS
    score, reader = max(((found.match(invocation), found) for found in asked), key=lambda pair: pair[0])
    if not score:
        return None
    if versions is None:
        versions = installed_versions(invocation.launcher.program, invocation.environment)
    return reader(invocation, versions, gpus)


def _job_anywhere(command: Command) -> Job | None:
    """Read apart from this machine. None if it does not train, or its config is broken."""
    with contextlib.suppress(UserError):
        training = read(command, {}, None, versions={})
        return training.job if training else None
    return None


def inputs_of(command: Command) -> tuple[str, ...]:
    """The local files and folders that it is known to read, apart from this machine's packages."""
    job = _job_anywhere(command)
    return job.inputs if job else ()


def places_of(command: Command) -> tuple[str, ...]:
    """Its inputs, and its output folder."""
    job = _job_anywhere(command)
    return tuple(filter(None, (*job.inputs, job.output_dir))) if job else ()


def marks_of_the_project(command: Command) -> list[str]:
    """A few of its inputs in its own folder, by their paths from there. A folder that has one is that project."""
    cwd = os.path.abspath(command.cwd)
    own = (path for path in inputs_of(command) if path.startswith(f"{cwd}/") and path not in command.files)
    return [os.path.relpath(path, cwd) for path in own][:_MOST_MARKS]


def runs_python_code(command: Command, environ: Mapping[str, str]) -> bool:
    """A script or a module, and so one that `read_as_a_script` can take."""
    return Invocation.split(command, environ, _OWN_PROGRAMS) is not None


def read_as_a_script(command: Command, environ: Mapping[str, str], gpus: int | None) -> TrainingCommand:
    """For Python code in which `read` sees no training, and which has been seen to build a Trainer."""
    invocation = Invocation.split(command, environ, _OWN_PROGRAMS)
    assert invocation is not None
    versions = installed_versions(invocation.launcher.program, invocation.environment)
    return hf_trainer.UnreadScript(invocation, versions, gpus)
