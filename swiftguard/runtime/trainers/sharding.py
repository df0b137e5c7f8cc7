"""What DeepSpeed or FSDP wrap a trainer's models in, and whether that is of a kind whose steps can be taken back."""

from __future__ import annotations

import re
import sys
from typing import Any

_OLDEST_DEEPSPEED = (0, 14, 5)
_ZERO_OPTIMIZERS = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")
# Attributes of the engine or its optimizer. Each keeps tensors or files that a failed step would leave changed.
_NOT_REWOUND = {
    "swap_optimizer": "NVMe offload",
    "params_in_nvme_and_cpu": "NVMe offload",
    "backup_optimizer": "partial offload",
    "zenflow": "ZenFlow",
    "use_muon": "Muon",
    "has_moe_layers": "expert parallelism",
    "mpu": "model parallelism",
    "torch_autocast_gradscaler": "torch's gradient scaler",
}


def engines_of(trainer: Any) -> list[Any]:
    """DeepSpeed's, of the trained model and then of its reference or teacher."""
    models = (trainer.model_wrapped, getattr(trainer, "ref_model", None), getattr(trainer, "teacher_model", None))
    return [model for model in models if hasattr(type(model), "zero_optimization_stage")]


def fsdp2_roots_of(trainer: Any) -> list[Any]:
    models = (trainer.model, getattr(trainer, "ref_model", None))
    return [model for model in models if hasattr(type(model), "_get_fsdp_state")]


def fsdp2_groups_of(root: Any) -> list[Any]:
    """Each gathers and reduces some weights together."""
    states = (module._get_fsdp_state() for module in root.modules() if hasattr(type(module), "_get_fsdp_state"))
    return [group for state in states for group in state._fsdp_param_groups]


def gathers_its_weights(model: Any) -> bool:
    """Under ZeRO-3 and FSDP 2, every rank must call each of its layers as often as the others."""
    has_shards = any(hasattr(weight, "ds_id") for weight in model.parameters())
    return has_shards or any(hasattr(type(module), "_get_fsdp_state") for module in model.modules())


def can_go_back_together(trainer: Any) -> bool:
    from .. import ranks  # which needs torch

    ddp = ranks.ddp_of(trainer)
    if trainer.is_deepspeed_enabled or getattr(trainer, "is_fsdp_enabled", False):
        is_known = not (odd_deepspeed(trainer) or odd_fsdp(trainer))
    elif ddp is not None and ranks.are_several():
        # A hook may keep state of its own, and gradients that are views of a bucket share their version.
        is_known = not (ranks.has_own_rules(ddp) or ddp.gradient_as_bucket_view)
    else:
        return False
    return is_known and hasattr(sys.modules["torch.distributed.distributed_c10d"], "_resolve_process_group")


def odd_deepspeed(trainer: Any) -> str | None:
    """What it uses that cannot be rewound. None for ZeRO-1, 2 and 3, and without DeepSpeed."""
    if not trainer.is_deepspeed_enabled:
        return None
    engine = trainer.model_wrapped
    version = tuple(map(int, re.findall(r"\d+", sys.modules["deepspeed"].__version__)[:3]))
    if version < _OLDEST_DEEPSPEED:
        return f"a release before {'.'.join(map(str, _OLDEST_DEEPSPEED))}"
    if type(engine.optimizer).__name__ not in _ZERO_OPTIMIZERS:
        return "no optimizer of ZeRO's"
    config = engine._config.zero_config
    is_quantised = config.zero_quantized_weights or config.zero_quantized_gradients
    if is_quantised or config.zero_quantized_nontrainable_weights or config.zero_hpz_partition_size > 1:
        return "ZeRO++"
    held = {**vars(engine), **vars(engine.optimizer)}
    return next((what for name, what in _NOT_REWOUND.items() if held.get(name)), None)


def odd_fsdp(trainer: Any) -> str | None:
    """Likewise."""
    if not getattr(trainer, "is_fsdp_enabled", False):
        return None
    if trainer.model not in fsdp2_roots_of(trainer):
        return "FSDP 1"
    if not hasattr(trainer.model, "reset_iter_state"):
        return "FSDP 2 of a torch that cannot reset it"
    groups = fsdp2_groups_of(trainer.model)
    if any(weight.offload_to_cpu for group in groups for weight in group.fsdp_params):
        return "FSDP 2 with offload"
    if any(weight._sharding_spec.mesh.ndim > 1 for group in groups for weight in group.fsdp_params):
        return "FSDP 2 on a mesh of several dimensions"
    return None
