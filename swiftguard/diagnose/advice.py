"""What to do about a failure."""

from __future__ import annotations

import re
from collections.abc import Sequence

from swiftguard.core import GIB, Failure, Kind, Phase, Setup
from swiftguard.diagnose.dialects import ACCELERATORS, DIALECTS
from swiftguard.diagnose.guard_offer import guard_offer
from swiftguard.diagnose.places import IN_A_STEP, Place, is_in_tower, place_of
from swiftguard.diagnose.remedies import Options, Remedies, Remedy
from swiftguard.diagnose.reports import read_report
from swiftguard.diagnose.signatures import EXIT_CODE, KERNEL_ASSERTION, Priority

_NOT_MEMORY = "This is not a memory failure, so smaller settings will not cure it."
# By the message. The first that matches counts.
_FOR_OTHER_ERRORS = {
    rf"{KERNEL_ASSERTION}|device-side assert": f"{_NOT_MEMORY} A kernel's assertion failed, as it does for a token id, "
    "position or label that is out of range. Run with CUDA_LAUNCH_BLOCKING=1 to find the operation.",
    r"SIG(?:SEGV|ILL|FPE)|(?:exitcode|return code)[ :=]+-(?:11|4|8)\b": "A process crashed in native code, which "
    "a lack of GPU memory seldom causes. Run with PYTHONFAULTHANDLER=1 to find where.",
    r"DUE TO TIME LIMIT": "The scheduler ended the job at its time limit. Ask for more time, and resume it.",
    r"^KeyboardInterrupt|got signal: 2\b": "The run was interrupted from outside, as by Ctrl-C.",
    r"got signal: 1\b|SIGHUP|^Hangup": "The run was stopped from outside by SIGHUP, as when its terminal closes. "
    "Start it under tmux or setsid: torchrun does not heed nohup.",
    rf"signal:? 15\b|SIGTERM|Terminated\b|CANCELLED|{EXIT_CODE}(?:143|-15)\b": "The run was stopped from "
    "outside, and the log does not say why. A scheduler does that at a time limit or to preempt a job, and so does a "
    "watchdog when the host runs out of RAM, as it may in a save: check the scheduler's record of the job, or dmesg.",
}
_CONSEQUENCE = (
    "This only follows from another process that failed or hung, and the log does not show why, so a lack of memory "
    "is not ruled out. Read the output of the rank or node that stopped first."
)


def advise(failure: Failure, *, offers_guard: bool = False) -> str | None:
    """One to three sentences, or None where nothing failed. `offers_guard`: the job ran without swiftguard."""
    if failure.kind is Kind.GPU_OOM:
        return _for_device(failure, offers_guard)
    if failure.kind is Kind.HOST_OOM:
        return _for_host(failure)
    if failure.kind is Kind.SHM_EXHAUSTED:
        remedies = ["enlarge it (docker run --shm-size 16g, or --ipc host)", _fewer_workers(failure.setup)]
        return f"Shared memory (/dev/shm) is full; GPU settings will not help. {_sentence(remedies)}"
    if failure.kind is Kind.KILLED:
        offload = ", which this job's CPU offload needs much of" if "offload" in failure.setup.uses else ""
        return (
            "The process got SIGKILL, and the log does not say why. The usual cause is the host running out of RAM"
            f"{offload}: check dmesg, or the scheduler's record of the job."
        )
    return _for_other_error(failure.message) if failure.kind is Kind.OTHER_ERROR else None


def _for_other_error(message: str) -> str:
    report = read_report(message)
    priority = report.signature.priority if report else None
    for pattern, advice in _FOR_OTHER_ERRORS.items():
        if priority is not Priority.ERROR and re.search(pattern, message):  # an ordinary error may only mention one
            return advice
    return _CONSEQUENCE if priority is Priority.CONSEQUENCE else f"{_NOT_MEMORY} Fix the error that it reports."


def _for_device(failure: Failure, offers_guard: bool) -> str:
    place = place_of(failure)
    options = Options(failure, place)
    remedies = options.remedies()
    unused = failure.reserved_unused
    if place not in (Place.VLLM_CACHE, Place.COLOCATED_VLLM) and (neighbours := _for_neighbours(failure)):
        return neighbours
    is_fragmented = failure.is_fragmentation and not failure.in_vllm
    if unused and is_fragmented and unused >= (failure.capacity or 0) // 100 and (option := options.allocator()):
        remedies = Remedies([f"{option}, since {unused / GIB:.1f} GiB is reserved but unused"]).then(remedies)
    if offers_guard:
        remedies = Remedies([guard_offer(failure.setup, place)]).then(remedies)
    uses = failure.setup.uses
    changes_vllm = place is Place.VLLM_SERVER or ("vllm_server" not in uses and (failure.in_vllm or "vllm" in uses))
    return _worded(
        _what_ran_out(failure, place), remedies, "though vLLM may draw other samples, " if changes_vllm else ""
    )


def _for_neighbours(failure: Failure) -> str | None:
    others = failure.held_by_others
    capacity = failure.capacity
    setup = failure.setup
    if not (others and capacity and others > capacity // 10):
        return None
    lister = ACCELERATORS[setup.accelerator].lister
    advice = (
        f"Other processes hold {others / GIB:.1f} GiB of this device's {capacity / GIB:.1f} GiB. "
        f"Find them{f' with {lister}' if lister else ''} and stop them, or choose a free device."
    )
    if {"vllm", "vllm_server"} <= set(setup.uses) or "server_log" in setup.uses:
        advice += " The rollout server and the trainer each need devices of their own."
    return advice


def _what_ran_out(failure: Failure, place: Place) -> str:
    setup = failure.setup
    words = place.value
    if place is not Place.TOWER and is_in_tower(failure):
        words += ", in the vision tower"
    if place is Place.EVALUATION and setup.eval_batch_size == 1:
        words += ", though its batch is already 1"
    if place in IN_A_STEP and setup.batch_size == 1:
        words += ", though the micro-batch is already 1"
    return words


def _worded(cause: str, remedies: Remedies, caveat: str) -> str:
    sentences = [f"{cause}."]
    lead = "What is left may change the training: "
    if any(remedies.lossless):
        sentences.append(_sentence(remedies.lossless, f"For the same training, {caveat}"))
        lead = "Only if that is not enough, as it may change the training: "
    if any(remedies.lossy):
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
    offload = "turn off CPU offload" if "offload" in setup.uses else "turn off CPU offload, if it is on"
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
