"""Running batches through the trainer's own training and prediction steps, under a meter."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch

from ..protocol import Measure
from ..trainers.hf import TrainerAdapter
from .measurement import Measurement
from .meters import Meter

_MOST_SKIPPED_STEPS = 24  # DeepSpeed skips float16 steps, and makes no state, until its loss scale has come down


def zero_the_learning_rate(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] and group["lr"] * 0  # it may be None, or a tensor


class StepRunner:
    def __init__(
        self, adapter: TrainerAdapter, meter: Meter, progress: Callable[[str], None], *, may_step: bool
    ) -> None:
        self._adapter = adapter
        self._trainer = trainer = adapter.trainer
        self._meter = meter
        self._progress = progress
        self._model = trainer.model_wrapped
        self._may_step = may_step
        self.stage = "forward"
        self.step_peaks = [0] * len(meter.devices)
        head = getattr(trainer.model, "get_output_embeddings", lambda: None)()
        self._head = head if hasattr(head, "out_features") else None

    def measure(self, make_batches: Callable[[], list[Any]], position: int = 0) -> Measure:
        """The batch at `position`, in an optimizer step that takes its memory."""
        for _ in range(_MOST_SKIPPED_STEPS):
            self.step(make_batches(), position)
            if not self._trainer.accelerator.optimizer_step_was_skipped:
                return self._result()
        raise NotImplementedError("every optimizer step was skipped")

    def step(
        self, batches: list[Any], measured: int | None = None, regroup: Callable[[list[Any]], list[Any]] | None = None
    ) -> None:
        """With no batch `measured`, it takes the time that the Trainer's own loop would."""
        trainer, is_metered = self._trainer, measured is not None
        batches, counts = self._adapter.fetch(batches)
        batches = regroup(batches) if regroup else batches
        for position, batch in enumerate(batches):
            self.stage = "forward"
            self._progress(f"micro-batch {position + 1} of {len(batches)}")
            is_last = position == len(batches) - 1
            steps_inside = is_last and is_metered and trainer.is_deepspeed_enabled
            with self._measuring() if position == measured else self._measuring_step(steps_inside):
                loss = self._adapter.step(batch, counts, is_last=is_last)
            if not is_metered:  # a wait for the device, and a walk over all weights
                bool(trainer.args.logging_nan_inf_filter and torch.isnan(loss))
                trainer.floating_point_ops(batch)
        self.stage = "optimizer"
        with self._measuring_step(is_metered):
            if self._may_step:
                self._step_without_effect()
            self._model.zero_grad()
        self.stage = "forward"

    def _step_without_effect(self) -> None:
        """With no gradient and no learning rate the weights stay as they are, and need no copy."""
        trainer = self._trainer
        if not trainer.is_deepspeed_enabled:
            self._model.zero_grad(set_to_none=False)
            zero_the_learning_rate(trainer.optimizer)
            if trainer.args.max_grad_norm:
                trainer.accelerator.clip_grad_norm_(self._model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()

    def evaluate(self, make_batch: Callable[[], Any]) -> Measure:
        trainer = self._trainer
        self.stage = "eval"
        self._progress("evaluating")
        trainer.model.eval()
        batch, loss_only = make_batch(), trainer.compute_metrics is None or trainer.args.prediction_loss_only
        with self._measuring():
            trainer.prediction_step(trainer.model, batch, loss_only)
        trainer.model.train()
        return self._result()

    def gather_state(self) -> None:
        self.stage = "save"
        self._progress("gathering the state for a save")
        with self._measuring_step(True):
            self._adapter.gather_state()

    def _measuring(self) -> Measurement:
        head = None if self._adapter.chunks_the_loss else self._head
        self._measurement = Measurement(self._meter, head, self._adapter.watching_the_head)
        return self._measurement

    def _result(self) -> Measure:
        return self._measurement.result(self.stage == "eval")

    @contextlib.contextmanager
    def _measuring_step(self, is_wanted: bool) -> Iterator[None]:
        if is_wanted:
            self._meter.start()
        yield
        if is_wanted:
            self.step_peaks = list(map(max, self.step_peaks, self._meter.stop()))
