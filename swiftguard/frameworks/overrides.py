"""How a plan bears on a command: what it amounts to in flags, and whether the trainer's Python can find it."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from swiftguard.core import Command, UserError
from swiftguard.frameworks.command.launchers import PYTHON
from swiftguard.frameworks.command.wrappers import unwrap
from swiftguard.side_files import plans
from swiftguard.side_files.moving import SUFFIX
from swiftguard.side_files.python_path import HOOK, folders_on, hooks_in

_DEAF = r"-[BbdOPqsuvx]*[IES]"  # with these, Python ignores PYTHONPATH or runs no sitecustomize

_OURS = rf"{re.escape(SUFFIX)}/[a-z]+-[0-9a-f]+$"  # a folder of side files on PYTHONPATH


def as_flags(command: Command) -> Command:
    """The command with the arguments that its plans set, as flags."""
    values = (pair for plan in plans.plans_in(command.files).values() for pair in plan.values("to").items())
    return replace(command, argv=(*command.argv, *(f"--{name}={value}" for name, value in values)))


def check_reachable(command: Command) -> None:
    """Python passes over a `sitecustomize.py` that it does not find, and says nothing."""
    environment, words = unwrap(command.argv, os.path.abspath(command.cwd), {}, command.env)
    reached = folders_on(Command((), environment.variables(), environment.cwd))
    for folder in reached:
        hook = f"{folder}/{HOOK}"
        if re.search(_OURS, folder) and hook not in command.files and not os.path.isfile(hook):
            raise UserError(f"the side file {hook} is missing. Bring it back, or take its folder off PYTHONPATH.")
    for folder in hooks_in(command.files):
        if option := _deafening_option(words):
            raise UserError(f"python {option} would not load the side files in {folder}. Drop that option.")
        if folder not in reached:
            raise UserError(
                f"the side files in {folder} would not be loaded, since the trainer's PYTHONPATH does not lead there. "
                "Put that folder on it, by a path with no colon, and let no wrapper clear the variable."
            )


def _deafening_option(words: list[str]) -> str | None:
    for word in words[1:] if words and PYTHON.fullmatch(os.path.basename(words[0])) else ():
        if re.match(_DEAF, word):
            return word
        if word in ("-m", "-c") or word.endswith(".py"):
            break
    return None
