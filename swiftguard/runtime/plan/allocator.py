"""Turning torch's expandable segments on in a running process. Memory that is held stays where it is."""

from __future__ import annotations

import os
from typing import Any

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_LARGE = 2 << 20


def turn_on(trainer: Any) -> bool:
    """Whether it could. A choice in the environment stands, and vLLM's own memory pool conflicts with it."""
    if getattr(trainer.args, "use_vllm", False):
        return False
    options = next(filter(None, map(os.environ.get, _VARIABLES)), "").strip(", ")
    if trainer.args.device.type != "cuda" or "expandable_segments" in options or not _is_native():
        return False
    torch.cuda.empty_cache()
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    setter(f"{options},expandable_segments:True".lstrip(","))  # an option that is left out would be reset
    return True


def is_expandable(trainer: Any) -> bool | None:
    device = trainer.args.device
    if device.type != "cuda":
        return None
    if not _is_native():
        return False
    if _has_an_expandable_segment():
        return True
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    largest = max((block["size"] for block in blocks if block["state"] == "inactive"), default=0)
    needs_a_segment = torch.empty(largest + _LARGE, dtype=torch.uint8, device=device)
    found = _has_an_expandable_segment()
    del needs_a_segment
    torch.cuda.empty_cache()
    return found


def _is_native() -> bool:
    return bool(getattr(torch.cuda, "get_allocator_backend", lambda: "native")() == "native")


def _has_an_expandable_segment() -> bool:
    return any(segment.get("is_expandable") for segment in torch.cuda.memory_snapshot())
