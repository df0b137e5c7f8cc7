"""The side file that sets a Trainer's arguments again after its script has, and needs no swiftguard to do so."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from swiftguard import probe
from swiftguard.core import Command


def added(
    command: Command, environ: Mapping[str, str], changes: Mapping[str, tuple[Any, Any]], side_dir: Path
) -> Command:
    """`changes` has, for each argument, the value that the script gives it and the one that it is to have."""
    import hashlib

    values = {name: wanted for name, (_, wanted) in changes.items()}
    replaced = ", ".join(f"{name}={own!r}" for name, (own, _) in changes.items())
    calls = f"override_arguments({values!r}, {replaced})\nrun_hidden_sitecustomize()\n"
    text = f"{Path(probe.__file__).with_name('patches.py').read_text()}\n\n{calls}"
    folder = side_dir / f"arguments-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    python_path = os.pathsep.join(filter(None, (str(folder), {**environ, **command.env}.get("PYTHONPATH"))))
    files = {**command.files, str(folder / "sitecustomize.py"): text}
    return replace(command, env={**command.env, "PYTHONPATH": python_path}, files=files)


def as_flags(command: Command) -> Command:
    """The command with what its side files set, as flags. Stored recipes hold the call as earlier releases wrote it."""
    import ast

    argv = command.argv
    for text in command.files.values():
        with contextlib.suppress(ValueError, SyntaxError):
            for arguments in re.findall(r"(?m)^override_arguments\((\{.*:.*?\})", text):
                argv += tuple(f"--{name}={value}" for name, value in ast.literal_eval(arguments).items())
    return replace(command, argv=argv)
