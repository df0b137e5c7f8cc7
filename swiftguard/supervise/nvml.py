"""The GPUs that a command sees, through NVML."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    handle: Any

    def memory(self) -> tuple[int, int]:
        """Total and free. Versions of NVML disagree on what `used` includes, but not on `free`."""
        try:
            info = pynvml.nvmlDeviceGetMemoryInfo(self.handle)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise OSError(f"NVML cannot read {self.name}: {error}") from None
            host = psutil.virtual_memory()  # unified memory
            return host.total, host.available
        return info.total, info.free

    def used_by(self, pids: Collection[int]) -> int | None:
        """None where NVML cannot tell: in a container it lists the host's ids, or no sizes."""
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
        except pynvml.NVMLError:
            return None
        return sum(process.usedGpuMemory or 0 for process in processes if process.pid in pids) or None


def find_gpus() -> list[list[Gpu]] | None:
    """For each card, the card and then its MIG instances. None without NVML."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return [[_describe(handle), *map(_describe, _instances(handle))] for handle in handles]
    except pynvml.NVMLError:
        return None


def visible(cards: list[list[Gpu]], selection: str | None) -> list[Gpu]:
    """By CUDA's rules for CUDA_VISIBLE_DEVICES, which NVML ignores."""
    # A card that is split into instances is used through its first one.
    usable = [card[min(1, len(card) - 1)] for card in cards]
    if selection is None:
        return usable
    by_uuid = {gpu.uuid: gpu for card in cards for gpu in card} | {
        card[0].uuid: gpu for card, gpu in zip(cards, usable, strict=True)
    }
    chosen: list[Gpu] = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isdecimal():
            matches = usable[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for uuid, gpu in by_uuid.items() if entry[:4] in ("GPU-", "MIG-") and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0].uuid in (gpu.uuid for gpu in chosen):
            return []
        chosen += matches
    return chosen


def _instances(card: Any) -> Iterator[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(pynvml.NVMLError):  # an empty slot
                    yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _describe(handle: Any) -> Gpu:
    def text(query: Any, fallback: str) -> str:
        try:
            value = query(handle)
        except pynvml.NVMLError:
            return fallback
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    return Gpu(text(pynvml.nvmlDeviceGetName, "GPU"), text(pynvml.nvmlDeviceGetUUID, f"unknown-{id(handle)}"), handle)
