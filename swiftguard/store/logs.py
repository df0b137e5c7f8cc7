"""A launch's log: the start and the end of its output, without secrets."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from swiftguard.store.secrets import Secrets

KEPT_BYTES = 256 << 10  # at each end
HEARTBEAT_SECONDS = 5


class LaunchLog:
    """A log that cannot be written is lost; the launch is not."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.path = path
        self._secrets = secrets
        self._room = KEPT_BYTES
        self._pending = b""
        self._has_gap = False
        self._touched = 0.0
        self._append(b"")

    def write(self, data: bytes) -> None:
        self._pending += data
        if self._room > 0:
            # Whole lines only, so that no secret is cut in two.
            end = max(self._pending.rfind(ending, 0, KEPT_BYTES) for ending in (b"\n", b"\r")) + 1
            lines, self._pending = self._pending[:end], self._pending[end:]
            self._room = 0 if len(self._pending) > KEPT_BYTES else self._room - end
            if lines:
                self._append(lines)
        if len(self._pending) > 2 * KEPT_BYTES:
            self._pending, self._has_gap = self._pending[-KEPT_BYTES:], True

    def touch(self) -> None:
        """The file's time says until when the launch lived, should swiftguard die with it."""
        if time.monotonic() - self._touched > HEARTBEAT_SECONDS:
            self._touched = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self.path)

    def close(self) -> None:
        rest = b"\n[...]\n" + self._pending.partition(b"\n")[2] if self._has_gap else self._pending
        self._append(rest)
        self._pending, self._has_gap, self._touched = b"", False, 0.0
        self.touch()

    def _append(self, data: bytes) -> None:
        text = self._secrets.hide(data.decode(errors="surrogateescape"))
        with contextlib.suppress(OSError), self.path.open("ab") as file:
            file.write(text.encode(errors="surrogateescape"))
