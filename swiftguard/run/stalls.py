"""When to give up on a rehearsal that has gone silent."""

from __future__ import annotations

import time

DEADLOCK_SECONDS = 120  # for which every rank has only waited for another
SILENCE_SECONDS = 3600  # for a hang that does not look like one. Compiling kernels takes minutes


class Stall:
    def __init__(self) -> None:
        self._at_work = time.monotonic()

    def note_work(self) -> None:
        self._at_work = time.monotonic()

    def reason(self, last_heard: float) -> str | None:
        now = time.monotonic()
        if now - max(last_heard, self._at_work) > DEADLOCK_SECONDS:
            return f"left the ranks waiting for each other for {DEADLOCK_SECONDS} s"
        if now - last_heard > SILENCE_SECONDS:
            return f"gave no sign of life for {SILENCE_SECONDS} s"
        return None
