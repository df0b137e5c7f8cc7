"""Host memory: what is free, what a process has taken, and whether the kernel killed for it."""

from __future__ import annotations

import contextlib
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_STATUS = re.compile(rb"Vm(Peak|Size|Data):\s+(\d+) kB")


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


def inherited_data_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return None if limit == resource.RLIM_INFINITY else limit


class DataSegment:
    """Follows one process's VmData. A spike between two readings still shows, since it raises VmPeak."""

    def __init__(self, pid: int) -> None:
        self._path = f"/proc/{pid}/status"
        self._previous: tuple[int, int] | None = None

    def most_since_last_reading(self) -> int:
        try:
            with open(self._path, "rb") as file:
                sizes = {name: int(size) << 10 for name, size in _STATUS.findall(file.read())}
            peak, data, other = sizes[b"Peak"], sizes[b"Data"], sizes[b"Size"] - sizes[b"Data"]
        except (OSError, KeyError):
            return 0
        previous, self._previous = self._previous, (peak, other)
        if previous is None or peak <= previous[0]:
            return data
        return max(data, peak - max(other, previous[1]))
