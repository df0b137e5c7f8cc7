"""The rehearsal from the inside: survey the data, then run the batches that the planner asks for."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Callable

from .. import shortening
from ..shared.plan import CHUNK, Plan
from ..shared.protocol import Batch, Measure, Rehearse, Surveyed
from ..shared.search import Mode, Trial
from ..step.run import Stepper
from ..trainers.hf_rows import BrokenData, Source
from ..weights import keeps_its_state, plain_optimizer
from . import allocator
from .meters import meter_for, static_parts
from .readings import Answer
from .sizing import Sizer
from .steps import StepRunner
from .survey import Surveyor

_MOST_KEPT = 0.1  # of the limit


class Rehearsal:
    def __init__(
        self, stepper: Stepper, plan: Plan, config: Rehearse, gpus_file: str | None, progress: Callable[[str], None]
    ) -> None:
        """`plan` is a recipe's, on top of which the trials turn their knobs."""
        adapter = stepper.adapter
        self._stepper = stepper
        self._plan = replace(plan, spared=None, chunk=CHUNK, streamed_layers=None)  # for another day's memory
        self._trainer = trainer = adapter.trainer
        if trainer.args.n_gpu > 1:
            raise NotImplementedError("torch.nn.DataParallel cannot be rehearsed")
        if (trainer.args.device.type == "cpu") != config.on_cpu:
            raise NotImplementedError(f"it trains on {trainer.args.device}, which is not the device being watched")
        self._adapter, self._progress = adapter, progress
        self._meter = meter_for(trainer, gpus_file)
        is_thrown_away = adapter.is_sharded and bool(adapter.why_irreversible())
        self._may_step = is_thrown_away or not keeps_its_state(plain_optimizer(trainer))
        self.runner = StepRunner(stepper, self._meter, progress, may_step=self._may_step)
        self._surveyor = Surveyor(adapter, config, progress)
        self.rows = self._surveyor.train
        self.eval_rows = self._surveyor.eval
        self.limit: int | None = None  # that the supervisor gives
        self._is_warm, self._resident = False, 0
        self._items: dict[tuple[int, int], Any] = {}

    def survey(self, **facts: Any) -> Surveyed:
        survey = replace(self._surveyor.survey(), parts=static_parts(self._trainer, self._meter), **facts)
        limit = min(filter(None, self._meter.limits()), default=None)
        return Surveyed(survey, limit, max(self._meter.now()), allocator.is_expandable(self._trainer))

    def limits(self) -> list[int]:
        return [min(filter(None, (own, self.limit)), default=0) for own in self._meter.limits()]

    def start_anew(self) -> None:
        """After the trainer has been put back as it was."""
        self.runner = StepRunner(self._stepper, self._meter, self._progress, may_step=self._may_step)
        self._is_warm, self._items = False, {}

    def holds_a_failed_batch(self) -> bool:
        """The host's heap may keep what an OOM left free. Later readings would count that, and be too high."""
        if not self._resident or self._trainer.args.device.type != "cpu" or not self.limit:
            return False
        return self._meter.now()[0] - self._resident > self.limit * _MOST_KEPT

    def close(self) -> None:
        self._meter.close()

    def run(self, trial: Trial) -> Answer:
        assert trial.work is not None
        self._request = request = trial.work
        self._items = {}
        settings = trial.settings
        self._adapter.syncs_each_batch = settings.gradient_sync == "each-batch" or self._adapter.is_told_to_sync()
        if (trial.mode is Mode.SIZING) != isinstance(self.runner, Sizer):
            self.start_anew()
            if trial.mode is Mode.SIZING:
                self.runner = Sizer(self._stepper, self._meter, self._progress, min(self.limits()))
        # A trainer may have put eager attention in the place of the typed one, and that is then to stay.
        attention = None if settings.attention == request.launch.attention else settings.attention
        plan = self._plan.with_switches({**vars(settings), "attention": attention})
        self.runner.plan = trial.plan.over(plan) if trial.plan else plan
        make_row = partial(self._batch, self._surveyor.train, request.typical_batch[:1])
        if not self._is_warm:  # nothing is measured before the optimizer state exists
            self.runner.measure(lambda: [make_row()])
            self._is_warm = True
        self._resident = self._meter.now()[0]
        slots = max(settings.grad_accum, 2 if trial.plan else 1)  # any piece may meet gradients
        confirming = trial.mode is Mode.CONFIRM
        # Gradients are resident from the second batch on, and DeepSpeed steps inside the last one.
        is_sharded = self._adapter.is_sharded
        slots = slots if confirming and is_sharded else min(slots, 2 + self._trainer.is_deepspeed_enabled)
        waiting = self.runner.waiting(make_row, (settings.grad_accum - slots) * settings.batch_size)
        measures = [self._train(rows, slots) for rows in request.batches]
        if confirming and is_sharded and len(measures) < 2:
            self._train(request.typical_batch, slots)
        measures += map(self._evaluate, request.eval_batches)
        if confirming:
            self.runner.gather_state()
        waiting.clear()
        self._items = {}
        parts = static_parts(self._trainer, self._meter)
        if isinstance(self.runner, Sizer):
            parts = replace(parts, optimizer=max(self.runner.state))
        return Answer(self.limits(), parts, self.runner.step_peaks, measures)

    def _train(self, rows: Batch, slots: int) -> Measure:
        source, position = self._surveyor.train, 0 if rows[0].opens_step else min(1, slots - 1)
        step = [rows if slot == position else self._request.typical_batch for slot in range(slots)]
        found = self.runner.measure(lambda: [self._batch(source, batch) for batch in step], position)
        return replace(found, batch=self._shapes(source, rows))

    def _evaluate(self, rows: Batch) -> Measure:
        source = self._surveyor.eval
        assert source is not None
        return replace(self.runner.evaluate(lambda: self._batch(source, rows)), batch=self._shapes(source, rows))

    def _item(self, source: Source, index: int) -> Any:
        key, request = (id(source), index), self._request
        if key not in self._items:
            try:
                with self._adapter.capped(request.pixels, request.frames):
                    item = source.item(index)
            except BrokenData as broken:
                if (request.pixels or request.frames) and broken.__cause__:
                    raise broken.__cause__ from None  # under the probe's own cap, an error is not the user's
                raise
            self._items[key] = shortening.cut(item, request.cut, request.keep_head) if request.cut else item
        return self._items[key]

    def _batch(self, source: Source, rows: Batch) -> Any:
        items = [self._item(source, row.index) for row in rows]
        try:
            return source.collate(items)
        except Exception as error:
            is_larger = len(rows) > self._trainer.args.per_device_train_batch_size
            if self._request.cut or self._request.pixels or self._request.frames or is_larger:
                raise  # not a batch that the user's run would form
            raise BrokenData from error

    def _shapes(self, source: Source, rows: Batch) -> Batch:
        found = (source.shape(row.index, self._item(source, row.index)) for row in rows)
        return tuple(replace(row, opens_step=rows[0].opens_step) for row in found)
