"""Recording lowered data limits beside the checkpoints, since whoever serves the model needs the same ones."""

from __future__ import annotations

import json
from collections.abc import Collection

from swiftguard.core import Status, UserError, Verdict
from swiftguard.frameworks.ms_swift.pixels import CAP_VARIABLES
from swiftguard.report import closing
from swiftguard.run.controller import Controller
from swiftguard.runtime.shared.knobs import DATA_KNOBS, Settings
from swiftguard.store.files import write_atomically

FILE_NAME = "swiftguard-caps.json"
FORMAT = 1


def record_caps(controller: Controller, by_a_recipe: Collection[str]) -> None:
    """However the run has ended, since its checkpoints stay. `by_a_recipe` are the knobs that came lowered."""
    console = controller.narrator.console
    trained = [launch for launch in controller.journal.real_launches if not launch.rehearses]
    for launch in trained:
        caps = _lowered(controller, launch.settings, by_a_recipe)
        folders = controller.checkpoints.folders_of(launch) if caps else []
        if not folders:
            continue
        try:
            variables = _variables(controller, launch.settings)
            text = json.dumps({"format": FORMAT, **caps, "env": variables}, indent=2)
            for folder in folders:
                write_atomically(folder / FILE_NAME, f"{text}\n")
        except UserError as error:  # the training's own exit code counts
            console.warn(str(error))
            continue
        if launch is trained[-1]:
            closing.caps_to_serve_with(console, caps, variables, folders[-1] / FILE_NAME)


def _lowered(controller: Controller, settings: Settings, by_a_recipe: Collection[str]) -> dict[str, int]:
    """A launch as typed may bear the settings that parsing found, or those that the trainer resolved."""
    changed = settings.changes_from(controller.job.settings).keys() & settings.changes_from(
        controller.resolved.original
    )
    names = (name for name in DATA_KNOBS if name in changed or name in by_a_recipe)
    return {name: cap for name in names if (cap := getattr(settings, name))}


def _variables(controller: Controller, settings: Settings) -> dict[str, str]:
    """Those that cap images and videos. No trainer stores them."""
    resolved = controller.resolved
    command = controller.recipes.command(Verdict(Status.FITS, settings), resolved)
    return {name: value for name, value in {**resolved.job.env, **command.env}.items() if name in CAP_VARIABLES}
