"""What the command's own processes hold on a card, as NVML lists them. The card's free memory cannot tell whose it is.

The supervisor names the cards in a file. Beside that file each process leaves a mark with the id under which NVML
lists it, which in a container is not its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import glob
import json
import os
from typing import Any, Iterator

_MOST_PROCESSES = 1024
_MOST_INSTANCES = 7
_NO_SIZE = (1 << 64) - 1
_PAGE = 2 << 20
_TRIES = 5


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("size", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2))


def marked_ids(gpus_file: str) -> set[int]:
    return {int(path.rpartition("-")[2]) for path in glob.glob(f"{glob.escape(gpus_file)}.holder-*")}


class Holders:
    def __init__(self, torch: Any, device: int, gpus_file: str | None) -> None:
        self._torch, self._device, self._gpus_file = torch, device, gpus_file
        self._handle = _handle_of(_uuid_of(torch, device, gpus_file))
        torch.cuda.mem_get_info(device)  # makes the context, without which NVML lists no process
        self._id = os.getpid() if os.getpid() in self._listed() else self._find_own_id()
        if gpus_file and self._id is not None:
            with contextlib.suppress(OSError):
                open(f"{gpus_file}.holder-{self._id}", "a").close()

    def own(self) -> int | None:
        """None where NVML does not say."""
        listed = self._listed()
        if self._id not in listed:
            return None
        ids = {self._id, *marked_ids(self._gpus_file or "")}
        return sum(size for pid, size in listed.items() if pid in ids)

    def _listed(self) -> dict[int, int]:
        processes = (_Process * _MOST_PROCESSES)()
        count = ctypes.c_uint(_MOST_PROCESSES)
        if not _ask("nvmlDeviceGetComputeRunningProcesses_v3", self._handle, ctypes.byref(count), processes):
            return {}
        found = processes[: count.value]
        ids = [process.pid for process in found]  # some sandboxes give all processes one id
        return {
            process.pid: process.size for process in found if process.size < _NO_SIZE and ids.count(process.pid) == 1
        }

    def _find_own_id(self) -> int | None:
        """That of the one process that takes and returns a block of a chance size just when this one does."""
        cuda = self._torch.cuda
        if not self._listed():
            return None
        try:
            for _ in range(_TRIES):
                if len(found := self._moved_by_a_block((16 + os.urandom(1)[0] % 64) * _PAGE)) == 1:
                    return found[0]
        except RuntimeError:  # the card is full
            pass
        finally:
            cuda.reset_peak_memory_stats(self._device)  # trainers log their peak
        return None

    def _moved_by_a_block(self, size: int) -> list[int]:
        cuda = self._torch.cuda
        native = self._torch._C  # torch's public calls for these do nothing while CUDA starts, as it may now

        def reserved() -> int:
            return int(native._cuda_memoryStats(self._device)["reserved_bytes"]["all"]["current"])

        native._cuda_emptyCache()
        before = self._listed()
        reserved_before = reserved()
        # On a stream of its own it cannot be cut from memory that the allocator already has.
        block = cuda.caching_allocator_alloc(size, self._device, cuda.Stream(self._device))
        during = self._listed()
        taken = reserved() - reserved_before
        cuda.caching_allocator_delete(block)
        native._cuda_emptyCache()
        after = self._listed()

        def has_moved(pid: int) -> bool:
            return all(abs(during[pid] - other.get(pid, 0) - taken) <= 2 * _PAGE for other in (before, after))

        return list(filter(has_moved, during)) if taken else []


def _uuid_of(torch: Any, device: int, gpus_file: str | None) -> str | None:
    properties = torch.cuda.get_device_properties(device)
    try:
        with open(gpus_file or "") as file:
            gpus = json.load(file)
    except OSError:
        return None
    # Old versions of torch give no UUID, and a MIG instance may give its card's.
    alike = [gpu for gpu in gpus[device : device + 1] if abs(gpu["total"] / properties.total_memory - 1) < 0.1]
    found = [gpu for gpu in gpus if str(getattr(properties, "uuid", "?")) in gpu["uuid"]] or alike
    return str(found[0]["uuid"]) if found else None


@functools.lru_cache(maxsize=None)
def _nvml() -> Any:
    """The trainer's environment need not hold pynvml."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library


def _ask(function: str, *arguments: Any) -> bool:
    call = getattr(_nvml(), function, None)
    return call is not None and None not in arguments and call(*arguments) == 0


def _handle_of(uuid: str | None) -> ctypes.c_void_p | None:
    text = ctypes.create_string_buffer(96)
    for handle in _handles() if uuid else ():
        if _ask("nvmlDeviceGetUUID", handle, text, len(text)) and text.value.decode() == uuid:
            return handle
    return None


def _handles() -> Iterator[ctypes.c_void_p]:
    """Of every card, and of its MIG instances."""
    count = ctypes.c_uint()
    _ask("nvmlDeviceGetCount_v2", ctypes.byref(count))
    for index in range(count.value):
        card = ctypes.c_void_p()
        if _ask("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(card)):
            yield card
            for place in range(_MOST_INSTANCES):
                instance = ctypes.c_void_p()
                if _ask("nvmlDeviceGetMigDeviceHandleByIndex", card, place, ctypes.byref(instance)):
                    yield instance
