"""A trainer's models, weights and optimizer, without what libraries wrap them in."""

from __future__ import annotations

from typing import Any, Iterable


def models_of(trainer: Any) -> list[Any]:
    """The trained model and its reference or GKD's teacher, without what DeepSpeed or DDP wrap them in."""
    teacher = getattr(trainer, "teacher_model", None) if hasattr(trainer, "generalized_jsd_loss") else None
    models = (trainer.model, getattr(trainer, "ref_model", None), teacher)
    return [getattr(model, "_modules", {}).get("module", model) for model in models if model is not None]


def modules_of(trainer: Any) -> list[Any]:
    return [module for model in models_of(trainer) for module in model.modules()]


def shard_of(tensor: Any) -> Any:
    """This rank's part of it: ZeRO-3 and FSDP 2 keep no more."""
    tensor = getattr(tensor, "ds_tensor", tensor)
    return getattr(tensor, "_local_tensor", tensor)


def size_of(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def trained_weights(trainer: Any) -> list[Any]:
    return [weight for weight in trainer.model.parameters() if weight.requires_grad]


def plain_optimizer(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    for _ in range(3):  # accelerate and DeepSpeed each wrap it
        optimizer = getattr(optimizer, "optimizer", optimizer)
    return optimizer


def keeps_its_state(optimizer: Any) -> bool:
    """Whether a step would change state that it has already, or make paged state, which is never freed."""
    states = (state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict))
    has_some = any(hasattr(value, "shape") for state in states for value in state.values())
    return has_some or bool(getattr(optimizer, "is_paged", False))


def zero_the_learning_rate(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] and group["lr"] * 0  # it may be None, or a tensor
