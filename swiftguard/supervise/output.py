"""Where a launch's output goes: on to the user unchanged, or into a capture."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import shutil
import subprocess
import termios
from collections.abc import Callable, Mapping

_PIPE_SIZE = 1 << 20
_STALL_SECONDS = 2
_CAPTURED_BYTES = 8 << 20  # at each end of each stream


class Output:
    """The command writes to `writers`, its standard output and error. `readers` maps our ends to those streams."""

    def __init__(self, targets: Mapping[int, int]) -> None:
        """`targets` maps the two streams to the descriptors that they are passed on to. A capture has none."""
        self.readers: dict[int, int] = {}
        self.copy_to: Callable[[bytes], None] | None = None
        self.ends_a_line = True
        # Set at a signal to stop. It says whether a reader that has stalled is no longer waited for.
        self.drops_if_stalled: Callable[[], bool] | None = None
        self.outlasts_its_reader = False  # the `tee` that reads it may have got the same SIGTERM
        self._targets = targets
        # Streams that share a file share a pipe, which keeps their order.
        shared = bool(targets) and _is_same_file(targets[1], targets[2])
        first = self._open(1)
        self.writers = first, first if shared else self._open(2)
        self.resize()

    def _open(self, stream: int) -> int:
        if self._targets and os.isatty(self._targets[stream]):
            reader, writer = os.openpty()
            modes = termios.tcgetattr(writer)
            modes[1] &= ~termios.OPOST  # the real terminal adds the carriage returns
            termios.tcsetattr(writer, termios.TCSANOW, modes)
        else:
            reader, writer = os.pipe()
            with contextlib.suppress(OSError):
                fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        self.readers[reader] = stream
        return writer

    def resize(self) -> None:
        for reader, stream in self.readers.items() if self._targets else ():
            with contextlib.suppress(OSError):
                size = fcntl.ioctl(self._targets[stream], termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(reader, termios.TIOCSWINSZ, size)

    def close_writers(self) -> None:
        for writer in set(self.writers):
            os.close(writer)

    def read(self, reader: int) -> bytes:
        try:
            data = os.read(reader, _PIPE_SIZE)
        except OSError:  # how a pty says that its other end has closed
            data = b""
        if data and self.copy_to is not None:
            self.copy_to(data)
        if not data or not self._deliver(self.readers[reader], data):
            self.close_reader(reader)
        return data

    def close_reader(self, reader: int) -> None:
        del self.readers[reader]
        os.close(reader)

    def hand_over(self, reader: int) -> None:
        """To a relay that lasts as long as anything can write to it, whatever becomes of swiftguard and its group."""
        with contextlib.suppress(OSError):
            subprocess.Popen(
                [shutil.which("cat") or "/bin/cat"],
                stdin=reader,
                stdout=self._targets[self.readers[reader]],
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        self.close_reader(reader)

    def _deliver(self, stream: int, data: bytes) -> bool:
        raise NotImplementedError

    def _write(self, target: int, data: bytes) -> bool:
        """False once nobody reads, so that the command gets its SIGPIPE. A lost terminal or a full disk ends no run."""
        rest = memoryview(data)
        while rest:
            try:
                if select.select([], [target], [], _STALL_SECONDS)[1]:
                    rest = rest[os.write(target, rest[: select.PIPE_BUF] if self.drops_if_stalled else rest) :]
                elif self.drops_if_stalled and self.drops_if_stalled():
                    _give_up(target)
                    return False
            except BlockingIOError:
                continue
            except BrokenPipeError:
                return self.outlasts_its_reader
            except OSError:
                break
        return True


class PassThrough(Output):
    def __init__(self, stdout: int = 1) -> None:
        super().__init__({1: stdout, 2: 2})

    def _deliver(self, stream: int, data: bytes) -> bool:
        if stream == 2 or self.writers[0] == self.writers[1]:
            self.ends_a_line = data.endswith(b"\n")
        return self._write(self._targets[stream], data)


class Capture(Output):
    """Keeps the start and the end of the output, in case the launch turns out to be the user's to see."""

    def __init__(self) -> None:
        super().__init__({})
        self._kept = {stream: bytearray() for stream in (1, 2)}
        self._left_out = dict.fromkeys(self._kept, 0)

    def _deliver(self, stream: int, data: bytes) -> bool:
        if stream == 2:
            self.ends_a_line = data.endswith(b"\n")
        kept = self._kept[stream]
        kept += data
        if len(kept) > 3 * _CAPTURED_BYTES:
            self._left_out[stream] += len(kept) - 2 * _CAPTURED_BYTES
            del kept[_CAPTURED_BYTES:-_CAPTURED_BYTES]
        return True

    def replay(self) -> None:
        for stream, kept in self._kept.items():
            gap = b"\n[swiftguard left out %d bytes]\n" % self._left_out[stream] if self._left_out[stream] else b""
            self._write(stream, bytes(kept[:_CAPTURED_BYTES] + gap + kept[_CAPTURED_BYTES:]))


def give_up_stalled_streams() -> None:
    """After a signal to stop: a write that waits for a reader who has stalled, now or later, goes nowhere instead."""
    for stream in (1, 2):
        if not select.select([], [stream], [], _STALL_SECONDS)[1]:
            _give_up(stream)


def _give_up(target: int) -> None:
    streams = [stream for stream in (1, 2) if _is_same_file(stream, target)]
    with open(os.devnull, "wb") as nothing:
        for stream in streams:
            os.dup2(nothing.fileno(), stream)


def _is_same_file(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False
