"""A plan as side files: a folder on PYTHONPATH with its data, a `sitecustomize.py`, and a copy of the runtime."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from swiftguard import runtime
from swiftguard.core import EXIT_OWN_ERROR, Command, UserError
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files.python_path import HOOK, entry_for, folders_on, located, with_entries

_FOLLOWS = f"""import os, sys  # With this folder on PYTHONPATH, Trainers follow its {runtime.PLAN_FILE}.
try:
    __import__("{runtime.COPY}").follow(__file__)
except Exception as error:  # Python would only mention it, and train without the plan
    print(f"{{__file__}}: {{error!r}}. Export the recipe again.", file=sys.stderr); os._exit({EXIT_OWN_ERROR})
"""


def is_plan_folder(folder: str) -> bool:
    return bool(re.search(r"\.files/plan-[0-9a-f]{8}$", folder))


def plans_in(files: Mapping[str, str]) -> dict[str, RecipePlan]:
    """By their folders. There is one for each of a script's trainings that has any."""
    folders = (os.path.dirname(name) for name in files if os.path.basename(name) == runtime.PLAN_FILE)
    texts = {own: files[f"{own}/{runtime.PLAN_FILE}"] for own in folders if files.get(f"{own}/{HOOK}") == _FOLLOWS}
    return {folder: RecipePlan.from_data(json.loads(text)) for folder, text in texts.items()}


def files_of(plan: RecipePlan, folder: str) -> dict[str, str]:
    """But for the runtime: see `runtime_in`."""
    return {f"{folder}/{runtime.PLAN_FILE}": json.dumps(plan.to_data()) + "\n", f"{folder}/{HOOK}": _FOLLOWS}


def runtime_in(folder: str) -> dict[str, str]:
    root = Path(runtime.__file__).parent
    sources = (path for path in sorted(root.rglob("*.py")) if path.parent.name != "boot")
    return {f"{folder}/{runtime.COPY}/{path.relative_to(root)}": path.read_text("utf-8") for path in sources}


def other_files(files: Mapping[str, str]) -> dict[str, str]:
    """Those that are no part of a plan."""
    plans = plans_in(files)
    return {name: text for name, text in files.items() if os.path.dirname(name) not in plans}


def with_plan(command: Command, environ: Mapping[str, str], side_dir: Path, plan: RecipePlan) -> Command:
    """It takes in the plan that the command has for the same training. Its folder is named after its data."""
    import hashlib

    if plan.is_empty:
        return command
    command = _typed(command, environ)
    for folder, earlier in plans_in(command.files).items():
        if earlier.step.training == plan.step.training:
            plan = plan.over(earlier)
            command = without(command, [folder])
    digest = hashlib.sha256(json.dumps(plan.to_data(), sort_keys=True).encode()).hexdigest()[:8]
    folder = os.path.abspath(side_dir / f"plan-{digest}")
    command = with_entries(command, lambda entries: [entry_for(folder, command.cwd), *entries])
    return replace(command, files={**command.files, **files_of(plan, folder)})


def without(command: Command, folders: Collection[str]) -> Command:
    files = {name: text for name, text in command.files.items() if os.path.dirname(name) not in folders}
    kept = with_entries(command, lambda entries: [own for own in entries if located(own, command) not in folders])
    return replace(kept, files=files)


def adopting(command: Command, environ: Mapping[str, str]) -> Command:
    """A plan may come on PYTHONPATH alone, as in an export or a printed command. The next recipe must keep it."""
    typed = _typed(command, environ)
    for folder in filter(is_plan_folder, folders_on(typed)):
        if f"{folder}/{HOOK}" in typed.files:
            continue
        try:
            plan = RecipePlan.from_data(json.loads(Path(folder, runtime.PLAN_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise UserError(
                f"the plan in {folder}, which is on PYTHONPATH, is missing or cannot be read. "
                "Replay or export its recipe, which writes it, or take the folder off PYTHONPATH."
            ) from None
        command = typed = replace(typed, files={**typed.files, **files_of(plan, folder)})
    return command


def _typed(command: Command, environ: Mapping[str, str]) -> Command:
    """With the inherited PYTHONPATH as its own, unless it has one."""
    inherited = {"PYTHONPATH": environ["PYTHONPATH"]} if environ.get("PYTHONPATH") else {}
    return command if "PYTHONPATH" in command.env else replace(command, env={**command.env, **inherited})
