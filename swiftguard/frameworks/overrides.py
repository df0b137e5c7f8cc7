"""The side files that do what no flag can, and need no swiftguard: set arguments, split batches, or run the savers."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from swiftguard import runtime
from swiftguard.core import Command
from swiftguard.runtime.protocol import CHUNK, TILE

_SAVER_SOURCES = ("step/slices.py", "step/logits.py", "offload/host_memory.py", "step/savers.py")


class SaverUse(NamedTuple):
    above: Mapping[str, int] = {}  # the tokens up to which a batch runs without a saver
    training: int = 1  # the script's call of Trainer.train


def added(
    command: Command, environ: Mapping[str, str], changes: Mapping[str, tuple[Any, Any]], side_dir: Path, training: int
) -> Command:
    """`changes` has, for each argument, the value that the script gives it and the one that it is to have."""
    values = {name: wanted for name, (_, wanted) in changes.items()}
    replaced = ", ".join(f"{name}={own!r}" for name, (own, _) in changes.items())
    text = f"{_source()}\n\noverride_arguments({values!r}, training={training}, {replaced})\n"
    return _with_hook(command, environ, text, side_dir / "arguments")


def with_splitter(command: Command, environ: Mapping[str, str], side_dir: Path, **arguments: int | str) -> Command:
    """The arguments are those of `split_batches`."""
    text = f"{_source('step/pieces.py')}\n\nsplit_batches(**{arguments!r})\n"
    return _with_hook(command, environ, text, side_dir / "pieces")


def with_savers(
    command: Command, environ: Mapping[str, str], side_dir: Path, names: list[str], use: SaverUse
) -> Command:
    """They import torch, so they are in a module of their own, which only a process that trains imports."""
    above = {name: use.above.get(name, 0) for name in names}
    text = f"{_source()}\n\ntake_savers({above!r}, chunk={CHUNK}, tile={TILE}, training={use.training})\n"
    return _with_hook(command, environ, text, side_dir / "savers", {"recipe_savers.py": _source(*_SAVER_SOURCES)})


def with_sync_each_batch(command: Command, environ: Mapping[str, str], side_dir: Path) -> Command:
    return _with_hook(command, environ, f"{_source()}\n\nsync_each_batch()\n", side_dir / "sync")


def syncs_each_batch(files: Mapping[str, str]) -> bool:
    return any(re.search(r"(?m)^sync_each_batch\(", text) for text in files.values())


def savers_in(files: Mapping[str, str]) -> list[str]:
    calls = (call for text in files.values() for call in re.findall(r"(?m)^take_savers\(\{(.*?)\}", text))
    return re.findall(r"'(\w+)'", " ".join(calls))


def _source(*names: str) -> str:
    """`patches.py` and these modules of the probe, as one."""
    first, *others = (Path(runtime.__file__).parent.joinpath(name).read_text() for name in ("patches.py", *names))
    return "\n\n".join((first, *(re.sub(r"(?m)^from (__future__|\.+[\w.]+) import .*\n", "", text) for text in others)))


def _with_hook(
    command: Command, environ: Mapping[str, str], text: str, stem: Path, modules: Mapping[str, str] | None = None
) -> Command:
    import hashlib

    texts = {"sitecustomize.py": f"{text}run_hidden_sitecustomize()\n", **(modules or {})}
    folder = Path(f"{stem}-{hashlib.sha256(''.join(texts.values()).encode()).hexdigest()[:8]}")
    python_path = os.pathsep.join(filter(None, (str(folder), {**environ, **command.env}.get("PYTHONPATH"))))
    files = {**command.files, **{str(folder / name): own for name, own in texts.items()}}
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
