"""All that is known of format 1 of the recipe, and of the journals of its time.

Such a recipe has no `plan`. Its `files` hold the code that does the same, and it still runs that code. Journals, plans
of nights and results have kept their format.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from swiftguard.core import Command
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files import plans
from swiftguard.side_files.moving import side_folders
from swiftguard.side_files.python_path import HOOK, hooks_in

_RELEASE = "0.1.0"
_POLICY: dict[str, object] = {
    "train": True,
    "rehearse": True,
    "fastest": False,
    "memory_limit": None,
    "headroom": 0.10,
    "keep": [],
    "max_data_loss": 0.05,
    "min_length": 512,
    "min_pixels": 200_704,
    "max_trials": 0,
}


def facts_of_a_key(command: Sequence[object], chosen: Mapping[str, object]) -> list[object]:
    """A journal's key held the version, and spelled out the defaults of the policy."""
    known = (*_POLICY, "step_guard", "max_token_loss")
    return [_RELEASE, *command, _POLICY | {name: value for name, value in chosen.items() if name in known}]


def with_todays_check(stored: dict[str, Any]) -> dict[str, Any]:
    """An outcome or a verdict of a journal. One reason to keep the typed batch had a field of its own."""
    check = stored.get("check") or {}
    if not check.get("reweighs_last_step") or check.get("why_flags_differ"):
        return stored
    why = "the rows of an epoch's short last step would weigh otherwise"
    return {**stored, "check": {**check, "why_flags_differ": why}}


def written_to(document: Mapping[str, Any], command: Command) -> str | None:
    """Where in its workdir it was written. Only its side files can show that."""
    folders = side_folders(command.files) if document["format"] == 1 else []
    inside = (folder for folder in folders if folder.is_relative_to(command.cwd))
    return next((os.path.relpath(folder.with_suffix(".yaml"), command.cwd) for folder in inside), None)


def described(command: Command) -> Command:
    """With a plan in place of each piece of code, which says what that does. It is to be read, and never run."""
    files = dict(command.files)
    for folder in hooks_in(plans.other_files(command.files)):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, AttributeError):
            files |= plans.files_of(RecipePlan.from_data(_data_of(files[f"{folder}/{HOOK}"])), folder)
    return replace(command, files=files)


def _data_of(code: str) -> dict[str, Any]:
    """The code ends in a call, whose first argument is a dict."""
    import ast

    call = re.search(r"(?m)^(override_arguments|split_batches|take_savers|sync_each_batch)\(\**(\{.*?\})?", code)
    if call is None:
        return {}
    values = ast.literal_eval(call[2] or "{}")
    by_call: dict[str, dict[str, Any]] = {
        "override_arguments": {"arguments": {name: {"to": value} for name, value in values.items()}},
        "split_batches": {"rows": values.get("rows")},
        "take_savers": {"savers": values},
        "sync_each_batch": {"sync_each_batch": True},
    }
    return by_call[call[1]]
