"""Keeping the inputs of checkpointed layers in host memory until the backward pass needs them."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any, Callable

import torch

_MOST_TAKEN = 0.8  # of what the host has free
# By a cgroup's controller, which version 2 does not name: the file with the limit, and what cannot be reclaimed.
_CGROUPS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


class HostStore:
    """For one forward pass. What the host has no room for stays on the device, since an OOM there can be caught."""

    def __init__(self) -> None:
        self._room: float | None = None

    def checkpoint(self, original: Callable[..., Any], function: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the hidden states move. The other inputs are the same for all layers."""
        if self._room is None:
            self._room = _free_on_the_host() * _MOST_TAKEN / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._room -= hidden.numel() * hidden.element_size()
        if self._room < 0:
            return original(function, hidden, *args, **kwargs)
        address, shape = hidden.data_ptr(), hidden.shape

        def pack(tensor: Any) -> tuple[Any, Any]:
            is_hidden = tensor.shape == shape and tensor.data_ptr() == address
            return tensor.detach().cpu() if is_hidden else tensor.detach(), tensor.device

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
            return original(function, hidden, *args, **kwargs)


def _free_on_the_host() -> int:
    """Within the limit of each cgroup above this process, as of a container or a Slurm job."""
    free = _number(Path("/proc/meminfo"), "MemAvailable:") << 10
    with contextlib.suppress(OSError):
        for controller, path in re.findall(r"(?m)^\d+:(memory|):/(.*)", Path("/proc/self/cgroup").read_text()):
            limit, held = _CGROUPS[controller]
            for group in (Path(path), *Path(path).parents):
                folder = Path("/sys/fs/cgroup", controller, group)
                with contextlib.suppress(OSError, ValueError):
                    free = min(free, int((folder / limit).read_text()) - _number(folder / "memory.stat", held))
    return free


def _number(file: Path, name: str) -> int:
    (digits,) = re.findall(rf"(?m)^{name}\s+(\d+)", file.read_text())
    return int(digits)
