"""How far a run has come: one small file in its folder, replaced while it runs. It holds numbers and the host."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from swiftguard.runtime.shared.codec import decode, encode

FORMAT = 1
FILE_NAME = "status.json"
STARTING, SEARCHING, TRAINING = "starting", "searching", "training"


@dataclass(frozen=True)
class Progress:
    activity: str = STARTING
    step: int | None = None  # the last one of the training itself, and not of a trial
    steps: int | None = None
    stepped_at: float | None = None
    seconds_per_step: float | None = None
    trial_speeds: Mapping[int, float] = field(default_factory=dict)  # seconds for a step, by launch
    memory: int | None = None
    peak: int | None = None
    limit: int | None = None
    host: str | None = None
    pid: int | None = None
    boot: str | None = None  # see `boot_id`
    written_at: float = 0.0


@functools.cache
def boot_id() -> str:
    """Processes with the same one see each other's locks, whatever their containers call the host."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.uname().nodename


def write_progress(folder: Path, progress: Progress) -> None:
    """With no fsync, which could hold up a checkpoint. What cannot be written leaves the last file as it was."""
    temporary = folder / f".{FILE_NAME}.tmp"
    with contextlib.suppress(OSError):
        temporary.write_text(json.dumps({"format": FORMAT, **encode(progress)}))
        temporary.replace(folder / FILE_NAME)


def read_progress(folder: Path) -> Progress:
    """An empty one if there is none that can be read, as for a run of an earlier release."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        stored = json.loads((folder / FILE_NAME).read_bytes())
        if stored["format"] == FORMAT:
            return decode(Progress, {key: value for key, value in stored.items() if value is not None})
    return Progress()
