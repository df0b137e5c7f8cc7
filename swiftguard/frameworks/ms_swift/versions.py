"""What differs between versions of ms-swift. A table lists, oldest first, the version that brought each value."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeVar

from swiftguard.frameworks.command.arguments import Precedence
from swiftguard.frameworks.command.installation import Version
from swiftguard.frameworks.zero import Presets

T = TypeVar("T")
History = Sequence[tuple[Version, T]]

# Assumed when only the flags tell the version.
LAST_2, LAST_3, NEWEST = (2, 6, 1), (3, 12, 6), (4, 6, 0)
RLHF_SHORTCUTS = ("dpo", "orpo", "simpo")  # subcommands of 2.x

_OLD_PRESETS = {"zero2": (2, False), "zero3": (3, False), "zero2_offload": (2, True), "zero3_offload": (3, True)}
_PRESETS_2 = {
    "default-zero2": (2, False),
    "default-zero3": (3, False),
    "zero2-offload": (2, True),
    "zero3-offload": (3, True),
}
ZERO_PRESETS: History[Presets] = (
    ((), _PRESETS_2),
    ((3,), _OLD_PRESETS),
    ((3, 0, 1), {"zero0": (0, False), "zero1": (1, False), **_OLD_PRESETS}),
)
PRESETS_OWN_OPTIMIZER: History[bool] = (((), True), ((3, 0, 1), False))
BATCH_FLAGS: History[tuple[str, ...]] = (
    ((), ("per_device_train_batch_size", "batch_size")),
    ((3,), ("per_device_train_batch_size",)),
)
EVAL_BATCH_FLAGS: History[tuple[str, ...]] = (
    ((), ("per_device_eval_batch_size", "eval_batch_size")),
    ((3,), ("per_device_eval_batch_size",)),
)
# The rows that an unset gradient_accumulation_steps aims at; None where it is simply 1.
DEFAULT_ROWS: History[int | None] = (((), 16), ((3,), None), ((3, 2, 2), 16))
DEFAULT_ROWS_GRPO: History[int | None] = (((), None), ((3, 2, 2), 16), ((3, 7), None))
# Before 3.5, vLLM had devices of its own.
DEFAULT_VLLM_MODE: History[str | None] = (((), None), ((3, 5), "colocate"))
# At its start, it ends what an earlier launch left open on a rollout server.
RECONNECTS_TO_SERVER: History[bool] = (((), False), ((3, 10), True))
HAS_ROLLOUT_KNOBS: History[bool] = (((), False), ((3, 12), True))  # sync_in_parts and teacher_offload
SENDS_ADAPTER_AT_START: History[bool] = (((), False), ((4, 2), True))  # to the server
VALIDATION_SPLIT: History[tuple[str, float]] = (
    ((), ("dataset_test_ratio", 0.01)),
    ((3,), ("split_dataset_ratio", 0.01)),
    ((3, 6), ("split_dataset_ratio", 0.0)),
)
VISION_CHECKPOINTING_FLAG: History[str | None] = (
    ((), None),
    ((2, 5), "vit_use_gc"),
    ((3,), None),
    ((3, 5), "vit_gradient_checkpointing"),
)
# For a tower that is trained; None where it follows gradient_checkpointing.
VISION_CHECKPOINTING_DEFAULT: History[bool | None] = (((), True), ((3,), None), ((4, 1, 1), True), ((4, 5, 3), None))
# How the `swift` program takes a config file: by `--config`, or as the first argument.
CONFIG_FLAG: History[bool] = (((), False), ((3, 10), True), ((4, 1), False))
FIRST_ARGUMENT: History[Precedence] = (((), Precedence.FILE_ONLY), ((4, 1), Precedence.FLAGS_WIN))
ENV_BLOCK_WINS: History[bool] = (((), False), ((4, 1), True), ((4, 2, 2), False))

_ONLY_IN_2 = {
    "sft_type": "tuner_type",
    "model_id_or_path": "model",
    "template_type": "template",
    "batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "dataset_test_ratio": "split_dataset_ratio",
    "use_flash_attn": "attn_impl",
    "quantization_bit": "quant_bits",
    "lora_target_modules": "target_modules",
    "check_model_is_latest": "check_model",
    "add_output_dir_suffix": "add_version",
    "device_map_config": "device_map",
    "device_max_memory": "max_memory",
    "deepspeed_config_path": "deepspeed",
    "rescale_image": "max_pixels",
    "vit_use_gc": "vit_gradient_checkpointing",
    "dtype": "torch_dtype",
}
_NEVER: Version = (999,)
# For each flag: the first version with it, the first without it, and what the others call it.
_LIFETIMES: dict[str, tuple[Version, Version, str]] = {
    **{old: ((), (3,), new) for old, new in _ONLY_IN_2.items()},
    **{
        new: ((3,), _NEVER, old)
        for old, new in _ONLY_IN_2.items()
        # 2.x takes the rest too, as aliases or as prefixes of its own names.
        if new in ("split_dataset_ratio", "attn_impl", "quant_bits", "add_version", "max_pixels", "torch_dtype")
    },
    "model": ((3,), _NEVER, "model_id_or_path"),
    "train_type": ((3,), (4, 1), "tuner_type"),
    "tuner_type": ((4,), _NEVER, "train_type"),
}


def at(version: Version, history: History[T]) -> T:
    return next(value for since, value in reversed(history) if version >= since)


def tuner_flags(version: Version) -> tuple[str, ...]:
    return ("sft_type",) if version < (3,) else ("train_type",) if version < (4,) else ("tuner_type", "train_type")


def infer(names: Collection[str], deepspeed: str | None, subcommand: str) -> Version:
    if "tuner_type" in names:
        return NEWEST
    if "train_type" in names or "config" in names:
        return LAST_3
    if "model" in names and "sft_type" not in names:
        return NEWEST
    old_words = deepspeed in _PRESETS_2 or subcommand in RLHF_SHORTCUTS
    return LAST_2 if old_words or "model_type" in names or any(name in _ONLY_IN_2 for name in names) else NEWEST


def foreign_flags(names: Collection[str], version: Version) -> list[str]:
    warnings = []
    for name in names:
        since, until, other = _LIFETIMES.get(name, ((), _NEVER, ""))
        if not since <= version < until:
            other = tuner_flags(version)[0] if other.endswith("_type") else other
            warnings.append(f"--{name} belongs to another version of ms-swift. In {label(version)} it is --{other}.")
    return warnings


def label(version: Version) -> str:
    return ".".join(map(str, version[:2]))
