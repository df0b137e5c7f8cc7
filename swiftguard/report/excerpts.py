"""The end of a log, as a terminal would have left it."""

from __future__ import annotations

from pathlib import Path

import click

_LINES, _CHARACTERS = 25, 2500


def last_launch_log(run_folder: Path) -> Path | None:
    return max(run_folder.glob("launch-*.log"), key=lambda log: (len(log.name), log.name), default=None)


def log_tail(path: Path | None) -> str:
    try:
        text = path.read_bytes().decode(errors="replace") if path else ""
    except OSError:
        return ""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")[-_LINES:])
    return click.unstyle("\n".join(lines))[-_CHARACTERS:]
