"""Getting the probe into a command's interpreter through its environment, and out of an environment again."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from swiftguard import probe
from swiftguard.core import Command

_PROBE = Path(probe.__file__).parent
BOOT_FOLDER = str(_PROBE / "boot")
_BOOT_VARIABLE = "SWIFTGUARD_BOOT"  # for swiftguard.pth
SHIM_MARK = "swiftguard-shims"
OWN_BASH_ENV = "SWIFTGUARD_OWN_BASH_ENV"  # the user's BASH_ENV, while swiftguard's stands in its place


def _first_on_python_path(folder: str, command: Command, environ: Mapping[str, str]) -> dict[str, str]:
    usual = command.env.get("PYTHONPATH", environ.get("PYTHONPATH"))
    return {**command.env, "PYTHONPATH": os.pathsep.join(filter(None, (folder, usual)))}


def with_hooks(command: Command, environ: Mapping[str, str], hooks: Mapping[str, Any]) -> Command:
    if not hooks:
        return command
    env = _first_on_python_path(BOOT_FOLDER, command, environ)
    env[probe.HOOKS_VARIABLE] = json.dumps({"format": probe.FORMAT, **hooks})
    env[_BOOT_VARIABLE] = os.path.join(BOOT_FOLDER, "sitecustomize.py")
    return replace(command, env=env)


def own_environment() -> dict[str, str]:
    """As the user made it: without what an outer swiftguard, or Python's own start-up, put there."""
    environ = dict(os.environ)
    with contextlib.suppress(OSError):
        if "LC_CTYPE" in environ and b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            del environ["LC_CTYPE"]
    if environ.pop(probe.HOOKS_VARIABLE, None) is None:
        return environ
    for name, value in list(environ.items()):
        if name in (_BOOT_VARIABLE, "SWIFTGUARD_DECLINED") or (name == "BASH_ENV" and SHIM_MARK in value):
            del environ[name]
        elif name in ("PATH", "PYTHONPATH"):
            kept = [folder for folder in value.split(os.pathsep) if folder != BOOT_FOLDER and SHIM_MARK not in folder]
            environ[name] = os.pathsep.join(kept)
            if not kept:
                del environ[name]
    if OWN_BASH_ENV in environ:
        environ["BASH_ENV"] = environ.pop(OWN_BASH_ENV)
    return environ


def gpu_limit(size: int | None, marker: Path) -> dict[str, Any]:
    """The probe creates `marker` once torch's allocator is capped. Until then the NVML monitor enforces the limit."""
    return {"gpu_limit": {"size": size, "marker": str(marker)}} if size else {}
