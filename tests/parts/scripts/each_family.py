"""Each part gives the typed gradient, alone and with the others, or is refused."""

import torch
from common import ON_A_CARD, ROUNDING, stepper_of

from tests.guard.plugins.families import FAMILIES, examine

NAMES = "chunked_loss", "lean_adapters", "spared_layers", "tiled_mlp", "fused_layers", "activation_offload"
PARTS = dict.fromkeys(NAMES, True)
NEED_A_CARD = set() if ON_A_CARD else {"fused_layers", "activation_offload"}
NEEDED = {"mistral", "gemma2", "qwen3_moe", "qwen3_5", "qwen2_vl", "llava"}


def refused(stepper, bound=ROUNDING):
    found = examine(stepper.adapter, PARTS, also_together=True)
    assert all(isinstance(value, str) or value < bound for value in found.values()), found
    return {name for name, value in found.items() if isinstance(value, str)}


def case_with_lora():
    assert FAMILIES.keys() >= NEEDED
    found = {name: refused(stepper_of(name)) for name in FAMILIES}
    assert found == dict.fromkeys(FAMILIES, NEED_A_CARD) | {"qwen3_moe, balanced": NEED_A_CARD | {"tiled_mlp"}}, found


def case_with_all_weights_trained():
    for name in ("llama", "gemma2"):
        assert refused(stepper_of(name, "full")) == NEED_A_CARD | {"lean_adapters"}


def case_in_bfloat16_under_both_kinds_of_checkpoint():
    for is_reentrant in (False, True):
        stepper = stepper_of(lora={"target_modules": "all-linear"}, dtype=torch.bfloat16, is_reentrant=is_reentrant)
        assert refused(stepper, 0.03) == NEED_A_CARD
