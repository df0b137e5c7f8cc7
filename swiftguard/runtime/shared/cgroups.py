"""The host's memory as a container or a Slurm job has it: what is free, and how often the kernel killed for it."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Iterator

import psutil  # accelerate needs it too


def _cgroup_files(*names: str) -> Iterator[list[str]]:
    """The texts of these files in each memory cgroup above this process that has them all, innermost first."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                group = Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    with contextlib.suppress(OSError):
                        yield [
                            Path("/sys/fs/cgroup", "memory" if controllers else "", folder, name).read_text()
                            for name in names
                        ]


def _counter(text: str, name: str) -> int:
    match = re.search(rf"^{name} (\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def oom_kills() -> int:
    texts = (text for name in ("memory.events", "memory.oom_control") for (text,) in _cgroup_files(name))
    return _counter(next(texts, ""), "oom_kill")


def free_memory() -> int:
    """Within the limits of a container or a Slurm job. The file cache counts as free."""
    free = psutil.virtual_memory().available
    for names, cache in (
        (("memory.max", "memory.current"), "file"),
        (("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_cache"),
    ):
        for limit, used, stat in _cgroup_files(*names, "memory.stat"):
            if limit.strip().isdecimal():
                free = min(free, int(limit) - int(used) + _counter(stat, cache))
    return max(free, 0)
