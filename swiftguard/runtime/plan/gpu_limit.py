"""`--memory-limit` on a GPU: torch's allocator is capped, so that it fails as it would on a smaller card."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from typing import Any

from ..patches import after_import
from ..shared.protocol import GpuLimit
from .holders import Holders

PROMISE = ".promised"  # added to the marker's name: torch is installed, so a cap will come before any of its memory

# cuBLAS, cuDNN and NCCL allocate outside the allocator, and only later.
_LATER_OUTSIDE = 256 << 20
_USUAL_CONTEXT = 512 << 20  # stands in where NVML does not say what a process holds
_MOST_GROWTH = 3 << 30
_WATCHED_STEPS = 2

caps: dict[int, Cap] = {}
_holders = functools.lru_cache(maxsize=None)(Holders)


def own_devices(torch: Any) -> range:
    """Touching another rank's device would leave a CUDA context on it."""
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)  # torchrun's, DeepSpeed's
    count = torch.cuda.device_count()
    return range(max(0, rank) % count, count, ranks)


def available(torch: Any, device: int, gpus_file: str | None) -> int:
    """How much of the device is the command's to use: what it holds, and what is free."""
    held = outside(torch, device, gpus_file) + torch.cuda.memory_reserved(device)
    return int(held + torch.cuda.mem_get_info(device)[0])


def outside(torch: Any, device: int, gpus_file: str | None) -> int:
    """What the command holds on the device beside this process's allocator: contexts, libraries and buffers."""
    own = _holders(torch, device, gpus_file).own()
    return _USUAL_CONTEXT if own is None else max(0, int(own - torch.cuda.memory_reserved(device)))


class Cap:
    def __init__(self, torch: Any, device: int, size: int, gpus_file: str | None) -> None:
        self._torch, self._device, self._size, self._gpus_file = torch, device, size, gpus_file
        self._least = self.set_aside = self._outside() + _LATER_OUTSIDE  # the allocator gets the rest
        self._apply()

    def follow(self) -> int:
        """Move the cap by what has since been taken outside the allocator, or given back."""
        if (wanted := self._wanted()) != self.set_aside:
            self.set_aside = wanted
            self._apply()
            self._torch.cuda.empty_cache()
        return self.set_aside

    def _outside(self) -> int:
        return outside(self._torch, self._device, self._gpus_file)

    def _wanted(self) -> int:
        return max(self._least, min(self._outside(), self._least + _MOST_GROWTH))

    def _apply(self) -> None:
        share = (self._size - self.set_aside) / self._torch.cuda.mem_get_info(self._device)[1]
        self._torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), self._device)


def enforce(limit: GpuLimit, gpus_file: str | None) -> None:
    def cap(torch: Any) -> None:
        caps.update({device: Cap(torch, device, limit.size, gpus_file) for device in own_devices(torch)})
        _touch(limit.marker)
        with contextlib.suppress(ImportError):  # torch 1
            _follow_the_first_steps()

    installed = importlib.util.find_spec("torch")
    if installed and installed.has_location:  # and not just a folder of that name
        _touch(limit.marker + PROMISE)
    after_import("torch", lambda torch: torch.cuda._lazy_call(lambda: cap(torch)))


def _touch(path: str) -> None:
    with contextlib.suppress(OSError):  # a job that has outlived its launch finds the folder gone
        open(path, "a").close()


def _follow_the_first_steps() -> None:
    """By then every rank has its contexts and buffers."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    steps = 0

    def before_step(*_: Any) -> None:
        nonlocal steps
        if steps < _WATCHED_STEPS:  # a hook cannot remove itself
            steps += 1
            with contextlib.suppress(RuntimeError):
                for cap in caps.values():
                    cap.follow()

    register_optimizer_step_pre_hook(before_step)
