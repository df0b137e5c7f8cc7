"""Each remedy in the words of each trainer and accelerator. None: it has no such setting."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Dialect:
    """The defaults name no setting, and serve a training loop that is not known."""

    batch: str = "lower the per-device batch size and raise gradient accumulation by the same factor"
    eval_batch: str | None = "lower the evaluation batch size"
    gathered_predictions: str | None = None
    checkpointing: str = "turn on gradient checkpointing"
    sdpa: str | None = "use sdpa attention in place of eager"
    flash: str | None = "use flash attention"
    fused_loss: str | None = "use a fused or chunked loss"
    fuses_pairs: bool = True  # in DPO and its kin
    has_zero: bool = True
    split_model: str | None = None  # where there is no ZeRO
    offload: str = "turn on CPU offload"
    sequence_parallel: str | None = None
    length: str = "the maximum length"
    quantise: str | None = "quantise the model (QLoRA)"
    small_optimizer: str | None = "use an 8-bit optimizer"
    workers: str = "the number of data loader workers"
    image_caps: str | None = "in the image processor"  # None: it depends on the model
    video_caps: str | None = ""
    vllm_share: str = "vllm_gpu_memory_utilization"
    vllm_length: str = "its max_model_len"
    vllm_sleep: str = "let vLLM sleep during training"
    vllm_offload: str | None = None


_TRANSFORMERS = Dialect(
    batch="lower per_device_train_batch_size and raise gradient_accumulation_steps by the same factor",
    eval_batch="lower per_device_eval_batch_size",
    gathered_predictions="set eval_accumulation_steps 1 if predictions are kept for metrics",
    sdpa="load the model with attn_implementation sdpa in place of eager",
    flash="load the model with attn_implementation flash_attention_2",
    fused_loss="fuse the loss (use_liger_kernel)",
    workers="dataloader_num_workers",
)
_TRL = replace(
    _TRANSFORMERS,
    length="max_length",
    vllm_length="vllm_max_model_length",
    vllm_sleep="set vllm_enable_sleep_mode",
)
_MS_SWIFT = replace(
    _TRL,
    checkpointing="turn on --gradient_checkpointing",
    sdpa="use --attn_impl sdpa in place of eager",
    flash="use --attn_impl flash_attn",
    fused_loss="fuse the loss (--use_liger_kernel true)",
    fuses_pairs=False,
    sequence_parallel="spread each row over ranks (--sequence_parallel_size)",
    length="--max_length",
    image_caps=None,
    video_caps=None,
    vllm_length="vllm_max_model_len",
    vllm_sleep="let vLLM sleep during training (--sleep_level 1)",
    vllm_offload="set --offload_model true and --offload_optimizer true",
)
_MEGATRON = Dialect(
    batch="lower micro_batch_size and keep global_batch_size",
    eval_batch=None,
    checkpointing="turn on full recomputation "
    "(recompute_granularity full, recompute_method uniform, recompute_num_layers 1)",
    sdpa=None,
    flash=None,
    fused_loss=None,
    has_zero=False,
    split_model="split the model over more devices (tensor_model_parallel_size or pipeline_model_parallel_size; "
    "expert_model_parallel_size for a mixture of experts)",
    offload="set optimizer_cpu_offload",
    sequence_parallel="spread each row over ranks (context_parallel_size)",
    length="seq_length",
    quantise=None,
    small_optimizer=None,
)
_SHARED_WITH_SWIFT = ("length", "image_caps", "video_caps", "vllm_length", "vllm_sleep", "vllm_offload")
DIALECTS = {
    None: Dialect(),
    "transformers": _TRANSFORMERS,
    "trl": replace(_TRL, fused_loss="fuse the loss (use_liger_kernel; TRL 1.15 and later do so by themselves)"),
    "ms-swift": _MS_SWIFT,
    "megatron": _MEGATRON,
    "megatron-swift": replace(_MEGATRON, **{name: getattr(_MS_SWIFT, name) for name in _SHARED_WITH_SWIFT}),
    "llama-factory": replace(
        _TRANSFORMERS,
        checkpointing="remove disable_gradient_checkpointing",
        sdpa="set flash_attn: sdpa in place of eager attention",
        flash="set flash_attn: fa2",
        fused_loss="fuse the loss (enable_liger_kernel: true)",
        fuses_pairs=False,
        length="cutoff_len",
        image_caps="image_max_pixels",
        video_caps="video_maxlen, video_fps or video_max_pixels",
    ),
    "axolotl": replace(
        _TRL,
        batch="lower micro_batch_size and raise gradient_accumulation_steps by the same factor",
        eval_batch="lower eval_batch_size",
        gathered_predictions=None,
        checkpointing="set gradient_checkpointing: true",
        sdpa=Dialect.sdpa,
        flash=Dialect.flash,
        fused_loss="chunk the loss (chunked_cross_entropy: true)",
        fuses_pairs=False,
        sequence_parallel="spread each row over ranks (context_parallel_size)",
        length="sequence_len",
        image_caps="image_size",
        vllm_share="gpu_memory_utilization under `vllm`",
        vllm_length=Dialect.vllm_length,
        vllm_sleep="set vllm_enable_sleep_mode under `trl`",
    ),
}


class Accelerator(NamedTuple):
    allocator: str | None  # the variable that its allocator reads
    lister: str | None  # shows the processes on a device
    has_kernels: bool = False  # flash attention, Liger and bitsandbytes run on it
    shards: bool = True


ACCELERATORS = {
    "CUDA": Accelerator("PYTORCH_CUDA_ALLOC_CONF", "nvidia-smi", has_kernels=True),
    "HIP": Accelerator("PYTORCH_HIP_ALLOC_CONF", "rocm-smi --showpids", has_kernels=True),
    "NPU": Accelerator("PYTORCH_NPU_ALLOC_CONF", "npu-smi info"),
    "XPU": Accelerator("PYTORCH_ALLOC_CONF", "xpu-smi ps"),
    "MLU": Accelerator("PYTORCH_MLU_ALLOC_CONF", "cnmon"),
    "MUSA": Accelerator("PYTORCH_MUSA_ALLOC_CONF", "mthreads-gmi"),
    "MPS": Accelerator(None, None, shards=False),
}
