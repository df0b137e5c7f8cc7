"""Keeping the inputs of checkpointed layers in host memory until the backward pass needs them."""

from __future__ import annotations

import os
from typing import Any, Callable

import torch

from ..shared.cgroups import free_memory

_MOST_TAKEN = 0.8  # of what the host has free


class HostStore:
    """For one forward pass. What the host has no room for stays on the device, since an OOM there can be caught."""

    def __init__(self) -> None:
        self._room: float | None = None

    def checkpoint(self, original: Callable[..., Any], function: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the hidden states move. The other inputs are the same for all layers."""
        if self._room is None:
            self._room = free_memory() * _MOST_TAKEN / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._room -= hidden.numel() * hidden.element_size()
        if self._room < 0:
            return original(function, hidden, *args, **kwargs)
        address, shape = hidden.data_ptr(), hidden.shape

        def pack(tensor: Any) -> tuple[Any, Any]:
            is_hidden = tensor.shape == shape and tensor.data_ptr() == address
            return tensor.detach().cpu() if is_hidden else tensor.detach(), tensor.device

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
            return original(function, hidden, *args, **kwargs)
