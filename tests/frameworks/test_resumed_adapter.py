"""A recipe leaves out the typed checkpoint only if it would build the same adapter without it."""

import json

import pytest

from swiftguard import frameworks
from swiftguard.core import Command

CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 32, "lora_dropout": 0.05}
TYPED = {"target_modules": ["all-linear"], "lora_bias": "none", "modules_to_save": [], "target_regex": None}


@pytest.mark.parametrize(
    ("flags", "typed", "is_left_out"),
    [
        ("--lora_rank 2", TYPED, True),
        ("", TYPED, False),
        ("--lora_rank 2", TYPED | {"target_modules": ["q_proj"]}, False),
        ("--lora_rank 2 --target_modules q_proj", TYPED | {"target_modules": ["q_proj"]}, True),
        ("--lora_rank 2", None, False),
    ],
)
def test_ms_swift(tmp_path, flags, typed, is_left_out):
    (checkpoint := tmp_path / "checkpoint-4").mkdir()
    (checkpoint / "adapter_config.json").write_text(json.dumps(CONFIG))
    if typed:
        (checkpoint / "args.json").write_text(json.dumps(typed))
    words = f"swift sft --model m --resume_from_checkpoint checkpoint-4 {flags}".split()
    training = frameworks.read(Command(tuple(words), cwd=str(tmp_path)), {}, 1, versions={"ms-swift": "4.6.0"})
    assert (training.goes_on_from is not None) == is_left_out
