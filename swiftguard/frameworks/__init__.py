"""Command ⇄ Job: what a training command means, and the same command with other settings."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from swiftguard.core import Command
from swiftguard.frameworks.command.installation import installed_versions
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.program_kind import is_shell_script, starts_a_python_program

if TYPE_CHECKING:
    from swiftguard.frameworks.trainer_base import SwiftConfig, TrainingCommand, TrialRun

__all__ = ["SwiftConfig", "TrainingCommand", "TrialRun", "is_shell_script", "read", "starts_a_python_program"]

# Modules with a `recognise` function, asked in this order. Each is imported only for a command that runs Python.
FRAMEWORKS = ("ms_swift", "hf_trainer")


def __getattr__(name: str) -> object:
    """A command that does not train never waits for `reading` to be imported."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.trainer_base"), name)


def read(
    command: Command, environ: Mapping[str, str], gpus: int | None, *, versions: Mapping[str, str] | None = None
) -> TrainingCommand | None:
    """None if the command does not train. Only a broken config file raises UserError.

    `environ` is the inherited environment, and `gpus` counts the machine's GPUs before CUDA_VISIBLE_DEVICES.
    `versions` replaces those found beside the program.
    """
    invocation = Invocation.split(command, environ)
    if invocation is None:
        return None

    def find_versions() -> Mapping[str, str]:
        if versions is not None:
            return versions
        return installed_versions(invocation.launcher.program, invocation.environment)

    for name in FRAMEWORKS:
        reading: TrainingCommand | None = import_module(f"{__name__}.{name}").recognise(invocation, find_versions, gpus)
        if reading:
            return reading
    return None
