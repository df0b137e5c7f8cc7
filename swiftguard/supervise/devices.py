"""The device that a command trains on, and a monitor of its memory for each kind of device."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from swiftguard.core import MIB, Failure, Kind
from swiftguard.supervise import host

if TYPE_CHECKING:
    from swiftguard.supervise.nvml import Gpu

_NVIDIA_FILE = "/dev/nvidia0"
_ACCELERATOR_FILES = (_NVIDIA_FILE, "/dev/kfd", "/dev/davinci_manager")
_RELEASE_SECONDS = 15
_SLACK = 128 * MIB
_TIMELINE_POINTS = 240


class Monitor:
    """Watches the host. It is also what is left for an accelerator that NVML does not show."""

    def __init__(self, limit: int | None = None, data_limit: int | None = None) -> None:
        self.limit = limit
        self.data_limit = data_limit  # RLIMIT_DATA for each process
        self.peak: int | None = None
        self.timeline: list[tuple[float, int]] = []
        self._seconds_a_point = 0.2
        self._segments: dict[int, host.DataSegment] = {}

    def sample(self, processes: Sequence[psutil.Process], seconds: float) -> None:
        used = self._read(processes)
        if used is None:
            return
        self.peak = max(self.peak or 0, used) or None
        if self.timeline and seconds - self.timeline[-1][0] < self._seconds_a_point:
            self.timeline[-1] = self.timeline[-1][0], max(self.timeline[-1][1], used)
        else:
            self.timeline.append((round(seconds, 1), used))
        if len(self.timeline) >= _TIMELINE_POINTS:
            pairs = zip(self.timeline[::2], self.timeline[1::2], strict=True)
            self.timeline = [(first[0], max(first[1], second[1])) for first, second in pairs]
            self._seconds_a_point *= 2

    def _read(self, processes: Sequence[psutil.Process]) -> int | None:
        self._segments = {p.pid: self._segments.get(p.pid) or host.DataSegment(p.pid) for p in processes}
        used = max((segment.most_since_last_reading() for segment in self._segments.values()), default=0)
        return min(used, self.data_limit or used) or None

    def share(self, path: Path) -> None:
        """Keep the probe informed, through this file, of how much of each GPU is the command's to use."""

    def excess(self, processes: Sequence[psutil.Process]) -> Failure | None:
        """The failure to end the launch with, if it is over a limit that nothing else enforces."""
        return None

    def wait_for_release(self, should_stop: Callable[[], object]) -> None:
        """Until the memory of the ended launch is free."""

    def blame_neighbour(self, failure: Failure) -> Failure:
        """`held_by_others` stays only if that is why the launch failed."""
        blamed = failure.held_by_others and failure.capacity and failure.held_by_others > failure.capacity / 2
        return failure if blamed else replace(failure, held_by_others=None)


