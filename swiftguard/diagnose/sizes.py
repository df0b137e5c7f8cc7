"""The sizes in an out-of-memory message."""

from __future__ import annotations

import re
from dataclasses import replace

from swiftguard.core import GIB, Failure, Kind

_SIZE = r"(\d{1,20}(?:\.\d{0,6})?) ?(bytes|[KMGTPE]i?B)"

_REQUESTED = (
    rf"(?:[Tt]ried|Unable|Failed) to (?:allocate|mmap|CUDA [cm]alloc(?: async)?) {_SIZE}",
    rf"(?:memory allocation of|Invalid buffer size:|Requested +:|Out of memory allocating) {_SIZE}",
    r"alloc of size (\d{1,20})() failed",
)
_CAPACITY = (
    rf"(?:total capaci?ty of|max allowed:|Device limit +:) {_SIZE}",
    rf"{_SIZE} total capacity",
    rf"Free memory on device \S* ?\([\d.]+/{_SIZE}",
)
_FREE = (rf"{_SIZE} (?:is )?free", r"Free memory on device \S* ?\((\d{1,9}\.?\d*)/[\d.]+ (GiB)")
_ALLOWED = (rf"{_SIZE} allowed;",)  # by set_per_process_memory_fraction
_UNUSED = (rf"{_SIZE} is reserved by PyTorch but unallocated",)
_RESERVED = (rf"{_SIZE} reserved in total",)
_ALLOCATED = (rf"{_SIZE} (?:already allocated|is allocated by PyTorch)",)
_THIS_PROCESS = (rf"this process has {_SIZE} memory in use",)
_ANY_PROCESS = rf"Process \d+ has {_SIZE} memory in use"

# The context and NCCL's buffers, which belong to the process but not to its allocator.
_MOST_OUTSIDE_ALLOCATOR = 3 * GIB


def with_sizes(failure: Failure, message: str) -> Failure:
    requested = _find(_REQUESTED, message)
    if failure.kind is not Kind.GPU_OOM:
        return replace(failure, requested=requested)
    capacity, free = _find(_CAPACITY, message), _find(_FREE, message)
    allocated, reserved, unused = (_find(patterns, message) for patterns in (_ALLOCATED, _RESERVED, _UNUSED))
    if allocated is not None and unused is not None:
        reserved = allocated + unused
    elif allocated is not None and reserved is not None:
        unused = max(0, reserved - allocated)
    others = None if capacity is None or free is None else _held_by_others(message, capacity - free, reserved)
    allowed = _find(_ALLOWED, message)
    if allowed is not None and reserved is not None and (free is None or allowed - reserved < free):
        capacity, free, others = allowed, max(0, allowed - reserved), None  # the cap was reached, not the card's end
    return replace(
        failure, requested=requested, capacity=capacity, free=free, reserved_unused=unused, held_by_others=others
    )


def _held_by_others(message: str, used: int, reserved: int | None) -> int | None:
    def could_be_own(size: int) -> bool:
        # Some drivers give a process 0 bytes, and WSL's gives it 2 ** 64.
        return max(1, (reserved or 0) * 0.99) <= size <= 2 * used

    stated = _find(_THIS_PROCESS, message)
    if stated is not None and could_be_own(stated):
        return max(0, used - stated)
    if reserved is None:
        return None
    # In a container torch cannot recognise its own process id, and lists itself among the others.
    listed = [_in_bytes(*size) for size in _spaced(_ANY_PROCESS).findall(message)]
    if stated is None and (own := min(filter(could_be_own, listed), default=None)):
        return max(0, used - own)
    # Where torch saw this process and no other, it takes more to suspect one in another container.
    share = 2 / 3 if stated is not None and not any(listed) else 1 / 4
    if used - reserved > max(2 * _MOST_OUTSIDE_ALLOCATOR, used * share):
        return used - reserved - _MOST_OUTSIDE_ALLOCATOR
    return None


def _spaced(pattern: str) -> re.Pattern[str]:
    """A message that was wrapped may have gained or lost a space between two words."""
    return re.compile(re.sub(r" [?+]?", " *", pattern))


def _find(patterns: tuple[str, ...], message: str) -> int | None:
    for pattern in patterns:
        if found := _spaced(pattern).search(message):
            return _in_bytes(found[1], found[2])
    return None


def _in_bytes(number: str, unit: str) -> int:
    # MPS writes GB and MB for powers of two.
    power = "KMGTPE".index(unit[0]) + 1 if unit.endswith("B") else 0
    return round(float(number) * (1 << 10 * power))
