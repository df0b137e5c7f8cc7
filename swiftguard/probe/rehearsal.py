"""The rehearsal from the inside: survey the data, then run what the planner asks for until the supervisor ends it."""

from __future__ import annotations

import time
import traceback
from dataclasses import replace
from typing import Any, Callable, NoReturn

from . import shapes
from .adapters.hf import TrainerAdapter
from .adapters.hf_rows import BrokenData, Source
from .channel import Channel
from .meters import meter_for, static_parts
from .protocol import Answer, Attached, Batch, Failed, Measure, Reached, Rehearse, RunBatches
from .sizing import Sizer
from .steps import StepRunner
from .survey import Surveyor


def rehearse(
    adapter: TrainerAdapter, channel: Channel, config: Rehearse, gpus_file: str | None, begin: Callable[[], None]
) -> NoReturn:
    rehearsal = None
    try:
        channel.send(Attached(adapter.trainer.args.world_size))
        begin()  # the user's callbacks: one that objects to a trial's arguments may well accept the real run's
        surveyed = Rehearsal(adapter, config, gpus_file, channel.progress)
        channel.send(surveyed.survey())
        rehearsal = surveyed
        while isinstance(request := channel.receive(), RunBatches):
            channel.send(rehearsal.run(request))
    except Exception as caught:
        error = caught.__cause__ if isinstance(caught, BrokenData) and caught.__cause__ else caught
        if isinstance(caught, BrokenData) and _meets_every_row(adapter.trainer, config):
            channel.send(Reached("broken data"))
            raise error from error.__cause__
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        channel.send(Failed(text, rehearsal.runner.stage if rehearsal else None))
    while True:  # exiting would only make the other ranks fail too, and bury the cause
        time.sleep(60)


def _meets_every_row(trainer: Any, config: Rehearse) -> bool:
    """A broken row that the real run may never reach is no reason to withhold that run."""
    args, dataset = trainer.args, trainer.train_dataset
    if not hasattr(dataset, "__len__") or args.dataloader_drop_last:
        return False
    rows_a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = config.max_steps if args.max_steps in (-1, config.trial_steps) else args.max_steps
    return bool(steps * rows_a_step >= len(dataset) if steps else args.num_train_epochs >= 1)


class Rehearsal:
    def __init__(
        self, adapter: TrainerAdapter, config: Rehearse, gpus_file: str | None, progress: Callable[[str], None]
    ) -> None:
        self._trainer = trainer = adapter.trainer
        if trainer.args.n_gpu > 1:
            raise NotImplementedError("torch.nn.DataParallel cannot be rehearsed")
        if (trainer.args.device.type == "cpu") != config.on_cpu:
            raise NotImplementedError(f"it trains on {trainer.args.device}, which is not the device being watched")
        self._adapter, self._progress = adapter, progress
        self._meter = meter_for(trainer, gpus_file)
        self.runner = StepRunner(adapter, self._meter, progress)
        self._surveyor = Surveyor(adapter, config, progress)
        self._is_warm = False
        self._items: dict[tuple[int, int], Any] = {}

    def survey(self) -> Answer:
        survey, meter = self._surveyor.survey(), self._meter
        return self._answer(survey=survey, step_peaks=tuple(meter.now()), expandable_segments=meter.is_expandable())

    def run(self, request: RunBatches) -> Answer:
        self._request = request
        self._adapter.apply(request.knobs)
        if (request.mode == "sizing") != isinstance(self.runner, Sizer):
            given = self._adapter, self._meter, self._progress
            self.runner = Sizer(*given, request.limit or 0) if request.mode == "sizing" else StepRunner(*given)
            self._is_warm = False
        if not self._is_warm:  # nothing is measured before the optimizer state exists
            self.runner.measure(lambda: [self._batch(self._surveyor.train, request.typical_batch[:1])])
            self._is_warm = True
        slots, confirming = request.knobs["grad_accum"], request.mode == "confirm"
        if request.mode == "timing":
            return self._answer(timings=self._time(request.batches, slots))
        # Gradients are resident from the second batch on, and DeepSpeed steps inside the last one.
        slots = slots if confirming else min(slots, 2 + self._trainer.is_deepspeed_enabled)
        measures = [self._train(rows, slots) for rows in request.batches]
        if confirming and len(measures) < 2:
            self._train(request.typical_batch, slots)
        measures += map(self._evaluate, request.eval_batches)
        if confirming:
            self.runner.gather_state()
        return self._answer(measures=tuple(measures))

    def _train(self, rows: Batch, slots: int) -> Measure:
        source, position = self._surveyor.train, 0 if rows[0].opens_step else min(1, slots - 1)
        step = [rows if slot == position else self._request.typical_batch for slot in range(slots)]
        found = self.runner.measure(lambda: [self._batch(source, batch) for batch in step], position)
        return replace(found, batch=self._shapes(source, rows))

    def _evaluate(self, rows: Batch) -> Measure:
        source = self._surveyor.eval
        assert source is not None
        return replace(self.runner.evaluate(lambda: self._batch(source, rows)), batch=self._shapes(source, rows))

    def _time(self, batches: tuple[Batch, ...], slots: int) -> tuple[float, ...]:
        """The first step warms up, and is not counted."""
        seconds = []
        for start in range(0, len(batches), slots):
            step = [self._batch(self._surveyor.train, rows) for rows in batches[start : start + slots]]
            self._meter.synchronize()
            began = time.perf_counter()
            self.runner.step(step)
            self._meter.synchronize()
            seconds.append(time.perf_counter() - began)
        return tuple(seconds[1:])

    def _item(self, source: Source, index: int) -> Any:
        key, request = (id(source), index), self._request
        if key not in self._items:
            try:
                with self._adapter.pixel_cap(request.pixels):
                    item = source.item(index)
            except BrokenData as broken:
                if request.pixels and broken.__cause__:
                    raise broken.__cause__ from None  # under the probe's own cap, an error is not the user's
                raise
            self._items[key] = shapes.cut(item, request.cut, request.keep_head) if request.cut else item
        return self._items[key]

    def _batch(self, source: Source, rows: Batch) -> Any:
        items = [self._item(source, row.index) for row in rows]
        try:
            return source.collate(items)
        except Exception as error:
            is_larger = len(rows) > self._trainer.args.per_device_train_batch_size
            if self._request.cut or self._request.pixels or is_larger:
                raise  # not a batch that the user's run would form
            raise BrokenData from error

    def _shapes(self, source: Source, rows: Batch) -> Batch:
        found = (source.shape(row.index, self._item(source, row.index)) for row in rows)
        return tuple(replace(row, opens_step=rows[0].opens_step) for row in found)

    def _answer(self, **findings: Any) -> Answer:
        self._items = {}
        parts = static_parts(self._trainer, self._meter)
        if isinstance(self.runner, Sizer):
            parts = replace(parts, optimizer=max(self.runner.state))
        return replace(Answer(tuple(self._meter.limits()), parts, tuple(self.runner.step_peaks)), **findings)
