"""The runs that a state folder holds: a list of them, and the one that wrote a recipe."""

from __future__ import annotations

import contextlib
import shlex
import textwrap
from pathlib import Path

from swiftguard.core import UserError
from swiftguard.report import wording
from swiftguard.report.search_page import headline_of
from swiftguard.store.recipe import read_recipe
from swiftguard.store.runs import read_run, runs_under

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
        run = read_run(folder)
    except UserError as error:
        return f"{wording.short_path(folder)}\n  {error}"
    command = textwrap.shorten(shlex.join(run.job.command.argv), _LONGEST_COMMAND, placeholder=" …")
    ended = f" (exit code {run.exit_code})" if run.exit_code else ""
    started = f"{run.started[:16].replace('T', ' ')} UTC"
    return f"{wording.short_path(folder)}\n  {started}  {headline_of(run)[1]}{ended}\n  {command}"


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
