"""An append-only file of JSON lines, locked by its one writer. State is rebuilt by reading it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from swiftguard.core import UserError
from swiftguard.store.files import writing

FORMAT = 1
Record = dict[str, Any]


class Busy(Exception):
    """Another swiftguard is writing this journal."""


def read_journal(path: Path) -> tuple[list[Record], int]:
    """The records, and how many bytes they take. What follows them is a torn last line."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the journal {path}: {error.strerror}. Check the path.") from None
    lines = data.splitlines(keepends=True)
    records, size = [], 0
    for number, line in enumerate(lines, start=1):
        try:
            record: Record = json.loads(line) if line.strip() else {"format": FORMAT, "record": "blank"}
            is_newer = record["format"] > FORMAT
        except (ValueError, KeyError, TypeError, RecursionError):
            if number == len(lines):
                break
            raise UserError(
                f"the journal {path} is damaged at line {number}. Delete that line, or the folder."
            ) from None
        if is_newer:
            raise UserError(f"the journal {path} has format {record['format']}. Upgrade swiftguard to read it.")
        records.append(record)
        size += len(line)
    return records, size


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise Busy from None
        except OSError:
            pass  # a file system without locks
        self.records, self._size = read_journal(path)
        self.was_torn = os.fstat(self._file).st_size > self._size
        self._separator = b"" if not self._size or os.pread(self._file, 1, self._size - 1) == b"\n" else b"\n"

    def append(self, record: str, **values: Any) -> None:
        entry = {"format": FORMAT, "record": record, **values}
        line = self._separator + json.dumps(entry).encode() + b"\n"
        with writing(self.path):
            try:
                os.ftruncate(self._file, self._size)
                written = 0
                while written < len(line):
                    written += os.write(self._file, line[written:])
                os.fsync(self._file)
            except OSError:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._file, self._size)
                raise
        self._size += len(line)
        self._separator = b""
        self.records.append(entry)

    def close(self) -> None:
        os.close(self._file)
