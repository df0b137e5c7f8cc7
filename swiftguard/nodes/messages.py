"""What travels between nodes, and its check on arrival. None of it is a command, a path or a variable."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

from swiftguard.core import Failure
from swiftguard.runtime.shared.codec import decode, encode
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Parts, Tally

MOST_BYTES = 1 << 20
MOST_CHARACTERS = 500
_LARGEST = 1 << 62
T = TypeVar("T")


@dataclass(frozen=True)
class Beat:
    """A sign of life."""

    token: str  # new with each supervisor, so that nothing of an earlier one counts
    count: int
    round: int  # the last in which it has spoken
    exit_code: int | None = None  # it has left
    was_stopped: bool = False  # by a signal
    step: int | None = None  # the last that its trainer has shown
    greeted: tuple[str, ...] = ()  # the tokens of nodes that are arriving. No earlier run's beat can hold one of them
    is_at_work: bool = False  # a rank of its rehearsal does more than wait for the others


@dataclass(frozen=True)
class Terms:
    """What a node understands the job to be, and what its user allows."""

    facts: Mapping[str, str]  # a digest of each
    fixed: tuple[str, ...]
    keep: tuple[str, ...]
    headroom: float
    max_data_loss: float
    max_token_loss: float | None
    min_length: int
    min_pixels: int
    max_trials: int
    asks_first: bool


@dataclass(frozen=True)
class Saved:
    """A checkpoint that a node could resume from."""

    launch: int
    step: int
    ranks: tuple[int, ...]  # whose own files it has


@dataclass(frozen=True)
class Report:
    """A node's part of an `Outcome`."""

    is_probed: bool  # it is the answer of a rehearsal
    ends_the_launch: bool = False  # its processes are gone, so the other nodes' would wait for them
    is_a_consequence: bool = False  # of another node's end
    failure: Failure | None = None
    unprobed: str | None = None
    exit_code: int | None = None
    seconds: float = 0.0
    peak: int | None = None
    limit: int | None = None
    step: int | None = None
    training: int = 1
    in_another_trainer: bool = False
    survived: bool = False
    has_resolved: bool = False
    has_checked: bool = False
    tally: Tally | None = None
    settled: Settings | None = None
    saves_above: Mapping[str, int] = field(default_factory=dict)
    parts: Parts | None = None  # of its survey

    @property
    def has_finished(self) -> bool:
        return self.exit_code == 0 and not self.ends_the_launch


@dataclass(frozen=True)
class Said:
    """One node's word in a round. One of the last five fields is set."""

    token: str
    round: int
    terms: Terms | None = None
    digest: str | None = None
    limit: int | None = None  # 0 if it is unknown
    saved: tuple[Saved, ...] | None = None
    report: Report | None = None


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(encode(values), sort_keys=True).encode()).hexdigest()[:16]


def write(message: Beat | Said) -> str:
    return json.dumps(encode(message, _printable), separators=(",", ":"))


def read(kind: type[T], text: str | None) -> T | None:
    """None unless it is just what `write` makes of a message of that kind."""
    if text is None or len(text) > MOST_BYTES:
        return None
    try:
        value = json.loads(text)
        return decode(kind, value) if _conforms(kind, value) else None
    except (ValueError, RecursionError, OverflowError):
        return None


def _printable(text: str) -> str:
    """It may reach another node's terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:MOST_CHARACTERS])


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _conforms(kind: Any, value: Any) -> bool:
    if kind in (int, float):
        return type(value) in (int, kind) and math.isfinite(value) and abs(value) < _LARGEST
    if kind is str:
        return type(value) is str and len(value) <= MOST_CHARACTERS and value.isprintable()
    if kind in (bool, type(None)):
        return type(value) is kind
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(argument, value) for argument in arguments)
    if origin is tuple:
        if type(value) is not list:
            return False
        kinds = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        return len(kinds) == len(value) and all(map(_conforms, kinds, value))
    if origin is Mapping:
        return type(value) is dict and all(_conforms(str, k) and _conforms(arguments[1], v) for k, v in value.items())
    if hasattr(kind, "__dataclass_fields__"):
        hints = _fields(kind)
        return (
            type(value) is dict and value.keys() == hints.keys() and all(_conforms(hints[n], value[n]) for n in hints)
        )
    return issubclass(kind, Enum) and any(value == member.value for member in kind)
