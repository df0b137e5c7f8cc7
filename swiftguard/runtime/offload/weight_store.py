"""Where a streamed matrix waits: in pinned memory while the host has room, and else in a file that is mapped."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import tempfile
import weakref
from typing import Any

import torch

from .host_memory import MOST_TAKEN, free_for_a_rank

_RESERVE = 4 << 30  # for a rank's data, its workers and its saves


class WeightStore:
    """Nothing in it is ever changed in place, so that files stay as they are, and copies of a model can share it."""

    def __init__(self) -> None:
        self.pinned = 0  # bytes

    @functools.cached_property
    def room(self) -> int:
        """For pinning."""
        return max(0, int(free_for_a_rank() * MOST_TAKEN) - _RESERVE)

    def pinned_copy(self, on_card: Any) -> Any:
        """None if there is no room. torch's own pinned memory would be up to twice as large, and never go back."""
        size = on_card.nbytes
        if self.pinned + size > self.room:
            return None
        memory = _locked(size, on_card.device) if _has_room_for(size) else None
        if memory is None:
            self.room = self.pinned
            return None
        copy = torch.frombuffer(memory, dtype=on_card.dtype).view(on_card.shape)
        self.pinned += size
        weakref.finalize(copy, self._unlock, memory, copy.data_ptr(), on_card.device).atexit = False
        return copy.copy_(on_card)

    def _unlock(self, memory: mmap.mmap, address: int, device: Any) -> None:
        torch.cuda.synchronize(device)  # a copy may still be reading it
        torch.cuda.cudart().cudaHostUnregister(address)
        self.pinned -= len(memory)


STORE = WeightStore()


def is_mapped(tensor: Any) -> bool:
    """Its pages are then the file cache's, which the kernel takes back before it kills anything."""
    return not tensor.untyped_storage().resizable()


def on_the_host(tensor: Any) -> Any:
    """One that is in no file, since it was cast or changed, goes to a nameless one where the host is short."""
    tensor = tensor.detach().cpu().contiguous()
    if is_mapped(tensor) or _has_room_for(tensor.nbytes):
        return tensor
    with tempfile.TemporaryFile(dir=os.environ.get("TMPDIR") or "/var/tmp") as file:  # /tmp is often memory itself
        file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        storage = torch.UntypedStorage.from_file(f"/proc/self/fd/{file.fileno()}", False, tensor.nbytes)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape)


def _has_room_for(size: int) -> bool:
    return free_for_a_rank() - size > _RESERVE


def _locked(size: int, device: Any) -> mmap.mmap | None:
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # or each of a loader's workers would get a copy
    except OSError:
        return None
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    if not int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
        return memory
    with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel
        torch.ones(1, device=device)
    return None
