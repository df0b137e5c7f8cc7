"""Measuring a job that does not fit: no gradient is kept and no optimizer state made, and their sizes are added."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from operator import add
from typing import Any, Callable

import torch

from ..shared.protocol import Measure
from ..step.run import Stepper
from ..weights import plain_optimizer, size_of, trained_weights, zero_the_learning_rate
from .meters import Meter, state_of
from .steps import StepRunner

_SAMPLE_SHARE = 8  # the sample takes this part of the free memory at most, and each weight this part of the sample


class Sizer(StepRunner):
    def __init__(self, stepper: Stepper, meter: Meter, progress: Callable[[str], None], limit: int) -> None:
        trainer = stepper.trainer
        if stepper.adapter.is_sharded:
            raise NotImplementedError("a sharded optimizer cannot be sized")
        super().__init__(stepper, meter, progress, may_step=True)
        self._trained = trained_weights(trainer)
        self._accumulates = False
        plain_optimizer(trainer).state.clear()
        state_share, copies = self._step_a_sample((limit - max(meter.now())) // _SAMPLE_SHARE)
        self._gradients = [size_of(p for p in self._trained if p.device == device) for device in meter.devices]
        self.state = [round(size * state_share) for size in self._gradients]
        if type(plain_optimizer(trainer)).__module__.startswith("bitsandbytes"):  # its embeddings keep 32-bit state
            for module in trainer.model.modules():
                if isinstance(module, torch.nn.Embedding) and module.weight.requires_grad:
                    more = 8 * module.weight.numel() - round(size_of([module.weight]) * state_share)
                    self.state[meter.devices.index(module.weight.device)] += max(0, more)
        self.step_peaks = [
            now + gradients + state + copies(gradients)
            for now, gradients, state in zip(meter.now(), self._gradients, self.state)
        ]

    def measure(self, make_batches: Callable[[], list[Any]], position: int = 0) -> Measure:
        self.stage = "forward"
        batches = make_batches()
        self._accumulates = len(batches) > 1
        (batch,), call = self._adapter.fetch([batches[position]])
        self._progress("sizing")
        with contextlib.ExitStack() as stack:
            for parameter in self._trained:
                stack.callback(parameter.register_post_accumulate_grad_hook(_drop_gradient).remove)
            stack.enter_context(self._measuring())
            self.run(self._whole(batch), call, is_last=False)
        return self._result()

    def _result(self) -> Measure:
        found = super()._result()
        both = list(map(add, self.state, self._gradients))
        left_out = self.state * 2 if found.evaluation else (both if self._accumulates else self.state) + both
        peaks, resident = (tuple(map(add, sizes, left_out)) for sizes in (found.peaks, found.resident))
        return replace(found, peaks=peaks, resident=resident)

    def _step_a_sample(self, budget: int) -> tuple[float, Callable[[int], int]]:
        """The real optimizer steps a few matrices. That gives its state for each byte, and its temporary copies."""
        sample: list[Any] = []
        for parameter in self._trained:
            if parameter.ndim > 1 and size_of([parameter]) <= min(budget // _SAMPLE_SHARE, budget - size_of(sample)):
                sample.append(parameter)
                parameter.grad = torch.zeros_like(parameter)
        if not sample:
            raise NotImplementedError("there is no room to step a sample of the weights")
        optimizer = plain_optimizer(self._trainer)
        zero_the_learning_rate(optimizer)
        self._meter.start()
        optimizer.step()
        copies = sum(self._meter.stop()) - sum(self._meter.now())
        state_share = size_of(state_of(optimizer)) / size_of(sample)
        optimizer.state.clear()
        self._model.zero_grad()
        if copies > size_of(sample) * 0.75:  # of all weights at once
            return state_share, lambda trained: copies * trained // size_of(sample)
        largest, largest_sampled = (max(size_of([weight]) for weight in weights) for weights in (self._trained, sample))
        return state_share, lambda _: copies * largest // largest_sampled


def _drop_gradient(parameter: Any) -> None:
    parameter.grad = None
