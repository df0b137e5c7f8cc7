"""A process's data segment: its limit, and how much of it is taken."""

from __future__ import annotations

import re
import resource

_STATUS = re.compile(rb"Vm(Peak|Size|Data):\s+(\d+) kB")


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
