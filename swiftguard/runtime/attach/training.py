"""The guard around `training_step`."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping

import torch

from .. import ranks
from ..plan import allocator
from ..plan.switches import Switches
from ..protocol import Check, Guard, Tally
from ..redo import oom
from ..redo.snapshot import Snapshot
from ..step.pieces import Origin, Origins, TypedBatch, run_pieces
from ..step.splitter import Part, Splitter
from ..trainers.hf import TrainerAdapter
from .reporter import Reporter

_WHOLE = 1 << 30  # as the size of a piece


class TrainingGuard:
    def __init__(
        self,
        adapter: TrainerAdapter,
        guard: Guard,
        check: Check,
        origins: Origins,
        reporter: Reporter,
        switches: Switches,
    ) -> None:
        self._adapter, self._trainer, self._guard = adapter, adapter.trainer, guard
        self._origins, self._reporter, self._in_lockstep = origins, reporter, check.in_lockstep
        self._splitter = Splitter(adapter, check.weighting if guard.may_split else None, guard.budget)
        self._reduction = ranks.Reduction(self._trainer, may_wait=not check.in_lockstep)
        self._turns_allocator = {"expandable_segments": True} in guard.savers
        self._switches = switches
        self._leaves_it_to_flags = guard.may_split and check.by_flags
        self._first_weight = next(weight for weight in self._trainer.model.parameters() if weight.requires_grad)
        self._batches: list[TypedBatch] = []
        self._plan: list[list[Part]] = []  # for each micro-batch
        self._position = 0
        self._current: Part | None = None
        self._start: Snapshot | None = None  # None: this step cannot be done again
        self._attempts = self._plain_retries = 0

    def fetch(self, original: Callable[..., Any], iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """In the place of `get_batch_samples`."""
        found: list[Origin | None] = []
        result = original(self._origins.following(iterator, found), *args, **kwargs)
        self._batches = list(
            map(TypedBatch, result[0], found if len(found) == len(result[0]) else [None] * len(result[0]))
        )
        self._position = self._attempts = self._plain_retries = 0
        self._make_plan()
        if self._in_lockstep:
            self._agree_on_the_plan()
        return result

    def step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """In the place of `training_step`."""
        position, self._position = self._position, self._position + 1
        if position >= len(self._plan):  # not called by the Trainer's loop
            return original(model, inputs, *args, **kwargs)
        if position == 0:
            self._begin()
        first = position
        with self._reduction.held_back():
            while True:
                try:
                    loss = self._run(lambda batch: original(model, batch, *args, **kwargs), inputs, first, position)
                    break
                except Exception as error:
                    if not self._rescue(error):
                        raise
                first = 0
        if self._trainer.accelerator.sync_gradients:
            self._reduction.end_step()
        if position == len(self._plan) - 1:
            self._end()
        return loss

    def _make_plan(self) -> None:
        self._plan = [[Part.whole(batch)] for batch in self._batches]
        with self._reporter.own_work():
            if self._reporter.is_sound and self._batches:
                if not self._attempts:
                    self._splitter.recover()
                budget = self._guard.budget
                merged = (
                    self._splitter.regrouped(self._batches)
                    if budget and budget.regroups and not self._in_lockstep
                    else []
                )
                earlier: list[list[Part]] = [[] for _ in self._batches[1:]]
                self._plan = [*earlier, merged] if merged else list(map(self._splitter.parts, self._batches))

    def _agree_on_the_plan(self) -> None:
        """All ranks cut a batch alike, since a loss may gather a value for each row. If one cannot, none does."""
        device = self._trainer.args.device
        sizes = ranks.least([min(len(part.rows) or _WHOLE for part in parts) for parts in self._plan], device)
        for position, (batch, size) in enumerate(zip(self._batches, sizes)):
            if size != _WHOLE:
                parts = whole = [Part.whole(batch)]
                with self._reporter.own_work():
                    parts = self._splitter.evenly(batch, size) or whole
                fewest, most = ranks.least([len(parts), -len(parts)], device)
                self._plan[position] = parts if fewest == -most else whole

    def _begin(self) -> None:
        self._reduction.begin_step()
        self._start = None
        with self._reporter.own_work():
            # Older versions may begin an epoch in the middle of an optimizer step.
            if self._reporter.is_sound and not self._in_lockstep and self._first_weight.grad is None:
                self._start = Snapshot(self._adapter.metrics(), depth=3)

    def _run(self, step: Callable[[Any], Any], inputs: Any, first: int, last: int) -> Any:
        """The micro-batches from `first` to `last`, and the loss of the last."""
        parts = [part for own in self._plan[first : last + 1] for part in own]
        upcoming = iter(parts)

        def run_next(batch: Any) -> Any:
            self._current = next(upcoming)
            if self._reduction.is_under_way:
                self._start = None
            return step(batch)

        if len(parts) == 1 and not parts[0].rows and not self._attempts:
            return run_next(inputs)
        losses = run_pieces(self._trainer, run_next, [part.piece for part in parts])
        return sum(losses[len(parts) - len(self._plan[last]) :], torch.zeros((), device=self._trainer.args.device))

    def _rescue(self, error: Exception) -> bool:
        """Whether the step is to be done again."""
        failed, start = self._current, self._start
        if start is None or failed is None:
            return False
        is_oom = oom.is_oom(error, self._trainer.args.device)
        if not is_oom and not failed.rows:
            return False
        text = oom.described(error)
        self._trainer.model.zero_grad()
        self._attempts += 1
        with self._reporter.own_work():
            start.restore()
            if not is_oom:  # a piece may have caused it, and the typed batch be fine
                self._reporter.fault(text)
                self._make_plan()
                return True
            oom.release()
            remedy, knobs = self._next_remedy(failed)
            self._reporter.rescued(text, failed.size, remedy, knobs)
            if remedy is None and self._trainer.state.global_step and not ranks.are_several():
                with contextlib.suppress(Exception):  # the OOM is what the user must see
                    self._adapter.save_checkpoint(self._guard.save_to)
            return remedy is not None
        return False

    def _next_remedy(self, failed: Part) -> tuple[str | None, Mapping[str, Any]]:
        """In words, and the knobs that it turned."""
        if self._turns_allocator:  # at once, since it costs nothing, and pieces of many sizes fragment memory
            self._turns_allocator = False
            if allocator.turn(self._trainer, on=True):
                return "with expandable_segments", {"expandable_segments": True}
        if self._reporter.is_sound and self._splitter.shrink(failed):
            self._make_plan()
            return f"in {sum(map(len, self._plan))} pieces", {}
        if not self._plain_retries:
            self._plain_retries += 1
            return "with the cache emptied", {}
        may_switch = failed.size == 1 or not self._leaves_it_to_flags
        return (self._switches.turn_the_next(failed.piece.inputs) if may_switch else None) or (None, {})

    def _end(self) -> None:
        with self._reporter.own_work():
            for parts in filter(None, self._plan):
                self._splitter.note_a_pass(parts)
            is_split = any(part.rows for parts in self._plan for part in parts)
            if is_split or self._attempts:
                self._reporter.count(Tally(int(is_split), int(self._attempts > 0), self._splitter.proven_rows))
        self._batches, self._plan, self._start, self._current = [], [], None, None
