"""Getting the probe into a command's interpreter through its environment, and out of an environment again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from swiftguard import runtime
from swiftguard.core import Command
from swiftguard.runtime.attach.takeover import DECLINED_VARIABLE
from swiftguard.runtime.plan.gpu_limit import PROMISE
from swiftguard.runtime.shared.protocol import Envelope, GpuLimit, Hooks, write
from swiftguard.supervise import Launch, Output, Signals
from swiftguard.supervise.devices import Monitor

_PROBE = Path(runtime.__file__).parent
BOOT_FOLDER = str(_PROBE / "boot")
SHIM_MARK = "swiftguard-shims"
OWN_BASH_ENV = "SWIFTGUARD_OWN_BASH_ENV"  # the user's BASH_ENV, while swiftguard's stands in its place


def with_hooks(command: Command, environ: Mapping[str, str], hooks: Hooks) -> Command:
    if hooks == Hooks():
        return command
    usual = command.env.get("PYTHONPATH", environ.get("PYTHONPATH"))
    env = {**command.env, "PYTHONPATH": os.pathsep.join(filter(None, (BOOT_FOLDER, usual)))}
    env[runtime.HOOKS_VARIABLE] = write(Envelope(hooks))
    env[runtime.BOOT_VARIABLE] = os.path.join(BOOT_FOLDER, "sitecustomize.py")
    return replace(command, env=env)


def hooked_launch(
    command: Command, environ: Mapping[str, str], hooks: Hooks, output: Output, monitor: Monitor, signals: Signals
) -> Launch:
    if hooks.gpus:
        monitor.share(Path(hooks.gpus))
    if limit := hooks.gpu_limit:
        monitor.may_guess = lambda: not os.path.exists(limit.marker + PROMISE)
    launch = Launch(with_hooks(command, environ, hooks), environ, output, monitor, signals)
    launch.notice = Path(hooks.notice) if hooks.notice else None
    launch.enforces_limit = lambda: not (limit and os.path.exists(limit.marker))
    return launch


def with_gpu_limit(hooks: Hooks, size: int | None, scratch: Path) -> Hooks:
    hooks = replace(hooks, gpu_limit=GpuLimit(size, str(scratch / "capped")) if size else None)
    return replace(hooks, gpus=str(scratch / "gpus.json")) if size or hooks.channel else hooks


def own_environment() -> dict[str, str]:
    """As the user made it: without what an outer swiftguard, or Python's own start-up, put there."""
    environ = dict(os.environ)
    with contextlib.suppress(OSError):
        if "LC_CTYPE" in environ and b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            del environ["LC_CTYPE"]
    if environ.pop(runtime.HOOKS_VARIABLE, None) is None:
        return environ
    for name, value in list(environ.items()):
        if name in (runtime.BOOT_VARIABLE, DECLINED_VARIABLE) or (name == "BASH_ENV" and SHIM_MARK in value):
            del environ[name]
        elif name in ("PATH", "PYTHONPATH"):
            kept = [folder for folder in value.split(os.pathsep) if folder != BOOT_FOLDER and SHIM_MARK not in folder]
            environ[name] = os.pathsep.join(kept)
            if not kept:
                del environ[name]
    if OWN_BASH_ENV in environ:
        environ["BASH_ENV"] = environ.pop(OWN_BASH_ENV)
    return environ
