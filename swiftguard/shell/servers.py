"""A rollout or teacher server that a script starts, and whether its training then takes the same devices."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from swiftguard.core import Job

_SERVER = re.compile(r"(?:^|[ /])(?:swift(?: |[./]cli[./])(?:rollout|deploy)|trl(?: |[./]scripts[./])vllm[-_]serve)\b")
_SIZE = re.compile(r"--(?:vllm_)?(?:tensor|pipeline|data)[-_]parallel[-_]size[= ](\d{1,2})\b")


def note_server(argv: Sequence[str], environ: Mapping[str, str], folder: Path) -> None:
    """Leaves word in the session's folder, if this command is one."""
    line = " ".join(argv)
    if _SERVER.search(line):
        devices = _first_devices(environ, math.prod(map(int, _SIZE.findall(line)[:3])))
        with contextlib.suppress(OSError):  # the script has just ended
            folder.joinpath(f"server-{os.getpid()}").write_text(" ".join(devices))


def shared_devices(job: Job, folder: Path) -> list[str]:
    """A warning, or none."""
    served = {device for note in folder.glob("server-*") for device in note.read_text().split()}
    shared = [device for device in _first_devices(job.env, job.world_size // job.nodes) if device in served]
    if not shared:
        return []
    return [
        f"The script's server and the training both use GPU {', '.join(shared)}, and vLLM takes most of its memory. "
        "Give each its own CUDA_VISIBLE_DEVICES. For rollouts, --vllm_mode colocate needs no server."
    ]


def _first_devices(environ: Mapping[str, str], count: int) -> list[str]:
    selection = environ.get("CUDA_VISIBLE_DEVICES", environ.get("ASCEND_RT_VISIBLE_DEVICES"))
    if selection is None:
        return [str(index) for index in range(count)]
    return re.findall(r"[^,\s]+", selection)[:count]
