"""Patching a library when it is imported, and setting a Trainer's arguments from outside its script.

A recipe for a script that builds its own arguments carries a copy of this file, so it must stand alone.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable


class _AfterImport:
    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name = name
        self._patch = patch
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        import importlib.util

        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == self._name:  # a zip file has one loader for all its modules
                    self._patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, patch))


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original method, then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def override_arguments(values: dict[str, Any]) -> None:
    def construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        for argument in (*args, *kwargs.values()):
            if hasattr(argument, "per_device_train_batch_size"):
                for name, value in values.items():
                    if hasattr(argument, name):
                        setattr(argument, name, value)
        original(trainer, *args, **kwargs)

    after_import("transformers.trainer", lambda module: wrap(module.Trainer, "__init__", construct))
