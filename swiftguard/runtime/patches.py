"""Patching a library when it is imported, or an object for a while."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator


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


@contextlib.contextmanager
def around_a_method(kind: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Like `wrap`, for a while, and for every instance."""
    usual = getattr(kind, name)
    wrap(kind, name, wrapper)
    try:
        yield
    finally:
        setattr(kind, name, usual)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Attributes of an object, for a while. One that it only inherited is inherited again afterwards."""
    own = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(owner).pop(name, None)
        vars(owner).update(own)


def around(owner: Any, **wrappers: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Like `wrap`, for a while."""
    originals = {name: getattr(owner, name) for name in wrappers}
    wrapped = {name: functools.wraps(own)(functools.partial(wrappers[name], own)) for name, own in originals.items()}
    return replaced(owner, **wrapped)


def arguments_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The TrainingArguments in a call of Trainer(...), or None."""
    return next((value for value in (*args, *kwargs.values()) if hasattr(value, "per_device_train_batch_size")), None)
