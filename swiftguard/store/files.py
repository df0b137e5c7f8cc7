"""Writing a file so that a reader finds the old one or the new one, and never a part of either."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from swiftguard.core import UserError
from swiftguard.documents.limits import read_limited
from swiftguard.side_files import plans

_READER_SECONDS = 3  # that the reader of a named pipe may take to open it
_TURN_SECONDS = 2


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. What was stored before is intact. "
            "Make room there, or choose another place (--state-dir, --recipe, --output), and run the command again."
        ) from None


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """To look at a file and then change it, with no other swiftguard in between."""
    folder = os.path.dirname(os.path.realpath(path))  # the file itself is replaced, and a lock would go with it
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # no folder yet, or no locks
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            _lock(descriptor)
        yield


def _lock(descriptor: int) -> None:
    """It gives up in the end, since `flock . COMMAND` holds the folder for good."""
    deadline = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.01)


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor: it can be neither replaced nor read twice, and has no folder."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def check_writable(path: Path) -> None:
    """Before the work whose result goes there. It leaves nothing behind."""
    import tempfile

    if is_stream(path):
        return
    real = Path(os.path.realpath(path))
    with writing(path):
        with contextlib.suppress(FileNotFoundError):
            real.stat()  # a name that is too long, or that leads through a file
        tempfile.TemporaryFile(dir=next(folder for folder in real.parents if folder.exists())).close()


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    """A link is followed, and a stream is written to. A file that is replaced keeps its owner and permissions."""
    data = text.encode(errors="surrogateescape")
    with writing(path):
        if is_stream(path):
            _write_to_stream(path, data)
        else:
            _replace(Path(os.path.realpath(path)), data, mode)


def _replace(path: Path, data: bytes, mode: int) -> None:
    temporary = path.with_name(f".{path.name[:60]}.{os.urandom(4).hex()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            with contextlib.suppress(FileNotFoundError):
                _take_over_access(path.stat(), file.fileno(), is_program=bool(mode & stat.S_IXUSR))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _take_over_access(old: os.stat_result, file: int, *, is_program: bool) -> None:
    with contextlib.suppress(OSError):  # not every file system has permissions, and only root may give a file away
        os.fchmod(file, old.st_mode & 0o777 | (stat.S_IXUSR if is_program else 0))
        os.fchown(file, -1, old.st_gid)
        os.fchown(file, old.st_uid, -1)


def _write_to_stream(path: Path, data: bytes) -> None:
    if path.is_block_device():
        raise UserError(f"{path} is a disk. Name a file instead.")
    deadline = time.monotonic() + _READER_SECONDS
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
            break
        except OSError as error:
            if error.errno != errno.ENXIO or not path.is_fifo():
                raise
        if time.monotonic() > deadline:
            raise UserError(f"nothing reads the pipe {path}. Start its reader first, or name a file.")
        time.sleep(0.02)
    os.set_blocking(descriptor, True)
    with open(descriptor, "wb") as file:
        file.write(data)


def write_side_files(files: Mapping[str, str], mode: int = 0o666) -> None:
    """One that exists may have been edited, and stays."""
    write_plans(files, mode)
    for name, text in plans.other_files(files).items():
        if not os.path.exists(name):
            write_atomically(Path(name), text, mode)


def write_plans(files: Mapping[str, str], mode: int = 0o666) -> None:
    """Their folders are swiftguard's own, and are put right. The runtime comes first, so that no plan is without it."""
    for folder, plan in plans.plans_in(files).items():
        for name, text in (plans.runtime_in(folder) | plans.files_of(plan, folder)).items():
            if text_of(name) != text:
                write_atomically(Path(name), text, mode)


def as_they_run(files: Mapping[str, str]) -> dict[str, str]:
    """A side file that is there counts, and not its text in the recipe."""
    found = {name: text_of(name) for name in plans.other_files(files)}
    return {**files, **{name: text for name, text in found.items() if text is not None}}


def text_of(name: str) -> str | None:
    if not os.path.isfile(name):
        return None
    return read_limited(Path(name), f"the side file {name}").decode(errors="surrogateescape")
