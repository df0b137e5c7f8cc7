"""Each remedy in the words of each trainer and accelerator. None: it has no such setting."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Dialect:
    """The defaults name no setting, and serve a training loop that is not known."""

    batch: str = "lower the per-device batch size{now} and raise gradient accumulation by the same factor"
    eval_batch: str | None = "lower the evaluation batch size"
    gathered_predictions: str | None = None
    checkpointing: str = "turn on gradient checkpointing"
    vision_checkpointing: str | None = None
    freeze_tower: str = "freeze the tower"
    sdpa: str | None = "use sdpa attention in place of eager"
    flash: str | None = "use flash attention"
    fused_loss: str | None = "use a fused or chunked loss"
    has_zero: bool = True
    split_model: str | None = None  # where there is no ZeRO
    offload: str = "turn on CPU offload"
    sequence_parallel: str | None = None
    length: str = "the maximum length"
    completions: str = "the maximum length of the completions"
    keep_sharded: str | None = None  # as it generates, under ZeRO-3
    teacher_offload: str | None = None
    shard_teacher: str | None = None
    quantise: str | None = "quantise the model (QLoRA)"
    small_optimizer: str | None = "use an 8-bit optimizer"
    workers: str = "the number of data loader workers"
    image_caps: str | None = "in the image processor"  # None: it depends on the model
    video_caps: str | None = ""
    vllm_share: str = "vllm_gpu_memory_utilization"
    vllm_length: str = "its max_model_len"
    vllm_sleep: str = "let vLLM sleep during training"
    vllm_offload: str | None = None
    vllm_split: str = "vllm_tensor_parallel_size"
    sync_in_parts: str | None = None  # of the weights, to vLLM
    sync_buckets: str | None = None  # to its server
    server_share: str = "--gpu-memory-utilization"
    server_length: str = "--max-model-len"
    server_sequences: str | None = "--max-num-seqs"
    server_split: str = "--tensor-parallel-size"
    # The only tasks that have a setting, by its field. None is plain fine-tuning.
    tasks_with: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    completions_of: Mapping[str | None, str] = field(default_factory=dict)  # for a task that calls it otherwise

    def for_task(self, task: str | None) -> Dialect:
        lacking: dict[str, Any] = {name: None for name, tasks in self.tasks_with.items() if task not in tasks}
        return replace(self, completions=self.completions_of.get(task, self.completions), **lacking)


_TRANSFORMERS = Dialect(
    batch="lower per_device_train_batch_size{now} and raise gradient_accumulation_steps by the same factor",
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
    completions="max_completion_length",
    tasks_with={
        "fused_loss": (None, "dpo", "kto", "grpo", "gkd"),
        "keep_sharded": ("grpo", "rloo", "online_dpo", "ppo", "distillation"),
    },
    completions_of={
        **dict.fromkeys(("online_dpo", "nash_md", "xpo"), "max_new_tokens"),
        "gkd": "max_new_tokens or max_length",
        "ppo": "response_length",
    },
    keep_sharded="generate without gathering the weights (ds3_gather_for_generation false), which is slow",
    server_share="--gpu_memory_utilization",
    server_length="--max_model_len",
    server_sequences=None,
    server_split="--tensor_parallel_size",
    vllm_length="vllm_max_model_length",
    vllm_sleep="set vllm_enable_sleep_mode",
)
_IN_ALL_OF_SWIFT: Mapping[str, Any] = {
    "vision_checkpointing": "checkpoint the tower (--vit_gradient_checkpointing true)",
    "freeze_tower": "freeze the tower (--freeze_vit true)",
    "length": "--max_length",
    "completions": "--max_completion_length or --max_length",
    "completions_of": {},
    "teacher_offload": "keep the teacher in host memory between its passes (--offload_teacher_model true)",
    "image_caps": None,
    "video_caps": None,
    "vllm_length": "vllm_max_model_len",
    "vllm_sleep": "let vLLM sleep during training (--sleep_level 1)",
    "vllm_offload": "set --offload_model true and --offload_optimizer true",
    "sync_buckets": "send them in smaller buckets (SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE, 512 MiB by default)",
    "server_share": "--vllm_gpu_memory_utilization",
    "server_length": "--vllm_max_model_len",
    "server_sequences": "--vllm_max_num_seqs",
    "server_split": "--vllm_tensor_parallel_size",
}
_MS_SWIFT = replace(
    _TRL,
    checkpointing="turn on --gradient_checkpointing",
    sdpa="use --attn_impl sdpa in place of eager",
    flash="use --attn_impl flash_attn",
    fused_loss="fuse the loss (--use_liger_kernel true)",
    tasks_with={"fused_loss": (None, "grpo", "gkd"), "sequence_parallel": (None, "dpo", "grpo")},
    sequence_parallel="spread each row over ranks (--sequence_parallel_size)",
    shard_teacher="shard the teacher (--teacher_deepspeed zero3)",
    sync_in_parts="gather them a few layers at a time (set or raise --move_model_batches)",
    **_IN_ALL_OF_SWIFT,
)
_MEGATRON = Dialect(
    batch="lower micro_batch_size{now} and keep global_batch_size, which may reorder the rows",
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
DIALECTS = {
    None: Dialect(),
    "transformers": _TRANSFORMERS,
    "trl": replace(_TRL, fused_loss="fuse the loss (use_liger_kernel; TRL 1.15 and later do so by themselves)"),
    "ms-swift": _MS_SWIFT,
    "megatron": _MEGATRON,
    "megatron-swift": replace(
        _MEGATRON, sync_in_parts="keep them in host memory (--offload_bridge true)", **_IN_ALL_OF_SWIFT
    ),
    "llama-factory": replace(
        _TRANSFORMERS,
        checkpointing="remove disable_gradient_checkpointing",
        sdpa="set flash_attn: sdpa in place of eager attention",
        flash="set flash_attn: fa2",
        fused_loss="fuse the loss (enable_liger_kernel: true)",
        tasks_with={"fused_loss": (None,)},
        length="cutoff_len",
        image_caps="image_max_pixels",
        video_caps="video_maxlen, video_fps or video_max_pixels",
    ),
    "axolotl": replace(
        _TRL,
        batch="lower micro_batch_size{now} and raise gradient_accumulation_steps by the same factor",
        eval_batch="lower eval_batch_size",
        gathered_predictions=None,
        checkpointing="set gradient_checkpointing: true",
        sdpa=Dialect.sdpa,
        flash=Dialect.flash,
        fused_loss="chunk the loss (chunked_cross_entropy: true)",
        tasks_with={"fused_loss": (None,)},
        sequence_parallel="spread each row over ranks (context_parallel_size)",
        length="sequence_len",
        completions="max_completion_length under `trl`",
        keep_sharded=None,
        vllm_split="tensor_parallel_size under `vllm`",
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
