"""The supervisor's handle on a keeper and the processes under it."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_KEEPER_TITLE = "(keeper)"


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """The keeper inherits this, so that a Ctrl-C cannot end it while its interpreter starts."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class Tree:
    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        streams: tuple[int | None, int, int],
        data_limit: int | None,
    ) -> None:
        self.link, theirs = socket.socketpair()
        self.exit_code: int | None = None  # as a shell gives it
        self.exec_errno: int | None = None
        self.is_gone = False
        self._unread = b""
        self._started = self._listed = time.monotonic()
        self._known: list[psutil.Process] = []
        with theirs, _signals_blocked():
            theirs.set_inheritable(True)
            # close_fds is off so that the command keeps what the user's shell opened for it, such as <(...).
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, str(theirs.fileno()), _KEEPER_TITLE],
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                cwd=cwd,
                close_fds=False,
            )
        self.order(list(map(str, argv)), {name: str(value) for name, value in env.items()}, data_limit)

    def order(self, *order: Any) -> None:
        with contextlib.suppress(OSError):  # the tree has ended by itself
            self.link.sendall(marshal.dumps(order))

    def read_reports(self) -> None:
        try:
            data = self.link.recv(4096)
        except ConnectionResetError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        for report, number in map(bytes.split, lines):
            value = int(number)
            if report == b"failed":
                self.exec_errno = value
            else:
                self.exit_code = value if value >= 0 else 128 - value
        if not data:
            self._close()

    def has_exited(self) -> bool:
        """The command has, even if the report of it is still unread."""
        if self.exit_code is not None:
            return True
        waiting = select.poll()
        waiting.register(self.link, select.POLLIN)
        return bool(waiting.poll(0))

    def processes(self) -> list[psutil.Process]:
        """Listing reads every process on the host, so it is done the less often the longer the launch has run."""
        now = time.monotonic()
        longest = 5.0 if self.exit_code is None else 0.5
        if now - self._listed > min(longest, (now - self._started) / 10):
            self._list()
        return self._known

    def names(self, *, anew: bool = False) -> list[str]:
        """Of the command's living processes."""
        if anew:
            self._list()
        names = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and _KEEPER_TITLE not in process.cmdline():
                    names.append(process.name())
        return names

    def _list(self) -> None:
        self._listed = time.monotonic()
        with contextlib.suppress(psutil.Error):
            self._known = psutil.Process(self._keeper.pid).children(recursive=True)

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])  # its own, and those of the children that have ended
        return total

    def bytes_written(self) -> int:
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error, AttributeError, NotImplementedError, ValueError):
                total += process.io_counters().write_chars
        return total

    def _close(self) -> None:
        self.link.close()
        if self._keeper.wait() != os.EX_OK:  # the keeper itself was killed
            for process in self._known:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.is_gone = True
        if self.exit_code is None:
            self.exit_code = 137
