"""Whether a job that a script has left in the background may still reach a training command."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

import psutil

from swiftguard.frameworks import PROGRAMS
from swiftguard.frameworks.command.files import head_of
from swiftguard.frameworks.command.program_kind import SHELLS

_EXEC_SECONDS = 1  # for a job to become the program that it was started for
_START_SECONDS = 5
_SHELL_START_SECONDS = 60  # it may have an environment to activate first
_MOST_TEXT = 1 << 20
_MAY_TRAIN = re.compile(rf"\b(?:{'|'.join(map(re.escape, PROGRAMS))}|python[\d.]*|source|bash|sh)\b|\.py\b")


def seconds_to_start(left: Sequence[psutil.Process], *, has_trained: bool) -> float:
    """How long these processes get. A training that starts later runs as it would have without swiftguard."""
    if any(map(_is_a_shell_that_may_train, left)):
        return _START_SECONDS if has_trained else _SHELL_START_SECONDS
    return _EXEC_SECONDS if has_trained else _START_SECONDS


def is_being_taken_over(process: psutil.Process, entry: str) -> bool:
    with contextlib.suppress(psutil.Error):
        return entry in process.cmdline()
    return False


def _is_a_shell_that_may_train(process: psutil.Process) -> bool:
    try:
        if os.path.basename(process.exe()) not in SHELLS:
            return False
        words = process.cmdline()[1:]
        folder = process.cwd()
    except psutil.Error:
        return False
    if "-c" in words:
        return bool(_MAY_TRAIN.search(" ".join(words)))
    path = os.path.join(folder, next((word for word in words if not word.startswith("-")), ""))
    if not os.path.isfile(path):  # it has changed its folder, and nothing can be told
        return True
    text = head_of(path, _MOST_TEXT).decode(errors="replace")
    return bool(_MAY_TRAIN.search(re.sub(r"(?m)^[ \t]*#.*", "", text)))
