"""The GPUs that a command sees, through NVML."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

_ASK_CUDA = """
import ctypes
cuda, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    cuda.cuDeviceGetUuid(uuid, device)
    print(uuid.raw.hex())
"""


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

    def processes(self) -> dict[int, int]:
        """What each holds. In a container NVML may list the host's ids, no sizes, or one id for all."""
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
        except pynvml.NVMLError:
            return {}
        if len({process.pid for process in processes}) < len(processes):
            return {}
        return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}


def find_gpus() -> list[list[Gpu]] | None:
    """For each card, the card and then its MIG instances. None without NVML."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return None
    cards = []
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # forbidden or dead, and so unknown to CUDA
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            cards.append([_describe(handle), *map(_describe, _instances(handle))])
    return cards


def in_cudas_order(cards: list[list[Gpu]], variables: Mapping[str, str]) -> list[list[Gpu]]:
    """NVML counts by bus. CUDA by default puts the fastest first, and only its driver knows which that is."""
    if len({card[0].name for card in cards}) < 2 or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return cards
    # In a process of its own, since the driver reads its variables once and cannot be unloaded.
    env = {
        name: value for name, value in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    }
    try:
        answer = subprocess.run([sys.executable, "-IS", "-c", _ASK_CUDA], env=env, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return cards
    places = {uuid: place for place, uuid in enumerate(answer.stdout.decode().split())}
    return sorted(cards, key=lambda card: min(places.get(gpu.uuid[4:].replace("-", ""), len(cards)) for gpu in card))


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
