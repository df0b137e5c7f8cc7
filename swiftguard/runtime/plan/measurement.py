"""The peaks of one batch. The loss and the rest of the step grow with different things, so each has its own."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, ContextManager

import torch

from ..shared.protocol import Measure
from .meters import Meter

_BYTES_PER_LOGIT = 24  # the most that a loss keeps: the logits, their float32 copy, the softmax and the gradients
_LOSS, _REST = range(2)

Watch = Callable[..., ContextManager[None]]  # see TrainerAdapter.watching_the_head


class Measurement:
    """The loss lasts from the output layer's forward pass to the end of its backward pass."""

    def __init__(self, meter: Meter, head: Any, watch: Watch) -> None:
        self._meter, self._head, self._watch = meter, head, watch
        self._hooks = contextlib.ExitStack()
        self._resident = self._before_logits = meter.now()
        self._peaks = [self._resident, self._resident]
        self._part = _REST
        self._logits = 0
        self._seconds = 0.0

    def __enter__(self) -> Measurement:
        if self._head is not None:
            self._hooks.enter_context(self._watch(self._head, self._enter_head))
        self._began = time.monotonic()
        self._meter.start()
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._hooks.close()
        if error is None:
            self._end_part()
        self._seconds = time.monotonic() - self._began

    def result(self, evaluation: bool) -> Measure:
        """The caller adds the batch."""
        logits = [
            min(peak - before, self._logits * _BYTES_PER_LOGIT)
            if self._logits and self._head.weight.device == device
            else 0
            for peak, before, device in zip(self._peaks[_LOSS], self._before_logits, self._meter.devices)
        ]
        peaks, shares = (*self._peaks[_LOSS], *self._peaks[_REST]), (*(max(0, n) for n in logits), *[0] * len(logits))
        return Measure((), evaluation, peaks, tuple(self._resident * 2), shares, self._seconds)

    def _end_part(self) -> None:
        self._peaks[self._part] = list(map(max, self._peaks[self._part], self._meter.stop()))

    def _begin(self, part: int) -> None:
        self._end_part()
        self._part = part
        self._meter.start()

    def _enter_head(self, head: Any, inputs: tuple[Any, ...]) -> None:
        if not inputs or not torch.is_tensor(inputs[0]):
            return
        hidden = inputs[0]
        self._begin(_LOSS)
        if hidden.requires_grad or not self._logits:  # a reference model's pass may come before or after
            self._before_logits = self._meter.now()
            self._logits = hidden.numel() // hidden.shape[-1] * head.out_features
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._begin(_REST))
