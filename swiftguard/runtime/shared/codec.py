"""Frozen dataclasses as JSON, and back: for the probe's messages and for stored files."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")

_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))


@functools.lru_cache(maxsize=None)
def _fields(kind: Any) -> list[tuple[str, str, Any]]:
    """Name, key and type. A field that was renamed keeps its key, as `stored_as` in its metadata."""
    hints = typing.get_type_hints(kind)
    return [(f.name, f.metadata.get("stored_as", f.name), hints[f.name]) for f in dataclasses.fields(kind)]


def encode(value: Any, text: Callable[[str], str] = str) -> Any:
    """Every string that is a value goes through `text`."""
    if hasattr(value, "__dataclass_fields__"):
        return {key: encode(getattr(value, name), text) for name, key, _ in _fields(value.__class__)}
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
    if value is None or kind is Any:
        return value
    if origin in _UNIONS:
        return _decode(arguments[0], value)
    if origin is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        return tuple(map(_decode, kinds, value))
    if origin is Mapping:
        return {arguments[0](key): _decode(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _decode(hint, value[key]) for name, key, hint in _fields(kind) if key in value})
    return kind(value)
