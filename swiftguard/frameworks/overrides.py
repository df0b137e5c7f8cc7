"""The side files that do what no flag can, and need no swiftguard: set a Trainer's arguments, or split its batches."""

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
    values = {name: wanted for name, (_, wanted) in changes.items()}
    replaced = ", ".join(f"{name}={own!r}" for name, (own, _) in changes.items())
    text = f"{_source('patches.py')}\n\noverride_arguments({values!r}, {replaced})\n"
    return _with_hook(command, environ, text, side_dir / "arguments")


def with_splitter(command: Command, environ: Mapping[str, str], side_dir: Path, **arguments: int | str) -> Command:
    """The arguments are those of `split_batches`."""
    pieces = re.sub(r"(?m)^from (__future__|\.patches) import .*\n", "", _source("pieces.py"))
    text = f"{_source('patches.py')}\n\n{pieces}\n\nsplit_batches(**{arguments!r})\n"
    return _with_hook(command, environ, text, side_dir / "pieces")


def _source(name: str) -> str:
    return Path(probe.__file__).with_name(name).read_text()


def _with_hook(command: Command, environ: Mapping[str, str], text: str, stem: Path) -> Command:
    import hashlib

    text += "run_hidden_sitecustomize()\n"
    folder = Path(f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}")
    python_path = os.pathsep.join(filter(None, (str(folder), {**environ, **command.env}.get("PYTHONPATH"))))
    files = {**command.files, str(folder / "sitecustomize.py"): text}
    return replace(command, env={**command.env, "PYTHONPATH": python_path}, files=files)


def has_splitter(command: Command) -> bool:
    return any(re.search(r"(?m)^split_batches\(", text) for text in command.files.values())


def as_flags(command: Command) -> Command:
    """The command with what its side files set, as flags. Stored recipes hold the call as earlier releases wrote it."""
    import ast

    argv = command.argv
    for text in command.files.values():
        with contextlib.suppress(ValueError, SyntaxError):
            for arguments in re.findall(r"(?m)^override_arguments\((\{.*:.*?\})", text):
                argv += tuple(f"--{name}={value}" for name, value in ast.literal_eval(arguments).items())
    return replace(command, argv=argv)
