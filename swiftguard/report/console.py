"""swiftguard's own lines. They go to standard error, and one that cannot be written costs nothing."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence

import click

from swiftguard.core import UserError

_QUIET_SECONDS = 15  # between progress lines in a log, where they cannot be redrawn


def print_result(text: str) -> None:
    """What was asked for, on standard output. Unlike a line of the console, it must arrive."""
    try:
        click.echo(text.encode(errors="surrogateescape"), nl=not text.endswith("\n"))
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        raise UserError(f"cannot write to standard output: {error.strerror}. Send it to another place.") from None


def drop_unwritten() -> None:
    """Python exits with 120, whatever it was told, if a stream still holds what could not be written."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), stream.fileno())


class Console:
    def __init__(self) -> None:
        self.hide: Callable[[str], str] = str  # takes the secrets out of a line
        self._is_terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._has_colour = self._is_terminal and not os.environ.get("NO_COLOR")
        self._shows_progress = False
        self._last_line = time.monotonic()

    def say(self, text: str, colour: str | None = None) -> None:
        self.say_exactly(self.hide(text), colour)

    def say_exactly(self, text: str, colour: str | None = None) -> None:
        """For a command that is to be copied, and whose secrets are already left out."""
        self._last_line = time.monotonic()
        text = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
        prefix = "swiftguard:"
        if self._has_colour:
            prefix, text = click.style(prefix, bold=True), click.style(text, fg=colour)
        self._write(f"{prefix} {text}\n")

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def tell_leftovers(self, names: Sequence[str]) -> None:
        if names:
            listed = ", ".join(dict.fromkeys(names))
            self.say(f"ended what the failed launch left running, since it may hold memory: {listed}")

    def progress(self, text: str) -> None:
        if self._is_terminal:
            with contextlib.suppress(OSError):
                self._write(f"swiftguard: {text}"[: (os.get_terminal_size(2).columns or 80) - 1])
                self._shows_progress = True
        elif time.monotonic() - self._last_line > _QUIET_SECONDS:
            self.say(text)

    def end_line(self) -> None:
        """After output of the command's that stopped in mid-line."""
        self._write("\n")

    def _write(self, text: str) -> None:
        erase, self._shows_progress = "\r\x1b[K" * self._shows_progress, False
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(erase + text)
            sys.stderr.flush()
