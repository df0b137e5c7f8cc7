"""The runs that a state folder holds: a list of them, those that have not finished, and a recipe's own."""

from __future__ import annotations

import contextlib
import os
import shlex
import textwrap
from collections.abc import Callable
from pathlib import Path

from swiftguard.core import UserError
from swiftguard.report import status, wording
from swiftguard.report.search_page import headline_of
from swiftguard.report.status import RunStatus
from swiftguard.store.recipe import read_recipe
from swiftguard.store.runs import JOURNAL, Run, read_run, runs_under

_LONGEST_COMMAND = 116
# What a run measured stays as it was when the recipe is edited or its side files move.
_MEASUREMENT = ("date", "memory", "trials")


def list_runs(folder: Path) -> str:
    runs = runs_under(folder)
    if not runs:
        raise UserError(
            f"{folder} holds no runs. Run one first, or name the state folder: swiftguard report --list DIR"
        )
    return "\n".join(map(_entry, reversed(runs)))


def _entry(folder: Path) -> str:
    try:
        run, found = _read(folder)
    except UserError as error:
        return f"{wording.short_path(folder)}\n  {error}"
    tone, headline = headline_of(run)
    return _lines(found, "" if tone == "idle" else f"  {headline}")  # with no verdict, the state says it all


def unfinished_runs(folder: Path, warn: Callable[[str], None]) -> list[RunStatus]:
    """The live ones first, and then the newest first."""
    if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):  # it would seem to hold none
        raise UserError(f"you may not read {folder}. Ask as its owner, or name another folder.")
    found = []
    for path in reversed(runs_under(folder)):
        try:
            found.append(_read(path)[1])
        except UserError as error:
            with contextlib.suppress(OSError):
                if (path / JOURNAL).stat().st_size:  # or it has yet to write its first line
                    warn(str(error))
    return [each for state in (status.LIVE, status.STOPPED) for each in found if each.state == state]


def describe(found: RunStatus) -> str:
    return _lines(found, f"\n  {', '.join(status.figures(found))}")


def _read(folder: Path) -> tuple[Run, RunStatus]:
    was_live = status.is_live(folder)
    run = read_run(folder)
    return run, status.status_of(run, was_live=was_live)


def _lines(found: RunStatus, detail: str) -> str:
    command = textwrap.shorten(shlex.join(found.command), _LONGEST_COMMAND, placeholder=" …")
    started = f"{found.started[:16].replace('T', ' ')} UTC"
    return f"{wording.short_path(found.run)}\n  {started}  {status.state_in_words(found)}{detail}\n  {command}"


def run_of_recipe(path: Path, state_dir: Path) -> Path:
    """A relative `state_dir` is also looked for beside the recipe, and in its workdir."""
    recipe, beside = read_recipe(path), path.resolve().parent
    if "date" not in recipe.document:
        raise UserError(f"{path} was not written by a run, so it has no report. Run it: swiftguard replay {path}")
    states = [Path(folder, state_dir) for folder in (".", beside, recipe.command.cwd)]
    places = dict.fromkeys(folder.resolve() for folder in (*states, beside.parent))  # the last is a night's output
    for folder in (beside, *(run for place in places for run in reversed(runs_under(place)))):
        with contextlib.suppress(UserError):
            written = read_run(folder).recipe or {}
            if all(written.get(key) == recipe.document.get(key) for key in _MEASUREMENT):
                return folder
    raise UserError(
        f"the run that wrote {path} is not in {state_dir}. "
        "Name the state folder that it used with --state-dir. If that was deleted, the recipe is all that is left."
    )
