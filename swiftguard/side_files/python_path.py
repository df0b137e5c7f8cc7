"""The folders on a command's PYTHONPATH."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from swiftguard.core import Command, UserError

HOOK = "sitecustomize.py"  # which Python runs at start-up
_ASSIGNMENT = "PYTHONPATH="


def located(path: str, command: Command) -> str:
    return os.path.abspath(os.path.join(command.cwd, path))


def hooks_in(files: Iterable[str]) -> list[str]:
    """The folders of side files that work only from PYTHONPATH."""
    return [os.path.dirname(name) for name in files if os.path.basename(name) == HOOK]


def folders_on(command: Command) -> list[str]:
    return [located(entry, command) for entry in command.env.get("PYTHONPATH", "").split(os.pathsep) if entry]


def with_entries(command: Command, edit: Callable[[list[str]], Iterable[str]]) -> Command:
    """Edits the variable, and any word with which `env` sets it again."""

    def edited(text: str) -> str:
        return os.pathsep.join(edit(text.split(os.pathsep) if text else []))

    env = {**command.env, "PYTHONPATH": edited(command.env.get("PYTHONPATH", ""))}
    if not env["PYTHONPATH"] and command.env.get("PYTHONPATH") != "":
        del env["PYTHONPATH"]
    argv = list(command.argv)
    for index, word in enumerate(argv):
        if word.startswith(_ASSIGNMENT) and "env" in map(os.path.basename, argv[:index]):
            argv[index] = _ASSIGNMENT + edited(word.removeprefix(_ASSIGNMENT))
    return replace(command, argv=tuple(argv), env=env)


def entry_for(folder: str, cwd: str) -> str:
    """PYTHONPATH has no way to write a colon, but the way from the command's folder may hold none."""
    entry = os.path.relpath(folder, cwd) if os.pathsep in folder else folder
    if os.pathsep in entry:
        raise UserError(
            f"Python cannot find the side files in {folder}, since PYTHONPATH cannot hold a colon. "
            "Choose a place with none (--recipe, --state-dir, --output)."
        )
    return entry