class GpuMonitor(Monitor):
    """Counts from each device's free memory, which holds in a container too."""

    def __init__(self, gpus: Sequence[Gpu], memory_limit: int | None) -> None:
        self._gpus = gpus
        self._memory_limit = memory_limit
        self._totals, self._free_at_start = zip(*(gpu.memory() for gpu in gpus), strict=True)
        self._used = [0] * len(gpus)
        self._peaks = [0] * len(gpus)
        self._release_deadline = inf
        self._others_at_start = [sum(gpu.processes().values()) for gpu in gpus]
        self._available = list(self._free_at_start)
        self._shared: Path | None = None
        super().__init__(self._limit_of(min(self._free_at_start)))

    def _limit_of(self, free: int) -> int:
        return min(free, self._memory_limit or free)

    def _in_use(self) -> list[int]:
        """A visible device that the command never touches says nothing about it."""
        everything = range(len(self._gpus))
        return [device for device in everything if self._peaks[device] > _SLACK] or list(everything)

    def _refresh(self) -> None:
        with contextlib.suppress(OSError):  # a GPU that has fallen off the bus is the command's to report
            self._used = [
                max(0, free - gpu.memory()[1]) for gpu, free in zip(self._gpus, self._free_at_start, strict=True)
            ]

    def _read(self, processes: Sequence[psutil.Process]) -> int | None:
        before = self._used
        self._refresh()
        if self._shared and self._used != before:
            self._follow_neighbours({process.pid for process in processes})
        self._peaks = list(map(max, self._peaks, self._used))
        tightest = min(
            self._in_use(), key=lambda device: self._limit_of(self._free_at_start[device]) - self._peaks[device]
        )
        self.limit = self._limit_of(self._free_at_start[tightest])
        return self._used[tightest]

    def share(self, path: Path) -> None:
        self._shared = path
        sizes = zip(self._gpus, self._totals, self._available, strict=True)
        with contextlib.suppress(OSError):  # the probe then takes the whole of each GPU as the command's
            draft = path.with_suffix(".new")
            draft.write_text(
                json.dumps([{"uuid": gpu.uuid, "total": total, "free": free} for gpu, total, free in sizes])
            )
            draft.replace(path)

    def _follow_neighbours(self, own: set[int]) -> None:
        """Or the probe would take what a neighbour has allocated since the start for the command's own."""
        before = list(self._available)
        for device, gpu in enumerate(self._gpus):
            holders = gpu.processes()
            if own & holders.keys():
                others = sum(size for pid, size in holders.items() if pid not in own)
                self._available[device] = self._free_at_start[device] - others + self._others_at_start[device]
        if self._shared and self._available != before:
            self.share(self._shared)

    def excess(self, processes: Sequence[psutil.Process]) -> Failure | None:
        for gpu, used in zip(self._gpus, self._used, strict=True):
            if self._memory_limit and used > self._memory_limit:
                holders = gpu.processes()
                own = sum(holders.get(process.pid, 0) for process in processes)
                if not own or own > self._memory_limit:
                    message = f"used {(own or used) // MIB} MiB of {gpu.name}, over the --memory-limit"
                    return Failure(Kind.GPU_OOM, capacity=self._memory_limit, message=message)
        return None

    def wait_for_release(self, should_stop: Callable[[], object]) -> None:
        deadline = self._release_deadline = min(self._release_deadline, time.monotonic() + _RELEASE_SECONDS)
        self._refresh()
        while max(self._used) > _SLACK and time.monotonic() < deadline and not should_stop():
            time.sleep(0.05)
            self._refresh()

    def blame_neighbour(self, failure: Failure) -> Failure:
        for device in self._in_use():
            total, free = self._totals[device], self._free_at_start[device] - self._used[device]
            crowded = free < total / 2 or self._used[device] > total / 10
            if crowded and free < (self._memory_limit or total):
                return replace(failure, held_by_others=total - free, capacity=total)
        return replace(failure, held_by_others=None) if self._memory_limit else super().blame_neighbour(failure)


class Machine:
    def __init__(self, variables: Mapping[str, str] = os.environ) -> None:
        """`variables` are the command's, which decide how CUDA numbers the cards."""
        self._variables = variables

    @cached_property
    def _cards(self) -> list[list[Gpu]] | None:
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return None
        from swiftguard.supervise import nvml  # takes 20 ms

        return nvml.find_gpus()

    @property
    def has_nvml(self) -> bool:
        return self._cards is not None

    @property
    def has_nvidia_cards(self) -> bool:
        return bool(self._cards) or os.path.exists(_NVIDIA_FILE)

    @cached_property
    def _numbered_cards(self) -> list[list[Gpu]]:
        from swiftguard.supervise import nvml

        return nvml.in_cudas_order(self._cards or [], self._variables)

    @property
    def gpu_count(self) -> int | None:
        return None if self._cards is None else len(self._cards)

    def gpus(self, selection: str | None) -> list[Gpu]:
        from swiftguard.supervise import nvml

        return nvml.visible(self._numbered_cards, selection)

    def has_accelerator(self, selection: str | None) -> bool:
        if self._cards:
            return bool(self.gpus(selection))
        return selection not in ("", "-1") and any(map(os.path.exists, _ACCELERATOR_FILES))

    def monitor(
        self, selection: str | None, memory_limit: int | None, *, on_cpu: bool, ranks: int, is_trial: bool
    ) -> Monitor:
        if on_cpu:
            given = min(filter(None, (memory_limit, host.inherited_data_limit())), default=None)
            limit = given or host.free_memory() // ranks
            # A trial may be meant to run out, and must not take the host down with it.
            return Monitor(limit, limit if given or is_trial else None)
        with contextlib.suppress(OSError):
            if gpus := self.gpus(selection):
                return GpuMonitor(gpus, memory_limit)
        return Monitor()

    def describe(self, selection: str | None, *, on_cpu: bool) -> list[dict[str, Any]]:
        """The name and size of each device."""
        with contextlib.suppress(OSError):
            if not on_cpu and (gpus := self.gpus(selection)):
                return [{"name": gpu.name, "memory": gpu.memory()[0]} for gpu in gpus]
        name = f"CPU ({os.uname().machine})" if on_cpu else "an accelerator that NVML does not show"
        return [{"name": name, "memory": psutil.virtual_memory().total}]

    @staticmethod
    def free_host_memory() -> int:
        return host.free_memory()
