"""The text of the Python program that a launcher starts."""

from __future__ import annotations

import os
import re

from swiftguard.frameworks.command.files import head_of
from swiftguard.frameworks.command.invocation import Invocation

MAX_SOURCE_BYTES = 512 * 1024


def script_path(invocation: Invocation) -> str | None:
    target = invocation.launcher.target[-1]
    candidates = [target]
    if invocation.launcher.is_module:
        roots = ["", *invocation.variables().get("PYTHONPATH", "").split(os.pathsep)]
        stem = target.replace(".", os.sep)
        candidates = [os.path.join(root, stem + ending) for root in roots for ending in (".py", "/__main__.py")]
    return next(filter(os.path.isfile, map(invocation.path, candidates)), None)


def script_source(invocation: Invocation) -> str:
    """Without comment lines. Empty when the program is not a local file."""
    path = script_path(invocation)
    text = head_of(path, MAX_SOURCE_BYTES).decode(errors="replace") if path else ""
    return re.sub(r"(?m)^[ \t]*#.*", "", text)
