"""A change that cannot matter, and yet rounds everything anew. What it does to a step is the noise of that step.

Each linear layer gets its input scaled up and its output scaled back. That shows the layer's real precision, be it
TF32, autocast's or a quantised one, with no need to know which. Scaling the loss does the same for the backward pass.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

import torch

from ..patches import replaced
from ..trainers.authors import package_of

_GOLDEN = 0.6180339887  # its multiples spread evenly


def linear_layers(modules: Sequence[Any]) -> list[Any]:
    """Anyone else's subclass may not be linear, and would make the noise so large that all passes."""
    kinds = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    layers = (module for module in modules if isinstance(module, kinds) or type(module).__name__ == "Conv1D")
    known = ("torch", "bitsandbytes")
    return [own for own in layers if package_of(type(own).forward) in known or type(own).__name__ == "Conv1D"]


def loss_scale(variant: int) -> float:
    """Close to 1, since a gradient that a layer adds by itself is not scaled, and would pass for noise."""
    return 1 + 0.03 * (variant * _GOLDEN % 1)


@contextlib.contextmanager
def rerounded(layers: Sequence[Any], variant: int) -> Iterator[None]:
    """Variant 0 changes nothing."""
    factor = 0.7 + 0.6 * (variant * _GOLDEN % 1)
    with contextlib.ExitStack() as undo:
        for layer in layers if variant else ():
            if package_of(vars(layer).get("forward", torch.nn.Linear)) in ("torch", "accelerate"):
                undo.enter_context(replaced(layer, forward=functools.partial(_scaled, layer, layer.forward, factor)))
        yield


def _scaled(layer: Any, forward: Callable[..., Any], factor: float, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or not torch.is_tensor(args[0]):
        return forward(*args, **kwargs)
    with replaced(layer, **{} if layer.bias is None else {"bias": layer.bias * factor}):
        return forward(args[0] * factor, **kwargs) / factor


def resolution_of(loss: Any) -> float:
    """The relative step between the values that it can take. One that went through bfloat16 hardly shows noise."""
    coarsest = 0.0
    level = [loss.grad_fn]
    for _ in range(8):
        outputs = [(node, own) for node in filter(None, level) for own in getattr(node, "_input_metadata", ())[:1]]
        small = [(node, own.dtype) for node, own in outputs if len(own.shape) < 2]
        coarsest = max([coarsest, *(torch.finfo(dtype).eps for _, dtype in small)])
        level = [further for node, _ in small for further, _ in node.next_functions]
    return max(coarsest, torch.finfo(loss.dtype).eps)
