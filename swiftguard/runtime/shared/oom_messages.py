"""The exceptions that report a failed allocation. The guard and `diagnose` both go by these, and need no torch for it.

Each pattern is searched for in `ClassName: message`.
"""

from __future__ import annotations

import re

ON_THE_HOST = (
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    r"^(?:[\w.]+\.)?(?:(?:_?Array|Arrow)?MemoryError)+\b|std::bad_alloc|[Cc]annot allocate memory(?! in static TLS)",
    r"\b(?:m|re)alloc of size \d+ failed|paging file is too small|页面文件太小|无法分配内存",
)
# oneDNN got no page for a kernel's code. Without a limit on memory, the cause is rather a ban on running such code.
UNDER_A_LIMIT = r"could not create a primitive$"
ON_A_DEVICE = (
    r"(?:CUDA|HIP|NPU|XPU|MLU|MUSA|MPS backend) out of memory|^(?:[\w.]+\.)?OutOfMemoryError\b",
    r"(?i:cuda|hip|triton|nccl).{0,120}out of memory|(?:cuda|hip)Error(?:MemoryAlloc|OutOfMemory)",
    r"Allocation on device(?: \d+ would exceed| *$)",  # cudaMallocAsync
    r"DEVICE_ALLOCATION_FAILED|(?:CUDA_ERROR|NPU)_OUT_OF_MEM|Failed to CUDA (?:c|m)alloc (?:async )?\d+ bytes",
    r"OUT_OF_DEVICE_MEMORY|Invalid buffer size: [\d.]+ Gi?B|ACL_ERROR_RT_MEMORY_ALLOC|code is 207001",
    # While it composes its OOM message, torch asks NVML for the device's processes, which MIG and Jetson refuse.
    r"NVML_SUCCESS == .{0,200}INTERNAL ASSERT FAILED at .{0,300}CUDACachingAllocator\.cpp",
)
# A library could not start: for want of device memory, unless a kernel had already failed.
IN_A_LIBRARY = r"(?:_STATUS|CUFFT)_ALLOC_FAILED|miopenStatusAllocFailed"
# Whatever the device reports after one of these means nothing.
BROKEN_CONTEXT = r"device-side assert triggered|an illegal memory access|uncorrectable ECC error"


def says(text: str, *patterns: str) -> bool:
    return any(re.search(pattern, text, re.MULTILINE) for pattern in patterns)
