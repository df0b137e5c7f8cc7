"""`--memory-limit` on a GPU: torch's allocator is capped, so that it fails as it would on a smaller card."""

from __future__ import annotations

import os
from typing import Any

from .patches import after_import

# cuBLAS, cuDNN and NCCL allocate outside the allocator, and only later.
_LATER_OUTSIDE = 256 << 20

set_aside: dict[int, int] = {}  # for each capped device, the part of the limit that the allocator does not get


def own_devices(torch: Any) -> range:
    """Touching another rank's device would leave a CUDA context on it."""
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)  # torchrun's, DeepSpeed's
    count = torch.cuda.device_count()
    return range(max(0, rank) % count, count, ranks)


def watched(torch: Any, device: int, gpus: list[dict[str, Any]]) -> dict[str, Any] | None:
    """What the supervisor read for this device before the launch. CUDA and NVML may number devices differently."""
    uuid = str(getattr(torch.cuda.get_device_properties(device), "uuid", "?"))
    by_position = gpus[device] if device < len(gpus) else None
    return next((gpu for gpu in gpus if uuid in gpu["uuid"]), by_position)


def enforce(hooks: dict[str, Any]) -> None:
    def cap(torch: Any) -> None:
        for device in own_devices(torch):
            free, total = torch.cuda.mem_get_info(device)
            gpu = watched(torch, device, hooks["gpus"])
            set_aside[device] = max(0, (gpu["free"] if gpu else total) - free) + _LATER_OUTSIDE
            share = (hooks["gpu_limit"]["size"] - set_aside[device]) / total
            torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), device)
        open(hooks["gpu_limit"]["marker"], "a").close()

    after_import("torch", lambda torch: torch.cuda._lazy_call(lambda: cap(torch)))
