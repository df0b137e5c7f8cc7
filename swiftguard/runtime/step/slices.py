"""Running a module on a slice of the positions at a time."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.utils.checkpoint

# For fewer rows, MKL adds up a vocabulary one term at a time, which rounds 40 times as coarsely and always one way.
_LEAST_ROWS = 4


def slices_of(count: int, size: int) -> list[slice]:
    """Of about `size` positions each."""
    starts = range(0, max(1, count - _LEAST_ROWS + 1), max(size, _LEAST_ROWS))
    return list(map(slice, starts, (*starts[1:], count)))


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """Nothing of it is kept for the backward pass, which runs it again."""
    if not torch.is_grad_enabled():
        return function(*args)
    # ms-swift replaces it with one that may be reentrant, under which a weight cannot be used twice.
    checkpoint = getattr(torch.utils.checkpoint, "_old_checkpoint", torch.utils.checkpoint.checkpoint)
    # ZeRO-3 empties a weight between its uses, which would look like another tensor.
    return checkpoint(function, *args, use_reentrant=False, determinism_check="none")


class EarlyGradient(torch.autograd.Function):  # type: ignore[misc,unused-ignore]
    """Slices whose first value gets its gradient at once, so that nothing is kept of them and nothing is run again.

    `run` gets one of the `parts`, those rows of `hidden`, and the `weights`. Its first value is a number for each row,
    which depends on no other row. If a weight is trained, only the sum of those numbers may be used.
    """

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], parts: list[slice], hidden: Any, *weights: Any) -> Any:
        found = []
        inner = torch.empty_like(hidden)
        leaves = [weight.detach().requires_grad_(weight.requires_grad) for weight in weights]
        for part in parts:
            rows = hidden[part].detach().requires_grad_()
            with torch.enable_grad():
                first, *others = run(part, rows, *leaves)
                others = [own.detach() for own in others]
                first.sum().backward(inputs=[own for own in (rows, *leaves) if own.requires_grad])
            inner[part] = rows.grad
            found.append((first.detach(), *others))
        context.run = run
        context.parts = parts
        context.set_materialize_grads(False)
        context.save_for_backward(hidden, inner, *weights, *(leaf.grad for leaf in leaves))
        return tuple(map(torch.cat, zip(*found)))

    @staticmethod
    def backward(context: Any, outer: Any, *further: Any) -> tuple[Any, ...]:
        hidden, inner, *saved = context.saved_tensors
        weights = saved[: len(saved) // 2]
        outer = inner.new_zeros(len(inner)) if outer is None else outer.to(inner.device)
        gradient = (outer.reshape(-1, 1) * inner).to(inner.dtype)
        used = [number for number, own in enumerate(further) if own is not None and own.any()]
        for part in context.parts if used else ():
            rows = hidden[part].detach().requires_grad_()
            with torch.enable_grad():
                values = context.run(part, rows, *weights)[1:]
            outers = [further[number][part] for number in used]
            gradient[part] += torch.autograd.grad([values[number] for number in used], rows, outers)[0]
        return None, None, gradient, *(None if own is None else _times(own, outer[0]) for own in saved[len(weights) :])


def _times(tensor: Any, factor: Any) -> Any:
    """A card would round the factor to the tensor's 16 bits, and so scale all elements wrongly alike."""
    factor = factor.to(tensor.device)
    return torch.mul(tensor, factor.reshape(1), out=torch.empty_like(tensor)) if tensor.is_cuda else tensor * factor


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
