"""Running batches through the trainer's own training and prediction steps, under a meter."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from ..redo.together import outside_the_attempt, without_effect
from ..shared.plan import Plan
from ..shared.protocol import Measure
from ..step.batches import Batch
from ..step.pieces import Cut
from ..step.run import Call, Stepper
from ..weights import zero_the_learning_rate
from .measurement import Measurement
from .meters import Meter

_MOST_SKIPPED_STEPS = 24  # DeepSpeed skips float16 steps, and makes no state, until its loss scale has come down


class StepRunner:
    def __init__(self, stepper: Stepper, meter: Meter, progress: Callable[[str], None], *, may_step: bool) -> None:
        self._stepper = stepper
        self._adapter = stepper.adapter
        self._trainer = trainer = stepper.trainer
        self._meter = meter
        self._progress = progress
        self._model = trainer.model_wrapped
        self._may_step = may_step
        self.plan = Plan()
        self.stage = "forward"
        self.step_peaks = [0] * len(meter.devices)
        head = getattr(trainer.model, "get_output_embeddings", lambda: None)()
        self._head = head if hasattr(head, "out_features") else None

    def measure(self, make_batches: Callable[[], list[Any]], position: int = 0) -> Measure:
        """The batch at `position`, in an optimizer step that takes its memory."""
        self.stage = "forward"  # making a batch may run out too
        for _ in range(_MOST_SKIPPED_STEPS):
            self._step(make_batches(), position)
            if not self._trainer.accelerator.optimizer_step_was_skipped:
                return self._result()
        raise NotImplementedError("every optimizer step was skipped")

    def waiting(self, make_row: Callable[[], Any], count: int) -> list[Any]:
        """Copies of a row, for those of a step that are not rehearsed. The Trainer fetches all before it runs any."""
        from accelerate.utils import recursively_apply  # type: ignore[import-not-found,unused-ignore]

        self.stage = "forward"
        if count < 1 or not hasattr(self._trainer, "get_batch_samples"):
            return []
        row = make_row()
        device = self._trainer.args.device
        return [recursively_apply(lambda tensor: tensor.to(device, copy=True), row) for _ in range(count)]

    def _step(self, batches: list[Any], measured: int) -> None:
        batches, call = self._adapter.fetch(batches)
        for position, inputs in enumerate(batches):
            self._progress(f"micro-batch {position + 1} of {len(batches)}")
            is_last = position == len(batches) - 1
            steps_inside = is_last and self._trainer.is_deepspeed_enabled
            with self._measuring() if position == measured else self._measuring_step(steps_inside):
                self.run(self._whole(inputs), call, is_last=is_last)
        self.stage = "optimizer"
        with outside_the_attempt(), self._measuring_step(True):
            if self._may_step:
                self._step_without_effect()
            self._model.zero_grad()
        self.stage = "forward"

    def run(self, cut: Cut, call: Call, *, is_last: bool) -> Any:
        with self._adapter.micro_batch(is_last=is_last), without_effect(self._trainer):
            return self._stepper.run_step([cut], self.plan, call)[0]

    def _whole(self, inputs: Any) -> Cut:
        return Cut.whole(Batch(inputs, 0, self._stepper.reach))

    def _step_without_effect(self) -> None:
        """With no gradient and no learning rate the weights stay as they are, and need no copy."""
        trainer = self._trainer
        if not trainer.is_deepspeed_enabled:
            self._model.zero_grad(set_to_none=False)
            zero_the_learning_rate(trainer.optimizer)
        with self._adapter.micro_batch(is_last=True):  # accelerate steps only then
            if trainer.args.max_grad_norm and not trainer.is_deepspeed_enabled:
                trainer.accelerator.clip_grad_norm_(self._model.parameters(), trainer.args.max_grad_norm)
            trainer.optimizer.step()

    def evaluate(self, make_batch: Callable[[], Any]) -> Measure:
        trainer = self._trainer
        self.stage = "eval"
        self._progress("evaluating")
        trainer.model.eval()
        batch, loss_only = make_batch(), trainer.compute_metrics is None or trainer.args.prediction_loss_only
        evaluator = Stepper(self._adapter, evaluation=True)
        evaluator.keeps_logits = not loss_only
        with self._measuring():
            step = functools.partial(trainer.prediction_step, trainer.model, prediction_loss_only=loss_only)
            evaluator.run_step([self._whole(batch)], self.plan, step)
        trainer.model.train()
        return self._result()

    def gather_state(self) -> None:
        self.stage = "save"
        self._progress("gathering the state for a save")
        with outside_the_attempt(), self._measuring_step(True):
            self._adapter.gather_state()

    def _measuring(self) -> Measurement:
        head = None if "chunked_loss" in self.plan.savers else self._head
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
