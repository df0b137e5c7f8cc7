"""Ending the round in which DDP reduces a step's gradients, for a rank whose backward pass has failed or never began.

That runs in C++, where no journal sees it. So the rank gives DDP zeros for the gradients that it still waits for.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch

from .. import ranks
from ..patches import around
from .drain import Drain


class Reducer:
    def __init__(self, ddp: Any, drain: Drain) -> None:
        self._ddp = ddp
        self._drain = drain
        self._weights = [weight for weight in ddp.module.parameters() if weight.requires_grad]
        self._before: list[tuple[Any, int]] | None = None  # each gradient and its version, while a round is on

    def watching(self, accelerator: Any) -> contextlib.AbstractContextManager[None]:
        return around(accelerator, backward=self._backward)

    def finish(self) -> None:
        """The round that this rank is in, if any."""
        before = self._before or ()
        self._before = None
        for weight, (gradient, version) in zip(self._weights, before):
            if weight.grad is gradient and (gradient is None or gradient._version == version):
                try:
                    _give_zeros([weight.view_as(weight)])
                except RuntimeError as error:  # DDP has already taken one that the forward pass left unused
                    if not (self._ddp.find_unused_parameters and "ready only once" in str(error)):
                        raise

    def stand_in(self) -> None:
        """A whole round, after which DDP expects no gradient."""
        ranks.rebuild_buckets(self._ddp)  # or it would note the order of the gradients twice
        outputs = [weight.view_as(weight) for weight in self._weights]
        self._ddp.reducer.prepare_for_forward()
        self._ddp.reducer.prepare_for_backward(outputs if self._ddp.find_unused_parameters else [])
        _give_zeros(outputs)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._ddp.require_backward_grad_sync:
            gradients = [weight.grad for weight in self._weights]
            before = [(own, 0 if own is None else own._version) for own in gradients]
            self._drain.note()
            self._before = before
        result = original(*args, **kwargs)
        self._before = None
        return result


def _give_zeros(outputs: list[Any]) -> None:
    torch.autograd.backward(outputs, [own.new_zeros(()).expand_as(own) for own in outputs])
