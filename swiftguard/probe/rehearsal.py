"""The rehearsal from the inside: survey the data, then run what the planner asks for until the supervisor ends it."""

from __future__ import annotations

import time
import traceback
from typing import Any, Callable, NoReturn

from . import shapes
from .channel import Channel
from .meters import meter_for, static_parts
from .ms_swift import SwiftAdapter
from .sizing import Sizer
from .steps import StepRunner
from .survey import Surveyor
from .trainer import BrokenData, Source, TrainerAdapter


def rehearse(
    trainer: Any, channel: Channel, hooks: dict[str, Any], checkpointing: bool, begin: Callable[[], None]
) -> NoReturn:
    rehearsal = None
    try:
        channel.send("attached", ranks=trainer.args.world_size)
        begin()  # the user's callbacks: one that objects to a trial's arguments may well accept the real run's
        rehearsal = Rehearsal(trainer, channel, hooks, checkpointing)
        channel.send("done", **rehearsal.survey())
        while True:
            request = channel.receive()
            channel.send("started")
            channel.send("done", **rehearsal.run(request))
    except Exception as caught:
        error = caught.__cause__ if isinstance(caught, BrokenData) and caught.__cause__ else caught
        if not (isinstance(caught, BrokenData) and _meets_every_row(trainer, hooks["rehearse"])):
            text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            channel.send("failed", traceback=text, stage=rehearsal and rehearsal.stepper.stage)
            while True:  # exiting would only make the other ranks fail too, and bury the cause
                time.sleep(60)
    channel.send("broken_data")
    raise error


def _meets_every_row(trainer: Any, config: dict[str, Any]) -> bool:
    """A broken row that the real run may never reach is no reason to withhold that run."""
    args, dataset = trainer.args, trainer.train_dataset
    if not hasattr(dataset, "__len__") or args.dataloader_drop_last:
        return False
    rows_a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = config["max_steps"] if args.max_steps in (-1, config["trial_steps"]) else args.max_steps
    return bool(steps * rows_a_step >= len(dataset) if steps else args.num_train_epochs >= 1)


class Rehearsal:
    def __init__(self, trainer: Any, channel: Channel, hooks: dict[str, Any], checkpointing: bool) -> None:
        if trainer.args.n_gpu > 1:
            raise NotImplementedError("torch.nn.DataParallel cannot be rehearsed")
        if (trainer.args.device.type == "cpu") != hooks["rehearse"]["on_cpu"]:
            raise NotImplementedError(f"it trains on {trainer.args.device}, which is not the device being watched")
        is_ms_swift = any(base.__module__.startswith("swift.") for base in type(trainer).__mro__)
        self._trainer = trainer
        self._driver = (SwiftAdapter if is_ms_swift else TrainerAdapter)(trainer, checkpointing)
        self._meter = meter_for(trainer, hooks["gpus"])
        self._progress = channel.progress
        self.stepper = StepRunner(trainer, self._meter, channel.progress)
        self._surveyor = Surveyor(self._driver, hooks["rehearse"], channel.progress)
        self._is_warm = False
        self._request: dict[str, Any] = {}
        self._items: dict[tuple[int, int], Any] = {}

    def survey(self) -> dict[str, Any]:
        began = time.monotonic()
        survey = self._surveyor.survey()
        return {
            "survey": {**survey, "seconds": time.monotonic() - began},
            **self._state(),
            "step_peaks": self._meter.now(),
            "expandable_segments": self._meter.is_expandable(),
        }

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        self._request, self._items = request, {}
        self._driver.set_checkpointing(request["checkpointing"], request["vision_checkpointing"])
        if (request["mode"] == "sizing") != isinstance(self.stepper, Sizer):
            given = self._trainer, self._meter, self._progress
            self.stepper = Sizer(*given, request["limit"]) if request["mode"] == "sizing" else StepRunner(*given)
            self._is_warm = False
        train, stepper = self._surveyor.train, self.stepper
        if not self._is_warm:  # nothing is measured before the optimizer state exists
            stepper.applied_window(lambda: [self._batch(train, request["filler"][:1])])
            self._is_warm = True
        if request["mode"] == "timing":
            return {"timings": self._time(request["batches"], request["grad_accum"]), **self._state()}
        confirming = request["mode"] == "confirm"
        # Gradients are resident from the second batch on, and DeepSpeed steps inside the last one.
        slots = request["grad_accum"]
        slots = slots if confirming else min(slots, 2 + self._trainer.is_deepspeed_enabled)
        measures = [self._train(rows, slots, opens) for rows, opens in zip(request["batches"], request["open_steps"])]
        if confirming and len(measures) < 2:
            self._train(request["filler"], slots)
        measures += [self._evaluate(rows) for rows in request["eval_batches"]]
        if confirming:
            stepper.gather_state()
        self._items = {}
        return {"measures": measures, **self._state()}

    def _train(self, rows: list[int], slots: int, opens_step: bool = False) -> dict[str, Any]:
        source, position = self._surveyor.train, 0 if opens_step else min(1, slots - 1)
        window = [rows if slot == position else self._request["filler"] for slot in range(slots)]
        result = self.stepper.applied_window(lambda: [self._batch(source, batch) for batch in window], position)
        batch = [{**shape, "opens_step": opens_step} for shape in self._shapes(source, rows)]
        return {**result, "evaluation": False, "batch": batch}

    def _evaluate(self, rows: list[int]) -> dict[str, Any]:
        source = self._surveyor.eval
        assert source is not None
        self.stepper.stage = "eval"
        result = self.stepper.evaluate(self._batch(source, rows))
        return {**result, "evaluation": True, "batch": self._shapes(source, rows)}

    def _time(self, batches: list[list[int]], slots: int) -> list[float]:
        """The first window warms up, and is not counted."""
        seconds = []
        for start in range(0, len(batches), slots):
            window = [self._batch(self._surveyor.train, rows) for rows in batches[start : start + slots]]
            self._meter.synchronize()
            began = time.perf_counter()
            self.stepper.window(window, metered=False)
            self._meter.synchronize()
            seconds.append(time.perf_counter() - began)
        return seconds[1:]

    def _item(self, source: Source, index: int) -> Any:
        key, request = (id(source), index), self._request
        if key not in self._items:
            try:
                with self._driver.pixel_cap(request["pixels"]):
                    item = source.item(index)
            except BrokenData as broken:
                if request["pixels"] and broken.__cause__:
                    raise broken.__cause__ from None  # under the probe's own cap, an error is not the user's
                raise
            self._items[key] = shapes.cut(item, request["cut"], request["keep_head"]) if request["cut"] else item
        return self._items[key]

    def _batch(self, source: Source, rows: list[int]) -> Any:
        items = [self._item(source, index) for index in rows]
        try:
            return source.collate(items)
        except Exception as error:
            is_larger = len(rows) > self._trainer.args.per_device_train_batch_size
            if self._request["cut"] or self._request["pixels"] or is_larger:
                raise  # not a batch that the user's run would form
            raise BrokenData from error

    def _shapes(self, source: Source, rows: list[int]) -> list[dict[str, Any]]:
        return [source.shape(index, self._item(source, index)) for index in rows]

    def _state(self) -> dict[str, Any]:
        parts = static_parts(self._trainer, self._meter)
        if isinstance(self.stepper, Sizer):
            parts["optimizer"] = max(self.stepper.state)
        return {"parts": parts, "step_peaks": self.stepper.step_peaks, "limits": self._meter.limits()}
