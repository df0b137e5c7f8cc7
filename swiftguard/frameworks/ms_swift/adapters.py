"""On a resume, ms-swift builds the checkpoint's adapter, whatever the command says."""

from __future__ import annotations

from pathlib import Path

from swiftguard.core import UserError
from swiftguard.documents import read_document
from swiftguard.frameworks.command.arguments import Arguments

# By the key of peft's config: ms-swift's flag, and its default.
_NUMBERS = {"r": ("lora_rank", 8), "lora_alpha": ("lora_alpha", 32), "lora_dropout": ("lora_dropout", 0.05)}
_SWITCHES = ("use_dora", "use_rslora")
# peft's config has these as ms-swift expanded them, but the checkpoint's args.json has them as typed.
_LISTS = {"target_modules": ["all-linear"], "modules_to_save": [], "target_regex": [], "lora_bias": ["none"]}
_FROZEN = {"freeze_llm": False, "freeze_vit": True, "freeze_aligner": True}


def has_another_adapter(checkpoint: Path, arguments: Arguments) -> bool:
    """Than the command would build from the start. In doubt, it has."""
    if not (checkpoint / "adapter_config.json").exists():
        return False
    try:
        config, typed = (read_document(checkpoint / name, name) for name in ("adapter_config.json", "args.json"))
    except UserError:
        return True
    agree = [config.get("peft_type") == "LORA"]
    agree += (config.get(key) == arguments.number(*flag) for key, flag in _NUMBERS.items())
    agree += (bool(config.get(name)) == arguments.boolean(name) for name in _SWITCHES)
    agree += (_as_list(typed.get(name)) == (arguments.values(name) or usual) for name, usual in _LISTS.items())
    agree += (typed.get(name, usual) == arguments.boolean(name, usual) for name, usual in _FROZEN.items())
    return not all(agree)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value] if value else []
