"""Finding this run's newest complete checkpoint, and resuming from it without editing it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swiftguard.core import Job
from swiftguard.frameworks import CheckpointLayout
from swiftguard.frameworks.framework import TRAINER_STATE, checkpoints_in
from swiftguard.runtime.shared.protocol import STOPPED_FOLDER
from swiftguard.store.files import write_atomically, writing
from swiftguard.store.logs import HEARTBEAT_SECONDS
from swiftguard.store.runs import RealLaunch

_TENSOR_FILES = (".pt", ".pth", ".bin", ".safetensors")
_CLOCK_SLACK = 2  # a file's time is coarser than the clock


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    owner: str | None = None  # the output folder of the Trainer that saved it, unless that is the script's first
    launch: int = 0  # that wrote it

    @property
    def is_of_a_stop(self) -> bool:
        """swiftguard saved it, at a SIGTERM."""
        return self.path.parent.name == STOPPED_FOLDER

    @property
    def output_dir(self) -> Path:
        return self.path.parent.parent if self.is_of_a_stop else self.path.parent


def existing(layout: CheckpointLayout, output_dir: str | None) -> tuple[str, ...]:
    """What the output folder holds before a launch, in a form that shows later whether a checkpoint was rewritten."""
    if output_dir is None or not os.path.exists(output_dir):
        return ()
    root = Path(output_dir)
    stamps = (_stamp(layout, path) for path in _checkpoints_under(root))
    return (output_dir, *map(str, layout.launch_folders(root)), *stamps)


def written_by(layout: CheckpointLayout, job: Job, launch: RealLaunch, log: Path) -> list[Checkpoint]:
    """Oldest first, resumable or not. Other runs may share the output folder, and theirs are left out."""
    try:
        text, ended = log.read_text(errors="replace"), log.stat().st_mtime + HEARTBEAT_SECONDS
    except OSError:
        return []
    output_dir = launch.output_dir or job.output_dir
    if output_dir is None or launch.shares_output:
        return []
    root = Path(output_dir)
    fresh, named = _new_folders(layout, root, launch, text)
    # A launch names its folder in its first lines. Unnamed, a new folder is ours only if the log names no other.
    unnamed = fresh if len(fresh) == 1 and not layout.is_named_in(text) else []
    found = []
    for folder in (*(named[:1] or unnamed), root):
        for path, step in _checkpoints_under(folder).items():
            with contextlib.suppress(OSError):
                saved = path.joinpath(layout.marker).stat().st_mtime
                in_time = folder in named or launch.started - _CLOCK_SLACK <= saved <= ended
                if in_time and _stamp(layout, path) not in launch.existing:
                    found.append(Checkpoint(path, step, output_dir if launch.training > 1 else None, launch.launch))
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def _checkpoints_under(folder: Path) -> dict[Path, int]:
    """Of two of the same step, that of a stop is the later."""
    return checkpoints_in(folder) | checkpoints_in(folder / STOPPED_FOLDER)


def move_unused_output(layout: CheckpointLayout, job: Job, launch: RealLaunch, log: Path, to: Path) -> None:
    """The folder that a launch made for a training that never began."""
    with contextlib.suppress(OSError):
        if job.output_dir is not None:
            _, named = _new_folders(layout, Path(job.output_dir), launch, log.read_text(errors="replace"))
            if named and not any(named[0].glob("checkpoint-*")):
                shutil.move(named[0], to)
            if job.output_dir not in launch.existing:
                os.rmdir(job.output_dir)


def _new_folders(layout: CheckpointLayout, root: Path, launch: RealLaunch, log: str) -> tuple[list[Path], list[Path]]:
    """All of them, and those that the log names, in its order."""
    fresh = [folder for folder in layout.launch_folders(root) if str(folder) not in launch.existing]
    return fresh, sorted((folder for folder in fresh if folder.name in log), key=lambda folder: log.index(folder.name))


def saved_in(folder: Path) -> list[Checkpoint]:
    return [Checkpoint(path, step) for path, step in checkpoints_in(folder).items()]


def ranks_in(layout: CheckpointLayout, checkpoint: Checkpoint, ranks: int) -> list[int]:
    """Those that have saved their own files to it. Under save_on_each_node, that is only this node's."""
    return [r for r in range(ranks) if layout.is_complete or checkpoint.path.joinpath(f"rng_state_{r}.pth").exists()]


def is_complete(layout: CheckpointLayout, checkpoint: Checkpoint, ranks: int, needed: Sequence[int]) -> bool:
    """Whether it holds weights, optimizer, schedule and position, with a file for each needed rank, none cut short."""
    path = checkpoint.path
    if layout.is_complete:
        return layout.is_complete(path, checkpoint.step)
    try:
        if json.loads(path.joinpath(TRAINER_STATE).read_bytes())["global_step"] != checkpoint.step:
            return False
        names = {file.name for file in path.iterdir()}
        if not all(_is_whole(file) for file in path.rglob("*") if file.suffix in _TENSOR_FILES):
            return False
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
    if ranks > 1 and not (needed and all(f"rng_state_{rank}.pth" in names for rank in needed)):
        return False
    if any(name.startswith("global_step") for name in names):  # DeepSpeed
        has_model = any(path.glob("global_step*/*model_states.pt"))
        return "latest" in names and has_model and len(list(path.glob("global_step*/*optim_states.pt"))) >= len(needed)
    if len(needed) < ranks and any("fsdp" in name for name in names):  # its shards are read by every rank
        return False
    has_weights = any(path.rglob("*.safetensors")) or any(path.rglob("*model*.bin")) or any(path.glob("*model_fsdp*"))
    return has_weights and "scheduler.pt" in names and any(name.startswith("optimizer") for name in names)


def linked_copy(checkpoint: Path, folder: Path, batch_size: int | None) -> Path:
    """transformers before 5.2 takes the batch size from the checkpoint, so the copy states any new one."""
    copy = folder / checkpoint.name
    state = json.loads(checkpoint.joinpath(TRAINER_STATE).read_bytes())
    with writing(copy):
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir(parents=True)
        for entry in checkpoint.iterdir():
            if entry.name != TRAINER_STATE:
                copy.joinpath(entry.name).symlink_to(entry.resolve())
    changes = {"train_batch_size": batch_size} if batch_size else {}
    write_atomically(copy / TRAINER_STATE, json.dumps({**state, **changes}, indent=2))
    return copy


def _stamp(layout: CheckpointLayout, checkpoint: Path) -> str:
    try:
        return f"{checkpoint}@{checkpoint.joinpath(layout.marker).stat().st_mtime_ns}"
    except OSError:
        return str(checkpoint)


def _is_whole(file: Path) -> bool:
    """After a power cut a file can be short although later ones exist. Both formats say how long they should be."""
    size = os.path.getsize(file)
    with file.open("rb") as opened:
        start = opened.read(9)
        if start.startswith(b"PK\x03\x04"):
            return zipfile.is_zipfile(opened)
        if file.suffix == ".safetensors" and start[8:] == b"{":
            length = int.from_bytes(start[:8], "little")
            tensors = json.loads(b"{" + opened.read(min(length, size) - 1)).values()
            return bool(
                size >= 8 + length + max((tensor.get("data_offsets", (0, 0))[1] for tensor in tensors), default=0)
            )
    return size > 0
