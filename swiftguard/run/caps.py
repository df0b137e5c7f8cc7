"""Recording lowered data limits beside the checkpoints, since whoever serves the model needs the same ones."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from swiftguard.frameworks.ms_swift.pixels import CAP_VARIABLES
from swiftguard.knobs import DATA_KNOBS, Settings
from swiftguard.store.files import write_atomically

FILE_NAME = "swiftguard-caps.json"
FORMAT = 1


def lowered(settings: Settings, original: Settings, by_a_recipe: Collection[str]) -> dict[str, int]:
    names = {*settings.changes_from(original), *by_a_recipe}
    return {name: getattr(settings, name) for name in DATA_KNOBS if name in names and getattr(settings, name)}


def variables_of(env: Mapping[str, str]) -> dict[str, str]:
    """Those that cap images and videos. No trainer stores them."""
    return {name: value for name, value in env.items() if name in CAP_VARIABLES}


def record(caps: Mapping[str, int], variables: Mapping[str, str], folders: Iterable[Path]) -> None:
    text = json.dumps({"format": FORMAT, **caps, "env": dict(variables)}, indent=2) + "\n"
    for folder in folders:
        write_atomically(folder / FILE_NAME, text)
