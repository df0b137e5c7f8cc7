"""The messages that report a failure. A new message is one row; the first row that matches decides.

An exception that a training step can raise for want of memory belongs in `runtime/shared/oom_messages.py`.
"""

from __future__ import annotations

import re
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

from swiftguard.core import Kind
from swiftguard.runtime.shared import oom_messages


class Priority(IntEnum):
    """Of the reports since training last advanced, the highest is the cause; of equals, the first."""

    CONSEQUENCE = 1  # what the other ranks and the launcher say when one rank fails
    STOPPED = 2  # a signal or a time limit, which may be someone cleaning up after the real failure
    ERROR = 3
    FIRST_TO_DIE = 4  # the launcher names the process that ended first
    SYMPTOM = 5  # a library could not start: for want of memory, unless a kernel had already failed
    CAUSE = 6


class Signature(NamedTuple):
    kind: Kind
    priority: Priority
    pattern: str
    printed: bool = False  # also counts outside an exception, where it must match from the start of the line
    killed: bool = False  # from outside, so the traceback says nothing of the phase
    in_vllm: bool = False
    elsewhere: bool = False  # in another process, likewise

    @property
    def is_memory(self) -> bool:
        return self.kind in (Kind.GPU_OOM, Kind.HOST_OOM, Kind.SHM_EXHAUSTED)


_kill = partial(Signature, printed=True, killed=True)

_GPU = Kind.GPU_OOM, Priority.CAUSE
_HOST = Kind.HOST_OOM, Priority.CAUSE
_SHM = Kind.SHM_EXHAUSTED, Priority.CAUSE
_FATAL = Kind.OTHER_ERROR, Priority.CAUSE
_ERROR = Kind.OTHER_ERROR, Priority.ERROR
_STOPPED = Kind.OTHER_ERROR, Priority.STOPPED
_CONSEQUENCE = Kind.OTHER_ERROR, Priority.CONSEQUENCE
_KILLED_FIRST = Kind.KILLED, Priority.FIRST_TO_DIE
_KILLED = Kind.KILLED, Priority.STOPPED

ALLOCATOR_MESSAGE = r"(?:CUDA|HIP|NPU|XPU|MLU|MUSA) out of memory\. Tried to allocate"
# A kernel prints it. The exception that follows is whatever the next call into the device makes of it.
KERNEL_ASSERTION = r"block: \[[\d,]+\], thread: \[[\d,]+\],? Assertion `|Device-side assertion `"

# Any lead that opens no quotation.
_LEAD = r"[^'\"`{]{0,200}?"
# As a launcher or a platform words it, up to the number or the name.
EXIT_CODE = (
    r"(?:(?i:(?:exit(?:ed)?|return(?:ed)?|error|(?:fail|end|terminat)ed)(?: with)?[ _-]?(?:code|status)|exited with)"
    r"|退出码|返回码|错误码)(?: is| was|[为是])?[ :=：]*"
)
_SIGNAL = r"(?:\b(?:by|with|[Rr]eceived|killed|died)[ :(]+)(?:signal:? |(?=SIG))"

