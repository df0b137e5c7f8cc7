"""Running batches through the trainer's own training and prediction steps, under a meter."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from typing import Any, Callable, Iterator

import torch

from .measurement import Measurement
from .meters import CudaMeter, HostMeter, plain_optimizer, state_of

_MOST_SKIPPED_STEPS = 24  # float16 skips steps, and makes no optimizer state, until its loss scale has come down


class StepRunner:
    def __init__(self, trainer: Any, meter: HostMeter | CudaMeter, progress: Callable[[str], None]) -> None:
        self._trainer = trainer
        self._meter = meter
        self._progress = progress
        self._model = trainer.model_wrapped
        self._has_overflowed = False
        self.stage = "forward"
        self.step_peaks = [0] * len(meter.devices)
        head = getattr(trainer.model, "get_output_embeddings", lambda: None)()
        self._head = head if hasattr(head, "out_features") else None

    def applied_window(self, make_batches: Callable[[], list[Any]], measured: int | None = None) -> dict[str, Any]:
        """One optimizer step that is really applied. The result is for the batch at the position `measured`."""
        for _ in range(_MOST_SKIPPED_STEPS):
            result = self.window(make_batches(), measured)
            # ms-swift drops gradients that are not finite, and a fused optimizer then reports a step with no state.
            was_empty = self._has_overflowed and not state_of(plain_optimizer(self._trainer))
            if not (was_empty or self._trainer.accelerator.optimizer_step_was_skipped):
                return result
        raise NotImplementedError("every optimizer step was skipped")

    def window(self, batches: list[Any], measured: int | None = None, *, metered: bool = True) -> dict[str, Any]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        batches, extra = self._fetch(batches)
        trainer.current_gradient_accumulation_steps = len(batches)
        result: dict[str, Any] = {}
        for position, batch in enumerate(batches):
            self.stage = "forward"
            self._progress(f"micro-batch {position + 1} of {len(batches)}")
            last = position == len(batches) - 1
            accelerator.gradient_state._set_sync_gradients(last)
            with contextlib.ExitStack() as stack:
                if trainer.is_deepspeed_enabled:
                    self._model.set_gradient_accumulation_boundary(last)
                elif not last:
                    stack.enter_context(accelerator.no_sync(self._model))
                if position == measured:
                    stack.enter_context(self._measuring(result))
                elif last and metered and trainer.is_deepspeed_enabled:  # which steps inside its backward pass
                    stack.enter_context(self._measuring_step())
                loss = trainer.training_step(self._model, batch, *extra)
            if not metered:
                self._keep_books(batch, loss)
        self.stage = "optimizer"
        with self._measuring_step() if metered else contextlib.nullcontext():
            if trainer.args.max_grad_norm and not trainer.is_deepspeed_enabled:
                norm = accelerator.clip_grad_norm_(self._model.parameters(), trainer.args.max_grad_norm)
                self._has_overflowed = metered and norm is not None and not math.isfinite(norm)
            trainer.optimizer.step()
            self._model.zero_grad()
        self.stage = "forward"
        return result

    def _keep_books(self, batch: Any, loss: Any) -> None:
        """What the Trainer's loop spends on every micro-batch: a wait for the device, and a walk over all weights."""
        if self._trainer.args.logging_nan_inf_filter:
            bool(torch.isnan(loss))
        self._trainer.floating_point_ops(batch)

    def evaluate(self, batch: Any) -> dict[str, Any]:
        trainer = self._trainer
        self.stage = "eval"
        self._progress("evaluating")
        result: dict[str, Any] = {}
        trainer.model.eval()
        loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
        with self._measuring(result):
            trainer.prediction_step(trainer.model, batch, loss_only)
        trainer.model.train()
        return result

    def gather_state(self) -> None:
        """The part of a save that takes memory."""
        trainer = self._trainer
        self.stage = "save"
        self._progress("gathering the state for a save")
        gathers = trainer.is_deepspeed_enabled and self._model.zero_optimization_stage() == 3
        with self._measuring_step():
            if gathers and self._model.zero_gather_16bit_weights_on_model_save():
                getattr(trainer, "_fix_zero3_gather_all_parameters", lambda: None)()  # ms-swift skips frozen weights
                trainer.accelerator.get_state_dict(self._model)
            elif not gathers and not getattr(trainer, "is_fsdp_enabled", False):
                trainer.model.state_dict()

    def _fetch(self, batches: list[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """The window as the trainer holds it, and the token count that newer versions pass to every step."""
        trainer = self._trainer
        if not hasattr(trainer, "get_batch_samples"):
            return batches, ()
        # An override may take *args, so the signature is read from transformers' own class.
        base = sys.modules["transformers.trainer"].Trainer
        device = [trainer.args.device] if "device" in inspect.signature(base.get_batch_samples).parameters else []
        on_device = (_to_device(batch, trainer.args.device) for batch in batches)
        batches, count = trainer.get_batch_samples(on_device, len(batches), *device)
        return batches, (count,)

    @contextlib.contextmanager
    def _measuring(self, result: dict[str, Any]) -> Iterator[None]:
        with Measurement(self._meter, self._head) as measurement:
            yield
        result.update(measurement.result())

    @contextlib.contextmanager
    def _measuring_step(self) -> Iterator[None]:
        self._meter.start()
        yield
        self.step_peaks = list(map(max, self.step_peaks, self._meter.stop()))


def _to_device(batch: Any, device: Any) -> Any:
    from accelerate.utils import send_to_device  # type: ignore[import-not-found,unused-ignore]

    return send_to_device(batch, device)
