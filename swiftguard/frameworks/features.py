"""What a command already uses of the things that save memory outside the search, and how to type the others."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from swiftguard.frameworks.command.arguments import Arguments
from swiftguard.frameworks.models import Model

_FUSED_LOSSES = (
    *("use_liger_kernel", "use_liger", "enable_liger_kernel", "use_liger_loss"),
    *("liger_fused_linear_cross_entropy", "cut_cross_entropy"),
)
_LIGER_IN_CODE = re.compile(r"use_liger\w*\s*=\s*True|apply_liger_kernel\w*\(|AutoLigerKernel")
_QUANTISED_IN_CODE = re.compile(r"load_in_[48]bit\s*=\s*True")
_EXPERT_KEYS = {"num_experts", "num_local_experts", "n_routed_experts"}

_IN_A_SCRIPT = {
    "lora": "peft's get_peft_model, in the script",
    "quantisation": "BitsAndBytesConfig(load_in_4bit=True), in the script",
    "small_optimizer": "--optim adamw_bnb_8bit",
    "flash_attention": 'attn_implementation="flash_attention_2", in the script',
    "fused_loss": "--use_liger_kernel true",
}
# By `Job.trainer`. A feature that is missing is not on offer there.
_TYPED_AS: Mapping[str, Mapping[str, str]] = {
    "ms-swift": {
        **_IN_A_SCRIPT,
        "lora": "--{tuner} lora",
        "quantisation": "--quant_method bnb --{bits} 4",
        "flash_attention": "--attn_impl flash_attn",
        "sequence_parallel": "--sequence_parallel_size 2",
    },
    "megatron-swift": {"lora": "--{tuner} lora", "sequence_parallel": "--context_parallel_size 2"},
    "trl": {
        **_IN_A_SCRIPT,
        "lora": "--use_peft true",
        "quantisation": "--load_in_4bit true",
        "flash_attention": "--attn_implementation flash_attention_2",
    },
    "llama-factory": {
        "lora": "finetuning_type: lora",
        "quantisation": "quantization_bit: 4",
        "small_optimizer": "optim: adamw_bnb_8bit",
        "flash_attention": "flash_attn: fa2",
        "fused_loss": "enable_liger_kernel: true",
    },
    "axolotl": {
        "lora": "adapter: lora",
        "quantisation": "adapter: qlora, load_in_4bit: true",
        "small_optimizer": "optimizer: adamw_bnb_8bit",
        "flash_attention": "flash_attention: true",
        "fused_loss": "chunked_cross_entropy: true",
        "sequence_parallel": "context_parallel_size: 2",
    },
}


def shown_by(arguments: Arguments, model: Model, source: str, *, quantises: bool) -> dict[str, object]:
    """Those that every trainer's command shows alike. `source` is a script's code."""
    attention = arguments.text("attn_impl", "attn_implementation", "flash_attn") or ""
    optimizers = " ".join(arguments.text(name) or "" for name in ("optim", "optimizer"))
    return {
        "quantisation": quantises or model.quantised or _QUANTISED_IN_CODE.search(source),
        "stored_quantised": model.quantised,
        "experts": _EXPERT_KEYS & {*model.config, *(model.config.get("text_config") or ())},
        "small_optimizer": re.search(r"[48]bit|adafactor|sgd", optimizers) or re.search(r"adamw?\w*_[48]bit", source),
        "flash_attention": attention.startswith(("flash", "fa"))
        or arguments.boolean("flash_attention")
        or "flash_attention_" in source,
        "fused_loss": any(map(arguments.boolean, _FUSED_LOSSES)) or _LIGER_IN_CODE.search(source),
    }


def on_offer(trainer: str, used: Collection[str], swift: tuple[int, ...] | None) -> dict[str, str]:
    """The features that are not in use, each with what to type. `swift` is the version of ms-swift."""
    major = swift[0] if swift else 4
    names = {
        "tuner": {2: "sft_type", 3: "train_type"}.get(major, "tuner_type"),
        "bits": "quantization_bit" if major == 2 else "quant_bits",
    }
    return {
        name: text.format(**names) for name, text in _TYPED_AS.get(trainer, _IN_A_SCRIPT).items() if name not in used
    }
