"""Which code is the user's. Theirs may change at any step, and keeps state that no library saves."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
import types
from typing import Any, Iterable

from ..weights import modules_of

OURS = frozenset({"swiftguard", "_swiftguard_probe", "swiftguard_runtime"})
_TRAINING = "torch torchvision transformers accelerate peft trl swift llamafactory axolotl deepspeed datasets"
_KERNELS = "bitsandbytes liger_kernel flash_attn fla timm gptqmodel awq torchao kernels numpy"
_STANDARD = getattr(sys, "stdlib_module_names", ("builtins", "collections", "contextlib", "functools"))
_LIBRARIES = frozenset({*_TRAINING.split(), *_KERNELS.split(), *_STANDARD}) | OURS
_MAKES_THE_LOSS = re.compile(r"loss|forward|training_step|prepare_inputs")


def package_of(value: Any) -> str:
    """Where its code is. A wrapper borrows the name of what it wraps, but not the globals."""
    while isinstance(value, (functools.partial, types.MethodType)):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).partition(".")[0]


def is_users(value: Any) -> bool:
    wrapped = vars(value).get("__wrapped__") if isinstance(value, (types.FunctionType, functools.partial)) else None
    return package_of(value) not in _LIBRARIES or (wrapped is not None and is_users(wrapped))


def wrote_the_loss(trainer: Any) -> bool:
    owners = (trainer, *type(trainer).__mro__)
    methods = [value for owner in owners for name, value in vars(owner).items() if _MAKES_THE_LOSS.search(name)]
    for module in modules_of(trainer):
        methods += [type(module).forward, *(vars(module).get(name) for name in ("forward", "_loss_function"))]
    return any(is_users(method) for method in methods if callable(method))


def callbacks_and_hooks(trainer: Any) -> list[Any]:
    """The user's."""
    tables = (table for module in modules_of(trainer) for table in (module._forward_pre_hooks, module._forward_hooks))
    hooks = {id(hook): hook for table in tables for hook in table.values()}
    return list(filter(is_users, (*trainer.callback_handler.callbacks, *hooks.values())))


def runs_users_code(trainer: Any) -> bool:
    """In its step: as the loss, a callback or a hook."""
    return wrote_the_loss(trainer) or bool(callbacks_and_hooks(trainer))


def users_modules(parts: Iterable[Any]) -> dict[str, types.ModuleType]:
    """Those that are not installed, and those of any package that one of the training's `parts` comes from.

    By their keys in `sys.modules`: under a profiler or a debugger, two of them call themselves `__main__`.
    """
    packages = {package_of(part) for part in parts if is_users(part)}
    found = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package in _LIBRARIES or type(module) is not types.ModuleType:
            continue
        file = vars(module).get("__file__")
        if package in ("__main__", *packages) or (isinstance(file, str) and not _is_installed(os.path.dirname(file))):
            found[name] = module
    return found


@functools.lru_cache(maxsize=None)
def _is_installed(folder: str) -> bool:
    parent = os.path.dirname(folder)
    if folder == os.path.dirname(os.__file__) or (folder in sys.path and _holds_packages(folder)):
        return True
    return parent != folder and _is_installed(parent)


def _holds_packages(folder: str) -> bool:
    return folder.endswith("-packages") or bool(glob.glob(os.path.join(glob.escape(folder), "*.dist-info")))
