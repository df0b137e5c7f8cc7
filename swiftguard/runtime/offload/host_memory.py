"""Keeping the inputs of checkpointed layers in host memory until the backward pass needs them."""

from __future__ import annotations

import logging
import os
import weakref
from typing import Any, Callable

import torch

from ..shared.cgroups import free_memory

MOST_TAKEN = 0.8  # of what the host has free
_BLOCK = 16 << 20  # torch rounds pinned memory up to a power of two and keeps it, so equal blocks waste least


def free_for_a_rank() -> int:
    return free_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class Pinned:
    """The page-locked memory of a training. torch keeps it for later steps, and the host counts it as taken."""

    def __init__(self) -> None:
        self.most = 0  # bytes that were in use at once
        self._has_failed = False
        self._most_free = 0

    def room(self) -> float:
        """What torch has kept is ours again. What could not be pinned is free already, and must not count twice."""
        free = free_for_a_rank()
        self._most_free = max(self._most_free, free)
        return min(free + self.most, self._most_free) * MOST_TAKEN

    def like(self, tensor: Any) -> Any:
        if not self._has_failed:
            try:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            except RuntimeError as error:
                self._has_failed = True
                reason = str(error).partition("\n")[0]
                logging.getLogger("swiftguard").warning("swiftguard: activation_offload pins no memory: %s", reason)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


class _Parcel:
    """One layer's input on a CUDA device. It travels on a stream of its own, while the layers compute.

    Its memory on the device is let go only once the computing stream has been told to wait for the copy. So the
    allocator can hand it out again at once, which it could not after `record_stream`.
    """

    def __init__(self, tensor: Any, pinned: Pinned, side: Any, earlier: Callable[[], _Parcel | None]) -> None:
        self._copied: Any = None
        self._main = torch.cuda.current_stream(tensor.device)
        self._side = side
        self._earlier = earlier
        self._shape = tensor.shape
        self._on_device = tensor.contiguous()
        self._blocks = [pinned.like(part) for part in self._parts()]
        self.size = tensor.numel() * tensor.element_size()
        self._copy(self._blocks, self._parts())

    def __del__(self) -> None:
        self.let_go()  # after an OOM, a copy may still be under way

    def let_go(self) -> Any:
        if self._copied is not None:
            self._main.wait_event(self._copied)
        tensor = getattr(self, "_on_device", None)
        self._copied = None
        self._on_device = None
        return tensor

    def fetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty(self._shape, dtype=self._blocks[0].dtype, device=self._main.device)
            self._copy(self._parts(), self._blocks)

    def take(self) -> Any:
        self.fetch()
        tensor = self.let_go()
        if earlier := self._earlier():
            earlier.fetch()
        return tensor

    def _parts(self) -> Any:
        return self._on_device.view(-1).split(_BLOCK // self._on_device.element_size())

    def _copy(self, targets: Any, sources: Any) -> None:
        self._side.wait_stream(self._main)
        with torch.cuda.stream(self._side):
            for target, source in zip(targets, sources):
                target.copy_(source, non_blocking=True)
        self._copied = self._side.record_event()


class _PlainParcel:
    """On any other accelerator."""

    def __init__(self, tensor: Any) -> None:
        self._device = tensor.device
        self._on_host = tensor.cpu()
        self.size = tensor.numel() * tensor.element_size()

    def take(self) -> Any:
        return self._on_host.to(self._device)


class HostStore:
    """For one step. What the host has no room for stays on the device, since an OOM there can be caught."""

    def __init__(self, pinned: Pinned) -> None:
        self._pinned = pinned
        self._room: float | None = None
        self._streams: dict[Any, Any] = {}
        self._parcels: weakref.WeakSet[_Parcel | _PlainParcel] = weakref.WeakSet()
        self._latest: Callable[[], _Parcel | None] = lambda: None

    def send(self, hidden: Any) -> Any:
        """Gives the hooks under which a layer's checkpoint keeps the copy of its `hidden` states, or None.

        The copy starts now, since a reentrant checkpoint saves its inputs only after the layer has run. The other
        inputs are the same for all layers, and stay.
        """
        if latest := self._latest():
            latest.let_go()
        if self._room is None:
            self._room = self._pinned.room()
        taken = sum(parcel.size for parcel in self._parcels) + hidden.numel() * hidden.element_size()
        if taken > self._room:
            return None
        self._pinned.most = max(self._pinned.most, taken * hidden.is_cuda)
        parcel = self._parcel_of(hidden.detach())
        identity = hidden.shape, hidden.data_ptr()

        def pack(tensor: Any) -> Any:
            return parcel if (tensor.shape, tensor.data_ptr()) == identity else tensor.detach()

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda own: own if torch.is_tensor(own) else own.take())

    def _parcel_of(self, tensor: Any) -> _Parcel | _PlainParcel:
        parcel: _Parcel | _PlainParcel
        if tensor.is_cuda:
            if tensor.device not in self._streams:
                self._streams[tensor.device] = torch.cuda.Stream(tensor.device)
            parcel = _Parcel(tensor, self._pinned, self._streams[tensor.device], self._latest)
            self._latest = weakref.ref(parcel)
        else:
            parcel = _PlainParcel(tensor)
        self._parcels.add(parcel)
        return parcel
