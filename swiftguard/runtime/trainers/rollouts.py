"""Trainers that generate in their step: telling one, and what may change in it."""

from __future__ import annotations

import inspect
import re
import sys
from types import CodeType
from typing import Any, Iterator

from ..shared.rollout_rules import traits_of_options, unknown_step, unlisted
from ..shared.traits import Traits

_PACKAGES = {"trl": "trl", "swift": "ms-swift"}
_LIBRARIES = (*_PACKAGES, "transformers", "torch")
_GENERATING_MODULE = re.compile(
    r"(trl|swift)\..*\b(\w*(?:grpo|distillation)|gkd|ppo|rloo|online_dpo|nash_md|xpo|rollout)_(?:trainer|mixin)"
)
_STEP = ("training_step", "compute_loss", "_prepare_inputs", "get_batch_samples")
# A rule holds for the library's own code in all of these.
_SHAPE_THE_GRADIENT = (
    *_STEP,
    *("_compute_loss", "_compute_loss_single", "_compute_loss_and_metrics", "generalized_jsd_loss"),
    *("_get_per_token_logps_and_entropies", "_generate_and_score_completions", "_prepare_batch_inputs"),
    *("get_train_dataloader", "_get_train_sampler", "_compute_jsd_loss"),
)


def generates(trainer: Any) -> bool:
    """It is built on one of the libraries' trainers that do, or the code of its step calls `generate`."""
    return kind_of(trainer) is not None or "generate" in _names_in_the_step(type(trainer))


def traits_of(trainer: Any) -> Traits:
    """For a trainer that generates: those that keep its batch as typed, or the guard out of its step."""
    found, name = kind_of(trainer), type(trainer).__name__
    if found is None:
        return {"own_rollouts": name}
    package, method = found
    version = sys.modules["swift" if package == "ms-swift" else package].__version__
    replaced = next((own for own in _SHAPE_THE_GRADIENT if not _is_the_librarys(trainer, own)), None)
    by_swift = package == "ms-swift" and _option(trainer, "router_aux_loss_coef")
    return {
        "own_method": replaced and f"{name} has its own {replaced}",
        "router_loss": getattr(trainer, "aux_loss_enabled", False) or by_swift,
        "unlisted": unlisted(package, version, method, _loss(trainer)),
        "unknown_rollouts": unknown_step(package, version, method),
        **traits_of_options(method, lambda option: _option(trainer, option)),
    }


def kind_of(trainer: Any) -> tuple[str, str] | None:
    """The package and the method of the library's trainer that it is built on, if that generates."""
    modules = (kind.__module__ for kind in type(trainer).__mro__)
    found = next(filter(None, map(_GENERATING_MODULE.fullmatch, modules)), None)
    return (_PACKAGES[found[1]], found[2]) if found else None


def _option(trainer: Any, name: str) -> Any:
    """The trainer computes with its own copy, where it has one."""
    return getattr(trainer, name, getattr(trainer.args, name, None))


def _loss(trainer: Any) -> str | None:
    loss = _option(trainer, "loss_type")
    return " ".join(loss) if isinstance(loss, (list, tuple)) else loss


def _is_the_librarys(trainer: Any, name: str) -> bool:
    """By where the code is, since a wrapper copies the name and module of what it wraps."""
    function = getattr(trainer, name, None)
    while function is not None:
        module = getattr(function, "__globals__", {}).get("__name__", "")
        is_a_variant = module.startswith("trl.experimental.") and not module.endswith(".gkd_trainer")
        if is_a_variant or module.partition(".")[0] not in _LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _names_in_the_step(trainer_type: type) -> set[str]:
    """Those that its step uses, followed through its methods and the functions of their modules."""
    kinds = [kind for kind in trainer_type.__mro__ if kind.__module__.partition(".")[0] != "transformers"]
    spaces = [*map(vars, kinds), *(vars(sys.modules[k.__module__]) for k in kinds if k.__module__ in sys.modules)]
    modules = {kind.__module__ for kind in kinds}
    names = set(_STEP)
    waiting = list(_STEP)
    while waiting:
        name = waiting.pop()
        found = (getattr(space[name], "__func__", space[name]) for space in spaces if name in space)
        for function in filter(inspect.isfunction, found):
            code = getattr(inspect.unwrap(function), "__code__", None)
            new = set(_names_in(code)) - names if code and function.__module__ in modules else set()
            names |= new
            waiting += new
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
