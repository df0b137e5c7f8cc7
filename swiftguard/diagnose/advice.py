"""What to do about a failure."""

from __future__ import annotations

from swiftguard.core import GIB, Failure, Kind, Phase

_SMALLER_BATCH = "Lower the per-device batch size and raise gradient accumulation by the same factor"

_BY_PHASE = {
    Phase.LOAD: "The model does not fit before training starts, so a smaller batch will not help. "
    "Use ZeRO-3 or offload, quantisation, a smaller model, or more devices.",
    Phase.FORWARD: f"{_SMALLER_BATCH}, or turn on gradient checkpointing. Lower max_length only if neither is enough.",
    Phase.LOSS: f"The logits (batch × length × vocabulary) do not fit. {_SMALLER_BATCH}, "
    "or use a fused loss (--use_liger_kernel true).",
    Phase.BACKWARD: f"{_SMALLER_BATCH}, or turn on gradient checkpointing. "
    "If it fails at batch size 1, shard the gradients with ZeRO-2 or ZeRO-3.",
    Phase.OPTIMIZER: "The optimizer's state does not fit, so a smaller batch will not help. "
    "Shard it with ZeRO, offload it, or use LoRA or an 8-bit optimizer.",
    Phase.EVAL: "Evaluation ran out of memory: lower per_device_eval_batch_size. "
    "If predictions are gathered for metrics, set eval_accumulation_steps too.",
    Phase.SAVE: "Gathering the state for a checkpoint ran out of memory, so a smaller batch will not help. "
    "Save sharded checkpoints, or only the adapter.",
    Phase.GENERATE: "Generation ran out of memory. Generate fewer or shorter completions at a time.",
    None: f"{_SMALLER_BATCH}, or turn on gradient checkpointing. "
    "If it fails before the first step at batch size 1, use ZeRO, LoRA or quantisation.",
}
_VISION = (
    f"The vision tower ran out of memory. {_SMALLER_BATCH}, use flash attention, "
    "or cap the size of images (MAX_PIXELS)."
)
_VLLM_CACHE = (
    "vLLM has too little memory for its cache. Raise vllm_gpu_memory_utilization, lower vllm_max_model_len, "
    "or run vLLM as a server on other devices."
)
_VLLM = (
    "vLLM and training do not fit on the device together. Lower vllm_gpu_memory_utilization, free memory between turns "
    "(--sleep_level 1, --offload_model true, --offload_optimizer true), or run vLLM as a server on other devices."
)
_HOST_REMEDY = "Ask for more RAM, or use fewer dataloader workers, fewer dataset processes and no CPU offload."
_HOST_LOAD_REMEDY = "Ask for more RAM, start fewer ranks on this node, or turn off CPU offload."
_SHM = (
    "Shared memory (/dev/shm) is full; GPU settings will not help. "
    "Enlarge it (docker run --shm-size 16g, or --ipc host), or lower dataloader_num_workers."
)
_KILLED = (
    "The process got SIGKILL, and the log does not say why. The usual cause is the host running out of RAM: "
    "check dmesg, or the scheduler's record of the job."
)
_OTHER = "This is not a memory failure, so smaller settings will not cure it. Fix the error that it reports."


def advise(failure: Failure) -> str | None:
    """One to three sentences, or None where nothing failed."""
    if failure.kind is Kind.GPU_OOM:
        return _for_device(failure)
    if failure.kind is Kind.HOST_OOM:
        return _for_host(failure)
    return {Kind.SHM_EXHAUSTED: _SHM, Kind.KILLED: _KILLED, Kind.OTHER_ERROR: _OTHER}.get(failure.kind)


def _for_device(failure: Failure) -> str:
    if failure.in_vllm:
        return _VLLM_CACHE if "cache" in failure.message else _VLLM
    others, capacity = failure.held_by_others, failure.capacity
    if others and capacity and others > capacity // 10:
        return (
            f"Other processes hold {others / GIB:.1f} GiB of this device's {capacity / GIB:.1f} GiB. "
            "Find them with nvidia-smi and stop them, or choose a free device."
        )
    in_step = failure.phase in (Phase.FORWARD, Phase.BACKWARD, None)
    remedy = _VISION if failure.in_vision and in_step else _BY_PHASE[failure.phase]
    unused = failure.reserved_unused
    if unused and failure.is_fragmentation and unused >= (capacity or 0) // 100:
        return (
            f"{unused / GIB:.1f} GiB is reserved but unused, so first try "
            f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. {remedy}"
        )
    return remedy


def _for_host(failure: Failure) -> str:
    remedy = _HOST_LOAD_REMEDY if failure.phase is Phase.LOAD else _HOST_REMEDY
    if failure.killed:
        return f"The process was killed for using too much host memory (RAM); GPU settings will not help. {remedy}"
    if failure.phase in (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD, Phase.EVAL):
        return f"Host memory (RAM) ran out. If training runs on the CPU, lower the batch size. {remedy}"
    return f"Host memory (RAM) ran out, not GPU memory. {remedy}"
