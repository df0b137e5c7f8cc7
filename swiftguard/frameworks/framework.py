"""What the rest of swiftguard knows of a framework."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

TRAINER_STATE = "trainer_state.json"


def checkpoints_in(folder: Path) -> dict[Path, int]:
    """Each with its step."""
    matches = ((path, re.fullmatch(r"checkpoint-(\d+)", path.name)) for path in folder.glob("checkpoint-*"))
    return {path: int(match[1]) for path, match in matches if match}


@dataclass(frozen=True)
class CheckpointLayout:
    """Checkpoints lie in the output folder, or in a folder that the framework makes below it for each launch."""

    launch_folder: str | None = None  # a pattern for that folder's name, which the launch prints
    globs: tuple[str, ...] = ()  # where below the output folder it may lie
    marker: str = TRAINER_STATE  # the file that names a checkpoint's step
    is_complete: Callable[[Path, int], bool] | None = None  # given that step. None: they are a Trainer's

    def launch_folders(self, output_dir: Path) -> list[Path]:
        found = (folder for pattern in self.globs for folder in output_dir.glob(pattern))
        return [folder for folder in found if re.fullmatch(self.launch_folder or "", folder.name)]

    def is_named_in(self, log: str) -> bool:
        return bool(self.launch_folder and re.search(self.launch_folder, log))


@dataclass(frozen=True)
class Framework:
    name: str  # in JSON and recipes, where a variant has the name of what it builds on
    _: KW_ONLY
    programs: tuple[str, ...] = ()  # its own executables
    packages: tuple[str, ...] = ()  # that hold the code which those start
    is_script: bool = False  # the user's code builds the Trainer, and so may ignore a flag
    checkpoints: CheckpointLayout = CheckpointLayout()
