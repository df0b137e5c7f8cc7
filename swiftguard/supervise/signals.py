"""Signals to swiftguard: each goes on to the running command once, and nothing is retried after one that means stop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from swiftguard.supervise.output import give_up_stalled_streams

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class Interrupted(Exception):
    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


class Signals:
    def __init__(self) -> None:
        self.stop: int | None = None  # the first signal that asked to stop
        self.stops = 0
        self.listener: Callable[[int], None] | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        if threading.current_thread() is threading.main_thread():
            for number in (*_STOPPING, *_PASSED_ON):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # what nohup ignores stays ignored
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def raise_if_stopped(self) -> None:
        if self.stop is not None:
            raise Interrupted(128 + self.stop)

    def ignore_hangup(self) -> None:
        if self._previous.pop(signal.SIGHUP, None) is not None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number in _STOPPING:
            self.stop, self.stops = self.stop or number, self.stops + 1
        if self.listener is not None:
            self.listener(number)
        elif number in _STOPPING:
            give_up_stalled_streams()
