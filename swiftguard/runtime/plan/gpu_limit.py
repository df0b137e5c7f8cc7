"""`--memory-limit` on a GPU: torch's allocator is capped, so that it fails as it would on a smaller card."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any

from ..patches import after_import
from ..protocol import GpuLimit

# cuBLAS, cuDNN and NCCL allocate outside the allocator, and only later.
_LATER_OUTSIDE = 256 << 20
_MOST_GROWTH = 3 << 30  # more than this is a neighbour that NVML does not list
_WATCHED_STEPS = 2
_SUPERVISOR_SECONDS = 0.6  # in which it sees whether new memory is a neighbour's

caps: dict[int, Cap] = {}


def own_devices(torch: Any) -> range:
    """Touching another rank's device would leave a CUDA context on it."""
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)  # torchrun's, DeepSpeed's
    count = torch.cuda.device_count()
    return range(max(0, rank) % count, count, ranks)


def available(torch: Any, device: int, gpus_file: str | None) -> int:
    """How much of the device is the command's to use, as the supervisor reads it."""
    properties = torch.cuda.get_device_properties(device)
    try:
        with open(gpus_file or "") as file:
            gpus = json.load(file)
    except OSError:
        gpus = []
    # Old versions of torch give no UUID, and a MIG instance may give its card's.
    alike = [gpu for gpu in gpus[device : device + 1] if abs(gpu["total"] / properties.total_memory - 1) < 0.1]
    found = [gpu for gpu in gpus if str(getattr(properties, "uuid", "?")) in gpu["uuid"]] or alike
    return int(found[0]["free"] if found else properties.total_memory)


def outside(torch: Any, device: int, gpus_file: str | None) -> int:
    """What the command holds on the device beside this process's allocator: contexts, libraries and buffers."""
    used = available(torch, device, gpus_file) - torch.cuda.mem_get_info(device)[0]
    return max(0, int(used - torch.cuda.memory_reserved(device)))


class Cap:
    def __init__(self, torch: Any, device: int, size: int, gpus_file: str | None) -> None:
        self._torch, self._device, self._size, self._gpus_file = torch, device, size, gpus_file
        self._least = self.set_aside = self._outside() + _LATER_OUTSIDE  # the allocator gets the rest
        self._apply()

    def follow(self) -> int:
        """Move the cap by what has since been taken outside the allocator, or given back."""
        if self._wanted() > self.set_aside:
            time.sleep(_SUPERVISOR_SECONDS)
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
        open(limit.marker, "a").close()
        with contextlib.suppress(ImportError):  # torch 1
            _follow_the_first_steps()

    after_import("torch", lambda torch: torch.cuda._lazy_call(lambda: cap(torch)))


def _follow_the_first_steps() -> None:
    """By then every rank has its contexts and buffers, and later growth is more likely a neighbour's."""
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
