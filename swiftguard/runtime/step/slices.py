"""Running a module on a slice of the positions at a time."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.utils.checkpoint


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """Nothing of it is kept for the backward pass, which runs it again."""
    if not torch.is_grad_enabled():
        return function(*args)
    # ms-swift replaces it with one that may be reentrant, under which a weight cannot be used twice.
    checkpoint = getattr(torch.utils.checkpoint, "_old_checkpoint", torch.utils.checkpoint.checkpoint)
    # ZeRO-3 empties a weight between its uses, which would look like another tensor.
    return checkpoint(function, *args, use_reentrant=False, determinism_check="none")


def positions_in(hidden: Any) -> int:
    return int(hidden.shape[:-1].numel()) if torch.is_tensor(hidden) and hidden.ndim > 1 else 0


def in_tiles(forward: Callable[[Any], Any], hidden: Any, count: int) -> Any:
    """A mixture of experts may return its router's scores too, with a row for each position."""
    positions = positions_in(hidden)
    flat = hidden.reshape(*[1] * (hidden.ndim - 2), positions, hidden.shape[-1])
    # With fewer positions than tiles, which other ranks may ask for, the first is repeated and then left out.
    sizes = [len(part) for part in torch.arange(positions).tensor_split(min(count, positions))]
    tiles = [*flat.split(sizes, -2), *[flat[..., :1, :]] * (count - len(sizes))]
    results = [recomputed(forward, tile) for tile in tiles]

    def joined(parts: Any) -> Any:
        return None if parts[0] is None else torch.cat(parts, -2)[..., :positions, :]

    if torch.is_tensor(results[0]):
        return joined(results).reshape(*hidden.shape[:-1], -1)
    first, *others = map(joined, zip(*results))
    return first.reshape(*hidden.shape[:-1], -1), *others
