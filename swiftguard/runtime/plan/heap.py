"""Keeping freed host memory from one piece to the next, as torch's allocator does on a card.

glibc gives it back after each backward pass, and getting it again takes a quarter of a step on the CPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any, Iterator

from .meters import UNLIMITED, room

_TRIM_THRESHOLD = -1  # mallopt's names for its options
_MMAP_THRESHOLD = -3
_NEVER = -1
_LARGEST_BLOCK = 32 << 20  # that glibc lets the heap serve


@contextlib.contextmanager
def kept(device: Any) -> Iterator[None]:
    """Not under a limit, which what is kept would count against. A choice in the environment stands."""
    libc = ctypes.CDLL(None)
    is_chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if device.type != "cpu" or is_chosen or not hasattr(libc, "malloc_trim") or room(device) < UNLIMITED:
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)  # where glibc's own adjustment ends
        libc.malloc_trim(0)
