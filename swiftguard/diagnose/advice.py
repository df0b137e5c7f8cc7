"""What to do about a failure."""

from __future__ import annotations

import re
from collections.abc import Sequence

from swiftguard.core import GIB, Failure, Kind, Phase, Setup
from swiftguard.diagnose.dialects import ACCELERATORS, DIALECTS
from swiftguard.diagnose.remedies import Options, Remedies, Remedy
from swiftguard.diagnose.signatures import KERNEL_ASSERTION

_WHAT_RAN_OUT = {
    Phase.LOAD: "The model does not fit before training starts, so a smaller batch will not help",
    Phase.FORWARD: "The activations do not fit",
    Phase.LOSS: "The logits (batch × length × vocabulary) do not fit",
    Phase.BACKWARD: "The activations and gradients do not fit",
    Phase.OPTIMIZER: "The optimizer's state does not fit, so a smaller batch will not help",
    Phase.EVAL: "Evaluation ran out of memory",
    Phase.SAVE: "Gathering the state for a checkpoint ran out of memory, so a smaller batch will not help",
    Phase.GENERATE: "Generation ran out of memory",
    None: "The device ran out of memory",
}
_IN_A_STEP = (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD, None)
_OTHER = "This is not a memory failure, so smaller settings will not cure it."
_ASSERTION = (
    "A kernel's assertion failed, as it does for a token id, position or label that is out of range. "
    "Run with CUDA_LAUNCH_BLOCKING=1 to find the operation."
)


def advise(failure: Failure) -> str | None:
    """One to three sentences, or None where nothing failed."""
    if failure.kind is Kind.GPU_OOM:
        return _for_device(failure)
    if failure.kind is Kind.HOST_OOM:
        return _for_host(failure)
    if failure.kind is Kind.SHM_EXHAUSTED:
        remedies = ["enlarge it (docker run --shm-size 16g, or --ipc host)", _fewer_workers(failure.setup)]
        return f"Shared memory (/dev/shm) is full; GPU settings will not help. {_sentence(remedies)}"
    if failure.kind is Kind.KILLED:
        offload = ", which this job's CPU offload needs much of" * ("offload" in failure.setup.uses)
        return (
            "The process got SIGKILL, and the log does not say why. The usual cause is the host running out of RAM"
            f"{offload}: check dmesg, or the scheduler's record of the job."
        )
    if failure.kind is Kind.OTHER_ERROR:
        is_assertion = re.search(rf"{KERNEL_ASSERTION}|device-side assert", failure.message)
        return f"{_OTHER} {_ASSERTION if is_assertion else 'Fix the error that it reports.'}"
    return None


def _for_device(failure: Failure) -> str:
    options = Options(failure)
    if failure.vllm_lacks_cache:
        return _worded("vLLM has too little memory for its cache", options.for_vllm(lacks_cache=True))
    if failure.in_vllm:
        return _worded("vLLM and training do not fit on the device together", options.for_vllm(lacks_cache=False))
    others, capacity = failure.held_by_others, failure.capacity
    if others and capacity and others > capacity // 10:
        lister = ACCELERATORS[failure.setup.accelerator].lister
        return (
            f"Other processes hold {others / GIB:.1f} GiB of this device's {capacity / GIB:.1f} GiB. "
            f"Find them{f' with {lister}' if lister else ''} and stop them, or choose a free device."
        )
    remedies, unused = options.for_the_phase(), failure.reserved_unused
    if unused and failure.is_fragmentation and unused >= (capacity or 0) // 100 and (option := options.allocator()):
        first = f"{option}, since {unused / GIB:.1f} GiB is reserved but unused"
        remedies = remedies._replace(lossless=[first, *remedies.lossless])
    return _worded(_what_ran_out(failure), remedies)


def _what_ran_out(failure: Failure) -> str:
    setup, text = failure.setup, _WHAT_RAN_OUT[failure.phase]
    if failure.phase is Phase.EVAL:
        return text + ", though its batch is already 1" * (setup.eval_batch_size == 1)
    if failure.phase not in _IN_A_STEP:
        return text
    if failure.in_vision and setup.medium != "audio":
        text = "The vision tower ran out of memory"
    return text + ", though the micro-batch is already 1" * (setup.batch_size == 1)


def _worded(cause: str, remedies: Remedies) -> str:
    sentences = [f"{cause}."]
    if any(remedies.lossless):
        sentences.append(_sentence(remedies.lossless, "For the same training, "))
    if any(remedies.lossy):
        lead = "Only if that is not enough, " if any(remedies.lossless) else "What is left changes the training: "
        sentences.append(_sentence(remedies.lossy, lead))
    return " ".join(sentences)


def _sentence(remedies: Sequence[Remedy], lead: str = "") -> str:
    *others, last = filter(None, remedies)
    text = lead + "; ".join([*others, f"or {last}" if others else last])
    return f"{text[0].upper()}{text[1:]}."


def _fewer_workers(setup: Setup) -> Remedy:
    return None if setup.workers == 0 else f"lower {DIALECTS[setup.trainer].workers}"


def _for_host(failure: Failure) -> str:
    setup = failure.setup
    offload = "turn off CPU offload" + ", if it is on" * ("offload" not in setup.uses)
    if failure.phase is Phase.LOAD:
        remedies: list[Remedy] = ["start fewer ranks on this node", offload]
    else:
        remedies = [_fewer_workers(setup), "use fewer dataset processes", offload]
    remedy = _sentence(["ask for more RAM", *remedies])
    if failure.killed:
        return f"The process was killed for using too much host memory (RAM); GPU settings will not help. {remedy}"
    batch = setup.eval_batch_size if failure.phase is Phase.EVAL else setup.batch_size
    if failure.phase in (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD, Phase.EVAL):
        smaller = DIALECTS[setup.trainer].length if batch == 1 else "the batch size"
        return f"Host memory (RAM) ran out. If training runs on the CPU, lower {smaller}. {remedy}"
    return f"Host memory (RAM) ran out, not GPU memory. {remedy}"
