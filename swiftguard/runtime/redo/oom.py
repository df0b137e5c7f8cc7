"""Telling a failed allocation from other errors, and getting its memory back."""

from __future__ import annotations

import contextlib
import gc
import re
import resource
import traceback
from typing import Any, Iterator

import torch

_ON_A_CARD = re.compile(r"CUDA out of memory|CUBLAS_STATUS_ALLOC_FAILED|NVML_SUCCESS == r INTERNAL ASSERT")
_ON_THE_HOST = re.compile(r"can't allocate memory|not enough memory|std::bad_alloc")


def is_oom(error: BaseException, device: Any) -> bool:
    if device.type == "cpu":
        return isinstance(error, MemoryError) or bool(_ON_THE_HOST.search(str(error)))
    return isinstance(error, RuntimeError) and bool(_ON_A_CARD.search(str(error)))


def described(error: BaseException) -> str:
    """Its traceback as text. The frames hold the failed step's activations, and are emptied."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def release() -> None:
    # A backward pass that failed leaves its tasks in autograd's queue, with their graph, until the next one begins.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).neg().backward()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextlib.contextmanager
def on_the_host_too(device: Any, limit: int | None) -> Iterator[None]:
    """While it lasts, too large an allocation fails as it would on a card, and does not wake the OOM killer."""
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    is_needed = device.type == "cpu" and limit and usual[0] == resource.RLIM_INFINITY
    if is_needed and limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, usual[1]))
    try:
        yield
    finally:
        if is_needed:
            resource.setrlimit(resource.RLIMIT_DATA, usual)
