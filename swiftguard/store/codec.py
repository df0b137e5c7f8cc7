"""The frozen dataclasses of `core` as JSON, and back."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def encode(value: Any, text: Callable[[str], str] = str) -> Any:
    """Every string that is a value goes through `text`."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name), text) for field in dataclasses.fields(value)}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): encode(item, text) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item, text) for item in value]
    return text(value) if isinstance(value, str) and value else value


def decode(kind: type[T], value: Any) -> T:
    """A missing field takes its default and an unknown one is passed over, so that fields can be added."""
    return typing.cast(T, _decode(kind, value))


def _decode(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if value is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _decode(arguments[0], value)
    if origin is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        return tuple(map(_decode, kinds, value))
    if origin is Mapping:
        return {arguments[0](key): _decode(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _decode(hint, value[name]) for name, hint in _hints(kind).items() if name in value})
    return kind(value)
