"""Command ⇄ Job: what a training command means, and the same command with other settings."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from swiftguard.core import Command
from swiftguard.frameworks import hf_trainer, ms_swift
from swiftguard.frameworks.command import program_kind
from swiftguard.frameworks.command.installation import installed_versions
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import LAUNCHERS
from swiftguard.frameworks.framework import CheckpointLayout, Framework
from swiftguard.frameworks.trainer_base import TrainingCommand, TrialRun

__all__ = ["CheckpointLayout", "Framework", "TrainingCommand", "TrialRun"]

FRAMEWORKS = [ms_swift.MS_SWIFT, hf_trainer.HF_TRAINER]

_OWN_PROGRAMS = [program for framework in FRAMEWORKS for program in framework.programs]
_MODULES = [*(name for name in LAUNCHERS if "." in name), *(name for found in FRAMEWORKS for name in found.packages)]
# Every program that can start a training.
PROGRAMS = (*_OWN_PROGRAMS, *(name for name in LAUNCHERS if "." not in name))
# Searched in a word of a Python process's command line: one of them, or their code as a module or as a file.
LAUNCH_PATTERN = r"(^|/)(({})$|({})([/.]|$))".format(
    "|".join(map(re.escape, PROGRAMS)), "|".join(name.replace(".", "[/.]") for name in _MODULES)
)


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
    score, framework = max(((found.match(invocation), found) for found in FRAMEWORKS), key=lambda pair: pair[0])
    if not score:
        return None
    if versions is None:
        versions = installed_versions(invocation.launcher.program, invocation.environment)
    return framework.parse(framework, invocation, versions, gpus)


def is_shell_script(argv: Sequence[str], cwd: str | os.PathLike[str], environ: Mapping[str, str]) -> bool:
    return program_kind.is_shell_script(argv, cwd, environ, _OWN_PROGRAMS)


def starts_a_python_program(command: Command, environ: Mapping[str, str]) -> bool:
    return program_kind.starts_a_python_program(command, environ, _OWN_PROGRAMS)
