"""A question at the terminal. It takes no input that is meant for the command, and never waits for long."""

from __future__ import annotations

import contextlib
import os
import select
import time

from swiftguard.report.console import Console
from swiftguard.supervise import Signals

_POLL_SECONDS = 0.1
_YES = (b"y", b"yes")
_NO = (b"n", b"no")


def ask(question: str, seconds: float, console: Console, signals: Signals) -> bool:
    """Anything but a yes in time is a no."""
    if not _has_the_keyboard():
        return False
    console.say(f"{question} [y/N] (no in {seconds:g} s)", "yellow")
    with contextlib.suppress(OSError):  # the terminal has gone
        return _answer(time.monotonic() + seconds, signals) in _YES
    return False


def _answer(deadline: float, signals: Signals) -> bytes:
    is_typed_ahead = True
    while time.monotonic() < deadline:
        signals.raise_if_stopped()
        if not select.select([0], [], [], _POLL_SECONDS)[0]:
            is_typed_ahead = False
        elif not _has_the_keyboard():  # after Ctrl-Z and `bg`, a read would stop the process
            break
        else:
            line = os.read(0, 1024)
            answer = line.strip().lower()
            # An Enter that was pressed during the search answers nothing.
            if not line or not is_typed_ahead or answer in (*_YES, *_NO):
                return answer
    return b""


def _has_the_keyboard() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # a pipe, a file, or a terminal that is not this session's
        return False
