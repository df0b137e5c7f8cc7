"""The command line: parsing only."""

from __future__ import annotations

import os
import signal
import sys


def main() -> None:
    """Never returns. This file imports next to nothing, so that a Ctrl-C during start-up is no traceback."""
    usual = signal.getsignal(signal.SIGINT)
    at_once = usual if usual == signal.SIG_IGN else lambda number, _: os._exit(128 + number)
    signal.signal(signal.SIGINT, at_once)
    from swiftguard.cli.exits import exit_code_of_command

    try:
        signal.signal(signal.SIGINT, usual)
        code = exit_code_of_command()
        signal.signal(signal.SIGINT, at_once)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    sys.exit(code)