SIGNATURES = (
    # Shared memory
    Signature(*_SHM, r"Unexpected bus error encountered in worker", printed=True, elsewhere=True),
    Signature(*_SHM, r"DataLoader worker .{0,30}killed by signal: Bus error", elsewhere=True),
    Signature(*_SHM, r"unable to (?:write to|open shared memory object|resize) (?:file )?</torch_(?!.*open files)"),
    Signature(*_SHM, r"unable to allocate shared memory|No space left on device: '/(?:dev/shm|psm_)"),
    Signature(*_SHM, r"(?:.{0,120}NCCL WARN )?Error while creating shared memory segment", printed=True),
    Signature(*_SHM, r".{0,120}NCCL WARN .{0,40}(?:failed to extend /dev/shm|posix_fallocate failed)", printed=True),
    # Host memory: killed
    _kill(*_HOST, _LEAD + r"Detected \d+ oom[-_]kill event"),
    _kill(*_HOST, r"srun: error: .{0,200}Out Of Memory"),
    _kill(*_HOST, r"slurmstepd.{0,80}[Ee]xceeded (?:\w+ ){0,2}memory limit"),
    _kill(*_HOST, r"State: OUT_OF_MEMORY|TERM_MEMLIMIT|=*>* ?PBS: job killed: v?mem"),
    _kill(*_HOST, _LEAD + r"[Oo]ut of memory: Kill(?:ed)? process \d|oom-kill:constr"),
    _kill(*_HOST, r"(?:Reason: +|\S+ +\d+/\d+ +)?OOMKilled(?:$|\s+[\d(])"),
    _kill(*_HOST, _LEAD + r"(?:(?:was|been|got|[Rr]eason[:=]) ?OOM[- ]?[Kk]illed|\(OOMKilled\))"),
    _kill(*_HOST, r"\"?OOMKilled\"?[:=] ?true|\S+: .{0,40}killed by the OOM killer"),
    _kill(*_HOST, _LEAD + r"killed due to (?:the node running low on memory|memory pr)"),
    _kill(*_HOST, r".{0,200}Please use an instance type with more memory"),  # SageMaker
    _kill(*_HOST, _LEAD + r"The replica \S+ ran out-of-memory"),  # Vertex AI
    Signature(*_HOST, r"ray\.exceptions\.OutOfMemoryError", killed=True),
    Signature(*_HOST, r"DataLoader worker .{0,30}killed by signal: Killed", killed=True),
    # Host memory: a failed allocation
    *(Signature(*_HOST, pattern) for pattern in oom_messages.ON_THE_HOST),
    Signature(*_HOST, r"terminate called after throwing an instance of '(?:std::|St9)bad_alloc", printed=True),
    Signature(*_HOST, r"memory allocation of \d+ bytes failed", printed=True),
    Signature(*_HOST, r"OpenBLAS(?: error)?: (?:Memory allocation still failed|malloc failed)", printed=True),
    Signature(*_HOST, r"libgomp: Out of memory|LLVM ERROR: out of memory|OMP: Error #\d+: Memory alloc", printed=True),
    Signature(*_HOST, r"cannot allocate memory for thread-local data|Fatal Python error: .{0,60}emory", printed=True),
    # Device memory
    Signature(*_GPU, ALLOCATOR_MESSAGE, printed=True),
    Signature(*_GPU, r"MPS backend out of memory \(", printed=True),
    Signature(*_GPU, r"(?:CUDA|HIP|Cuda) [Ee]rror(?: \([^()]*\))?: out of memory(?:$| at )", printed=True),
    *(Signature(*_GPU, pattern) for pattern in oom_messages.ON_A_DEVICE),
    Signature(Kind.GPU_OOM, Priority.SYMPTOM, oom_messages.IN_A_LIBRARY),
    Signature(*_GPU, r"No executable batch size found|Make sure you have enough GPU RAM"),
    Signature(*_GPU, r"(?:.{0,120}NCCL WARN )?(?:Cuda|CUDA|HIP) failure (?:\d+ )?'out of memory'", printed=True),
    Signature(*_GPU, r"(?:.{0,120}NCCL WARN )?Failed to CUDA (?:c|m)alloc (?:async )?\d+ bytes", printed=True),
    Signature(*_GPU, r"Error out of memory at line \d+ in file", printed=True),
    Signature(*_GPU, r"EL0004: .{0,60}Failed to allocate memory", printed=True),
    Signature(*_GPU, r"No available memory for the cache blocks|than the available KV cache memory", in_vllm=True),
    Signature(*_GPU, r"that can be stored in KV cache|Free memory on device .{0,60}is less than desired", in_vllm=True),
    # A broken device context: whatever is reported after it means nothing.
    Signature(*_FATAL, oom_messages.BROKEN_CONTEXT),
    Signature(*_FATAL, rf".*(?:{KERNEL_ASSERTION})", printed=True),
    # SIGKILL
    _kill(*_KILLED_FIRST, r".{0,200}failed \(exitcode: -9\)|.*with return code = -9$"),
    Signature(*_KILLED_FIRST, r"returned non-zero exit status (?:137|247|-9)\b", killed=True),
    Signature(*_KILLED_FIRST, r"(?:died|terminated) with (?:<Signals\.|signal )SIGKILL", killed=True),
    _kill(*_KILLED, r"exitcode +: -9 |traceback : Signal 9 "),
    _kill(*_KILLED, r"(?:.{0,200}[:：] ?\d+ +)?(?:Killed|已杀死)(?::? 9)?(?:$|  )"),
    _kill(*_KILLED, r"(?:\+ +)?(?:\d+ )?Killed  |(?:zsh: |\d+ )killed "),
    _kill(*_KILLED, r"srun: error: .{0,200}: Killed|.{0,100}on signal 9 \(Killed\)"),
    _kill(*_KILLED, _LEAD + rf"(?:{EXIT_CODE}(?:137|-9)|{_SIGNAL}(?:SIGKILL|9))\b"),
    # What follows from another process's failure
    Signature(*_CONSEQUENCE, r"ChildFailedError|CalledProcessError|ProcessRaisedException|ProcessExitedException"),
    Signature(*_CONSEQUENCE, r"Connection (?:closed|reset) by peer|Broken pipe|^EOFError|remote process exited"),
    Signature(*_CONSEQUENCE, r"Dist(?:Backend|Network|Store)Error|NCCL (?:communicator was aborted|error)|gloo/transp"),
    Signature(
        *_CONSEQUENCE, r"DataLoader worker .{0,40}(?:exited unexpectedly|Terminated)|Engine core init|EngineDead"
    ),
    Signature(*_CONSEQUENCE, r".{0,160}Watchdog caught collective operation timeout", printed=True),
    Signature(*_CONSEQUENCE, r".{0,200}failed \(exitcode: -?\d+\)|.*exits with return code = -?[1-9]", printed=True),
    Signature(*_CONSEQUENCE, r"srun: error: |terminate called |exitcode +: -?[1-9]|ExitCode [1-9]\d*$", printed=True),
    # Stopped from outside
    Signature(*_STOPPED, r"^KeyboardInterrupt|SignalException"),
    Signature(*_STOPPED, _LEAD + r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED|Terminated$", printed=True),
    Signature(*_STOPPED, _LEAD + rf"(?:{EXIT_CODE}(?:143|-15)|{_SIGNAL}(?:SIGTERM|15))\b|Hangup$", printed=True),
    # Failures with no traceback
    Signature(*_ERROR, r"libgomp: Thread creation failed", printed=True),
    Signature(*_ERROR, r"(?:.{0,200}: +\d+ +)?(?:Segmentation fault|Illegal instruction)(?:$| +\(|  )", printed=True),
    Signature(*_STOPPED, r"(?:.{0,200}: +\d+ +)?(?:Aborted|Bus error|Floating point \w+)(?:$| +\(core)", printed=True),
    Signature(*_ERROR, r"Fatal Python error: |[\w.-]+(?:\.py|swift)(?: \w+)?: error: |\S+: can't open f", printed=True),
    Signature(*_STOPPED, r"\S+: (?:line \d+: )?\S+: command not found$", printed=True),
)

ANY_EXCEPTION = Signature(*_ERROR, "")


@cache
def _compiled() -> list[tuple[re.Pattern[str], Signature]]:
    return [(re.compile(signature.pattern), signature) for signature in SIGNATURES]


@cache
def _any_printed() -> re.Pattern[str]:
    return re.compile("|".join(signature.pattern for signature in SIGNATURES if signature.printed))


def match_raised(exception: str) -> Signature:
    message = exception.partition(": ")[2].lstrip(": ")
    for pattern, signature in _compiled():
        if pattern.match(message) if signature.printed else pattern.search(exception):
            return signature
    return ANY_EXCEPTION


def match_printed(body: str) -> Signature | None:
    if not _any_printed().match(body):
        return None
    return next(signature for pattern, signature in _compiled() if signature.printed and pattern.match(body))
