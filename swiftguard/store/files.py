"""Writing a file so that a reader finds the old one or the new one, and never a part of either."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from swiftguard.core import UserError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. What was stored before is intact. "
            "Make room there, or choose another place (--state-dir, --recipe), and run the command again."
        ) from None


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(text.encode(errors="surrogateescape"))
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


def write_side_files(files: Mapping[str, str], mode: int = 0o666) -> None:
    """Their names hold a hash of their text, so one that exists is already right."""
    for name, text in files.items():
        if not os.path.exists(name):
            write_atomically(Path(name), text, mode)
