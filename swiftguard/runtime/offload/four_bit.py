"""bitsandbytes' 4-bit weights, streamed. Their scales stay on the card: those take a thirtieth to an eighth as much."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .streamed_tensor import StreamedTensor
from .visits import Matrix, Streamer


def can_stream(quantiser: Any) -> bool:
    """Older releases hand a weight's address to their kernels, with no operator that would fetch it first."""
    return type(quantiser).__name__ == "Bnb4BitHfQuantizer" and hasattr(torch.ops.bitsandbytes, "gemm_4bit")


def streamed(weight: Any, streamer: Streamer, layer: int) -> Any:
    """What takes the place of a weight that has just been quantised. None for any other."""
    if not getattr(weight, "bnb_quantized", False) or isinstance(weight, StreamedTensor):
        return None
    result = _streamed_kind(weight.__class__).of(Matrix(streamer, layer, weight.data))
    vars(result).update(vars(weight))
    return result


@functools.lru_cache(maxsize=None)
def _streamed_kind(plain: Any) -> Any:
    class Params4bit(StreamedTensor, plain):  # type: ignore[misc,unused-ignore]  # peft tells it by this name
        def to(self, *args: Any, **kwargs: Any) -> Any:
            device = torch._C._nn._parse_to(*args, **kwargs)[0]
            if device is None or torch.empty(0, device=device).device == self.device:
                return self
            return self._as_plain().to(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self._as_plain().__reduce_ex__(protocol)

        def _as_plain(self) -> Any:
            weight = torch.Tensor._make_subclass(plain, self.on_host().clone())
            vars(weight).update({name: own for name, own in vars(self).items() if name != "matrix"})
            return weight

    return Params4bit
