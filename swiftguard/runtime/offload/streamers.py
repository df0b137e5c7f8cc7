"""The models of this process whose layers are streamed. It imports no torch, since every launch asks."""

from __future__ import annotations

import weakref
from typing import Any

LOADED: weakref.WeakSet[Any] = weakref.WeakSet()  # each a `visits.Streamer`


def turn(count: int | None) -> None:
    """So many layers of each model are streamed from now on. None leaves them as they are."""
    if count:
        for streamer in LOADED:
            streamer.turn(count)


def resident_sizes() -> tuple[int, ...]:
    """What the other layers take on the card, with none streamed, with one, and so on up to all."""
    depth = max((len(streamer.layers) for streamer in LOADED), default=-1)
    return tuple(sum(streamer.resident_size(count) for streamer in LOADED) for count in range(depth + 1))
