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
from swiftguard.runtime.plan.holders import marked_ids
from swiftguard.runtime.shared import cgroups
from swiftguard.supervise import host

if TYPE_CHECKING:
    from swiftguard.supervise.nvml import Gpu

_NVIDIA_FILE = "/dev/nvidia0"
_ACCELERATOR_FILES = (_NVIDIA_FILE, "/dev/kfd", "/dev/davinci_manager")
_RELEASE_SECONDS = 15
_SLACK = 128 * MIB
_SANDBOX_PID = 1  # under which some sandboxes list any process
_TIMELINE_POINTS = 240


class Monitor:
    """Watches the host. It is also what is left for an accelerator that NVML does not show."""

    def __init__(self, limit: int | None = None, data_limit: int | None = None) -> None:
        self.limit = limit
        self.data_limit = data_limit  # RLIMIT_DATA for each process
        self.used: int | None = None  # at the last sample
        self.peak: int | None = None
        self.may_guess: Callable[[], bool] = lambda: True  # that new memory of an unknown owner is the command's
        self.timeline: list[tuple[float, int]] = []
        self._seconds_a_point = 0.2
        self._segments: dict[int, host.DataSegment] = {}

    def sample(self, processes: Sequence[psutil.Process], seconds: float) -> None:
        used = self.used = self._read(processes)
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
        """Name the GPUs to the probe in this file, beside which it marks the ids that NVML gives its processes."""

    def excess(self) -> Failure | None:
        """The failure to end the launch with, if it is over a limit that nothing else enforces."""
        return None

    def wait_for_release(self, should_stop: Callable[[], object]) -> None:
        """Until the memory of the ended launch is free."""

    def blame_neighbour(self, failure: Failure) -> Failure:
        """`held_by_others` stays only if that is why the launch failed."""
        blamed = failure.held_by_others and failure.capacity and failure.held_by_others > failure.capacity / 2
        return failure if blamed else replace(failure, held_by_others=None)


class GpuMonitor(Monitor):
    """Counts what NVML lists for the command's processes, or else the fall in each device's free memory."""

    def __init__(self, gpus: Sequence[Gpu], memory_limit: int | None) -> None:
        self._gpus = gpus
        self._memory_limit = memory_limit
        self._totals, self._free_at_start = zip(*(gpu.memory() for gpu in gpus), strict=True)
        self._used = [0] * len(gpus)  # since the start, by anyone
        self._own = [0] * len(gpus)
        self._peaks = [0] * len(gpus)
        self._release_deadline = inf
        self._holders_at_start = [gpu.processes() for gpu in gpus]
        self._pids: set[int] = set()
        self._is_listed = False  # NVML has been seen to list a process of the command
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
        pids = {process.pid for process in processes}
        if self._used != before or pids != self._pids:
            self._pids = pids
            self._tell_whose_it_is()
        self._peaks = list(map(max, self._peaks, self._own))
        tightest = min(
            self._in_use(), key=lambda device: self._limit_of(self._free_at_start[device]) - self._peaks[device]
        )
        self.limit = self._limit_of(self._free_at_start[tightest])
        return self._own[tightest]

    def _tell_whose_it_is(self) -> None:
        ids = self._pids | marked_ids(str(self._shared)) if self._shared else self._pids
        holders = [gpu.processes() for gpu in self._gpus]
        if not self._is_listed and any(ids & listed.keys() for listed in holders):
            self._is_listed = True
            self._forget_the_guesses()
        if self._is_listed:
            self._own = [sum(size for pid, size in listed.items() if pid in ids) for listed in holders]
        elif self.may_guess():
            self._own = [self._guess(device, listed) for device, listed in enumerate(holders)]
        else:
            self._forget_the_guesses()

    def _guess(self, device: int, holders: Mapping[int, int]) -> int:
        """All that has been taken since the start, but by processes that are known to be others."""
        if not holders:
            return self._used[device]
        others = {*self._holders_at_start[device], *filter(psutil.pid_exists, holders.keys() - {_SANDBOX_PID})}
        return sum(size for pid, size in holders.items() if pid not in others)

    def _forget_the_guesses(self) -> None:
        self._own = [0] * len(self._gpus)
        self._peaks = [0] * len(self._gpus)
        self.peak = None
        self.timeline = []

    def share(self, path: Path) -> None:
        self._shared = path
        gpus = [{"uuid": gpu.uuid, "total": total} for gpu, total in zip(self._gpus, self._totals, strict=True)]
        with contextlib.suppress(OSError):  # the probe then does without NVML
            path.write_text(json.dumps(gpus))

    def excess(self) -> Failure | None:
        for gpu, own in zip(self._gpus, self._own, strict=True):
            if self._memory_limit and own > self._memory_limit:
                message = f"used {own // MIB} MiB of {gpu.name}, over the --memory-limit"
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
            limit = given or cgroups.free_memory() // ranks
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
