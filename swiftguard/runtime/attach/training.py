"""The guard around `training_step`: a step is cut by the plan, checked if so changed, and redone after an OOM."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Any, Callable, Iterator, Sequence

import torch

from .. import ranks
from ..check.before import uneven_groups
from ..check.comparing import Comparer
from ..check.during import Vetter
from ..plan import allocator
from ..plan.proven import Proven
from ..plan.remedies import Remedy, Shortage
from ..redo import oom
from ..redo.snapshot import Snapshot
from ..shapes import is_stream
from ..shared.protocol import EMERGENCY_CHECKPOINT, Fault, SavedStep, Tally
from ..step.batches import Batch
from ..step.keeping import Keeper
from ..step.pieces import Cut, Piece
from ..step.run import Call
from ..step.splitter import Splitter
from .course import Course


class TrainingGuard:
    def __init__(self, course: Course, comparer: Comparer, sample: Batch | None) -> None:
        self._course = course
        self._adapter = course.adapter
        self._trainer = trainer = course.adapter.trainer
        self._reporter = course.reporter
        self._in_lockstep = course.check.in_lockstep
        self._stepper = comparer.observer.stepper
        self._stepper.gathers = course.check.gathers
        self._splitter = Splitter(course.adapter)
        self._comparer = comparer
        self._sample = sample
        self._vetter: Vetter | None = None
        # The first rank fetches a stream's batches for all.
        self._fetched = trainer.args.world_size if is_stream(trainer.train_dataset) else 1
        self.keeper = Keeper((trainer.args.gradient_accumulation_steps + 1) * self._fetched)
        self._redoes = course.guard is not None and not self._in_lockstep
        # Past two ranks, another order of adding would show in the last bit of a run that is otherwise as typed.
        is_exact = trainer.args.world_size <= 2 or course.plan.changes_steps
        self._reduction = ranks.Reduction(trainer, may_wait=self._redoes and is_exact)
        self._shortage = Shortage(trainer.args.device)
        self._turns_allocator = course.guard is not None and {"expandable_segments": True} in course.guard.savers
        self._first_weight = next(weight for weight in trainer.model.parameters() if weight.requires_grad)
        self._began_at = trainer.state.global_step
        self._batches: list[Batch] = []
        self._cuts: list[Cut | None] = []  # for each micro-batch. None: its rows have gone into a later one
        self._position = 0
        self._start: Snapshot | None = None  # None: this step cannot be done again
        self._attempts = 0
        self._has_retried = False
        self._is_counted = False
        self._proven = Proven(course.adapter, self._splitter)
        self._told_rows: int | None = None

    @property
    def start_of_the_step(self) -> Snapshot | None:
        return self._start

    def fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In the place of `get_batch_samples`."""
        result = original(*args, **kwargs)
        self._batches = []
        self._position = 0
        self._attempts = 0
        self._has_retried = False
        self._is_counted = False
        with self._reporter.own_work():
            if self._vetter is None:  # by now the callbacks have added their hooks
                self._stepper.look_again()
                self._vetter = Vetter(self._comparer, self._splitter, self._course.check, self._sample)
            self._course.plan = self._shortage.recovered(self._course.plan)
        size = self._trainer.args.per_device_train_batch_size
        self._batches = [Batch(inputs, size, self._stepper.reach, self.keeper.latest) for inputs in result[0]]
        self.keeper.forget_all_but(self._fetched)
        self._cut()
        return result

    def step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """In the place of `training_step`."""
        position = self._position
        self._position += 1
        if position >= len(self._cuts):  # not called by the Trainer's loop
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
        if position == len(self._cuts) - 1:
            self._end()
        return loss

    def _cut(self) -> None:
        plan = self._course.plan
        cuts = list(map(Cut.whole, self._batches))
        merged = None
        with self._reporter.own_work():
            if self._reporter.is_sound and cuts:
                if plan.budget and plan.budget.regroups and self._stepper.may_regroup and not self._in_lockstep:
                    merged = self._splitter.regrouped(self._batches, plan)
                cuts = cuts if merged else [self._splitter.cut(batch, plan) for batch in self._batches]
        if self._in_lockstep:
            cuts = self._splitter.agreed(cuts, plan)
        self._cuts = [*[None] * (len(cuts) - 1), merged] if merged else list(cuts)

    def _begin(self) -> None:
        self._reduction.begin_step()
        self._start = None
        with self._reporter.own_work():
            # Older versions may begin an epoch in the middle of an optimizer step.
            if self._reporter.is_sound and self._redoes and self._first_weight.grad is None:
                self._start = self._stepper.snapshot()

    def _run(self, call: Call, inputs: Any, first: int, last: int) -> Any:
        """The micro-batches from `first` to `last`, and the loss of the last."""
        self._stepper.current = None
        if first == 0:
            self._vet(call)
        cuts = [cut for cut in self._cuts[first : last + 1] if cut is not None]
        if len(cuts) == 1 and cuts[0].is_whole and not self._attempts:
            cuts = [Cut(cuts[0].batch, [Piece(inputs)])]
        with self._reduction.watched(self._pass_the_point_of_no_return):
            losses = self._stepper.run_step(cuts, self._course.plan, call)
        return losses[-1] if self._cuts[last] else torch.zeros((), device=self._trainer.args.device)

    def _pass_the_point_of_no_return(self) -> None:
        self._start = None

    def _vet(self, call: Call) -> None:
        course = self._course
        cut = max(filter(None, self._cuts), key=lambda own: len(own.pieces))
        if self._vetter is None or (cut.is_whole and not course.plan.switches):
            return
        if cut.batch.inputs is None:  # the step's rows are regrouped, so its first batch stands for all
            batch = self._batches[0] if self._batches[0].count > 1 else cut.batch.with_rows(cut.batch.rows[:2])
            cut = Cut.into(batch, uneven_groups(batch.count), course.plan)
        if not self._is_counted:
            self._is_counted = True
            self._vetter.count_a_step()

        @contextlib.contextmanager
        def calling(_: Sequence[Cut]) -> Iterator[Call]:
            with self._adapter.micro_batch(is_last=False):
                yield call

        try:
            verdict = self._vetter.vet(cut, course.plan, calling)
        finally:
            self._stepper.current = cut, max(cut.pieces, key=lambda piece: len(piece.places))
        is_changed = verdict.plan != course.plan
        course.plan = verdict.plan
        course.learn(verdict.refusals, verdict.differences)
        if is_changed or (None in self._cuts and not self._stepper.may_regroup):
            self._cut()

    def _rescue(self, error: Exception) -> bool:
        """Whether the step is to be done again."""
        start = self._start
        if start is None or self._stepper.current is None:
            return False
        cut, piece = self._stepper.current
        is_oom = oom.is_oom(error, self._trainer.args.device)
        if not is_oom and cut.is_whole:
            return False
        text = oom.described(error)
        self._trainer.model.zero_grad()
        self._attempts += 1
        with self._reporter.own_work():
            flos = self._trainer.current_flos  # the loop counts a batch once
            start.restore()
            self._trainer.current_flos = flos
            if not is_oom:  # a piece may have caused it, and the typed batch be fine
                self._reporter.fault(text)
                self._cut()
                return True
            oom.release()
            self._proven.note_an_oom()
            remedy = self._next_remedy(cut, piece)
            rows = len(piece.places) or cut.batch.count
            words, knobs = remedy[1:] if remedy else (None, {})
            self._reporter.rescued(text, rows, self._course.plan, words, knobs)
            if remedy is None and self._trainer.state.global_step > self._began_at and not ranks.are_several():
                self._save_the_last_step()
            return remedy is not None
        return False

    def _save_the_last_step(self) -> None:
        assert self._course.guard is not None
        step = self._trainer.state.global_step
        folder = os.path.join(self._course.guard.save_to, f"checkpoint-{step}")
        try:
            self._adapter.save_checkpoint(self._course.guard.save_to)
        except Exception as error:  # the OOM is what the user must see
            shutil.rmtree(folder, ignore_errors=True)
            self._reporter.listener.try_to_send(Fault(EMERGENCY_CHECKPOINT, oom.described(error)))
        else:
            self._reporter.listener.try_to_send(SavedStep(step, folder))

    def _next_remedy(self, cut: Cut, piece: Piece) -> Remedy | None:
        """It has been applied."""
        course = self._course
        if self._turns_allocator:  # at once, since it costs nothing, and pieces of many sizes fragment memory
            self._turns_allocator = False
            if allocator.turn_on(self._trainer):
                return Remedy(course.plan, "with expandable_segments", {"expandable_segments": True})
        tokens = self._splitter.halved(cut.batch, piece, course.plan) if self._reporter.is_sound else None
        if tokens is not None:
            course.plan = self._shortage.lowered(course.plan, tokens)
            self._cut()
            return Remedy(course.plan, f"in {sum(len(own.pieces) for own in filter(None, self._cuts))} pieces")
        if not self._has_retried:
            self._has_retried = True
            return Remedy(course.plan, "with the cache emptied")
        remedy = course.switches.turn_the_next(course.plan, piece.inputs)
        course.plan = remedy.plan if remedy else course.plan
        return remedy

    def _end(self) -> None:
        cuts = list(filter(None, self._cuts))
        is_split = not all(cut.is_whole for cut in cuts)
        rows = self._told_rows
        with self._reporter.own_work():
            if self._redoes and self._reporter.is_sound:
                self._proven.note(cuts, self._course.plan)
                rows = self._proven.rows
        if is_split or self._attempts or rows != self._told_rows:
            self._reporter.count(Tally(int(is_split), int(self._attempts > 0), rows))
        self._told_rows = rows
        self._batches = []
        self._cuts = []
        self._start = None
        self._stepper.current = None
