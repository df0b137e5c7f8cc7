"""Temporary folders. One that a killed swiftguard left behind is removed by the next that starts."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

SHORT_PARENT = "/tmp"  # for a folder whose path must be short
_PREFIX = "swiftguard-"


@contextlib.contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    remove_abandoned_folders()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with folder.joinpath("lock").open("w") as lock:
            with contextlib.suppress(OSError):  # without locks the folder is never taken for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, folder / _lock_name())
            yield folder


def remove_abandoned_folders() -> None:
    for parent in {tempfile.gettempdir(), SHORT_PARENT}:
        for name in glob.glob(f"{_PREFIX}*", root_dir=parent):
            folder = Path(parent, name)
            with contextlib.suppress(OSError):
                if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                    _remove_unless_locked(folder)


def _remove_unless_locked(folder: Path) -> None:
    with folder.joinpath(_lock_name()).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _end_writers_in(folder.resolve())
    shutil.rmtree(folder, ignore_errors=True)


def _end_writers_in(folder: Path) -> None:
    """A local Ray's agents outlive a killed driver by a minute. Only their logs still show whose they are."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(file.mode != "r" and Path(file.path).is_relative_to(folder) for file in process.open_files()):
                process.kill()


def _lock_name() -> str:
    """Another host that shares the folder may not see the lock."""
    return f"lock-{os.uname().nodename}"
