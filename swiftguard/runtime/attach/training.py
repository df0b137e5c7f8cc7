"""The guard around `training_step`: a step is cut by the plan, checked if so changed, and redone after an OOM."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

import torch

from .. import ranks
from ..check.before import uneven_groups
from ..check.comparing import Comparer
from ..check.during import Vetter
from ..patches import replaced
from ..plan import allocator
from ..plan.proven import Proven
from ..plan.remedies import Remedy, Shortage
from ..redo import oom
from ..redo.snapshot import Snapshot
from ..shapes import is_stream
from ..shared.plan import FOR_SPEED
from ..shared.protocol import EMERGENCY_CHECKPOINT, Fault, Pace, SavedStep, Tally
from ..step.batches import Batch
from ..step.keeping import Keeper
from ..step.pieces import Cut, Piece
from ..step.run import Call
from ..step.splitter import Splitter
from .course import Course

_STAND_IN_ROWS = 4


class TrainingGuard:
    def __init__(self, course: Course, comparer: Comparer, sample: Batch | None) -> None:
        self._course = course
        self._adapter = course.adapter
        self._trainer = trainer = course.adapter.trainer
        self._reporter = course.reporter
        self._in_lockstep = course.check.in_lockstep
        self._stepper = comparer.observer.stepper
        self._stepper.gathers = course.check.gathers
        self._splitter = Splitter(course.adapter, self._stepper, in_lockstep=self._in_lockstep)
        self._comparer = comparer
        self._sample = sample
        self._vetter: Vetter | None = None
        # The first rank fetches a stream's batches for all.
        self._fetched = trainer.args.world_size if is_stream(trainer.train_dataset) else 1
        self.keeper = Keeper((trainer.args.gradient_accumulation_steps + 1) * self._fetched)
        self._redoes = course.guard is not None and not self._in_lockstep
        # A recipe that runs alone may have no guard, but goes back on a step that a part for speed has failed.
        is_fast = any(name in FOR_SPEED for name in course.plan.switches)
        self._rewinds = self._redoes or (is_fast and not self._in_lockstep)
        # Past two ranks, another order of adding would show in the last bit of a run that is otherwise as typed.
        is_exact = trainer.args.world_size <= 2 or course.plan.changes_steps
        self._reduction = ranks.Reduction(trainer, may_wait=self._rewinds and is_exact)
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
        self._owes_losses = False  # this step's earlier micro-batches gave none
        self._proven = Proven(course.adapter, self._splitter)
        self._told_rows: int | None = None
        self._times: tuple[float, float] | None = None  # when the first step began, and the last one ended
        self._stepper.savers.layers.clear()

    def tell_the_pace(self) -> None:
        with self._reporter.own_work():
            tokens, layers = self._stepper.tokens, self._stepper.savers.layers
            if self._times and tokens["real"] and (self._course.plan.changes_steps or tokens["run"] < tokens["typed"]):
                recomputed = layers["recomputed"] / layers["run"] if layers["run"] else None
                counts = tokens["real"], tokens["typed"], tokens["run"]
                pace = Pace(*counts, self._times[1] - self._times[0], recomputed, self._reporter.training)
                self._reporter.listener.try_to_send(pace)

    def fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In the place of `get_batch_samples`."""
        self._times = self._times or (time.monotonic(), time.monotonic())
        result = original(*args, **kwargs)
        self._batches = []
        self._position = 0
        self._attempts = 0
        self._has_retried = False
        self._is_counted = False
        self._owes_losses = False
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
        course = self._course
        refusal = self._stepper.packing.refusal
        if course.plan.packing and self._on_any_rank(refusal):
            course.learn({"packing": refusal or "it was refused on another rank"}, {})
        plan = course.plan if self._reporter.is_sound else replace(course.plan, weighting=None)
        may_regroup = self._position <= 1 or self._owes_losses  # or a loss that the loop has would count twice
        self._cuts = self._splitter.cuts(self._batches, plan, self._reporter.own_work, may_regroup=may_regroup)

    def _on_any_rank(self, holds: object) -> bool:
        """Of those that must cut their steps alike."""
        return not ranks.least([int(not holds)], self._trainer.args.device)[0] if self._in_lockstep else bool(holds)

    def _begin(self) -> None:
        self._reduction.begin_step()
        self._start = None
        with self._reporter.own_work():
            # Older versions may begin an epoch in the middle of an optimizer step.
            if self._reporter.is_sound and self._rewinds and self._first_weight.grad is None:
                self._start = self._stepper.snapshot()

    def _run(self, call: Call, inputs: Any, first: int, last: int) -> Any:
        """The micro-batches from `first` to `last`, and the loss of the last."""
        self._stepper.current = None
        if first == 0:
            self._vet(call)
        cuts = [cut for cut in self._cuts[first : last + 1] if cut is not None]
        if not cuts:
            self._owes_losses = True
            return torch.zeros((), device=self._trainer.args.device)
        if len(cuts) == 1 and cuts[0].is_whole and not self._attempts:
            cuts = [Cut(cuts[0].batch, [Piece(inputs)])]
        with self._reduction.watched(self._pass_the_point_of_no_return):
            losses = self._stepper.run_step(cuts, self._course.plan, call)
        return sum(losses[:-1], losses[-1]) if self._owes_losses else losses[-1]

    def _pass_the_point_of_no_return(self) -> None:
        self._start = None

    def _vet(self, call: Call) -> None:
        course = self._course
        cut = max(filter(None, self._cuts), key=lambda own: len(own.pieces))
        if self._vetter is None or (cut.is_whole and not course.plan.switches):
            return
        is_regrouped = cut.batch.inputs is None
        if is_regrouped:
            cut = self._stand_in(cut.batch)
        if not self._is_counted:
            self._is_counted = True
            self._vetter.count_a_step()

        @contextlib.contextmanager
        def calling(_: Sequence[Cut]) -> Iterator[Call]:
            with self._adapter.micro_batch(is_last=False):
                yield call

        try:
            with replaced(self._stepper.savers, layers=Counter()):
                verdict = self._vetter.vet(cut, course.plan, calling)
        finally:
            self._stepper.current = cut, max(cut.pieces, key=lambda piece: len(piece.places))
        is_changed = verdict.plan != course.plan
        course.plan = verdict.plan
        course.learn(verdict.refusals, verdict.differences)
        if is_changed or (is_regrouped and self._on_any_rank(not self._stepper.may_regroup)):
            self._cut()

    def _stand_in(self, regrouped: Batch) -> Cut:
        """For the check of a step whose rows were never collated together: its first batch, or its first few rows."""
        plan = self._course.plan
        first = self._batches[0]
        batch = first if first.count > 1 else regrouped.with_rows(regrouped.rows[:_STAND_IN_ROWS])
        cut = self._splitter.cut(batch, plan)
        cut = self._splitter.agreed([cut], plan)[0] if self._in_lockstep else cut
        return Cut.into(batch, uneven_groups(batch.count), plan) if cut.is_whole else cut

    def _rescue(self, error: Exception) -> bool:
        """Whether the step is to be done again."""
        start = self._start
        if start is None or self._stepper.current is None:
            return False
        cut, piece = self._stepper.current
        is_oom = oom.is_oom(error, self._trainer.args.device)
        packing = self._stepper.packing
        # After a refusal in this step, pieces that were cut to have no padding have run with it.
        blames_packing = self._course.plan.packing and (packing.refusal or not is_oom)
        blames_a_part = not (is_oom or blames_packing) and self._stepper.savers.stand_aside(self._course.plan, error)
        if not (blames_packing or blames_a_part) and (not self._redoes or (cut.is_whole and not is_oom)):
            return False
        text = oom.described(error)
        self._trainer.model.zero_grad()
        self._attempts += 1
        with self._reporter.own_work():
            flos = self._trainer.current_flos  # the loop counts a batch once
            start.restore()
            self._trainer.current_flos = flos
            oom.release()
            if blames_a_part:
                return True
            if blames_packing:
                packing.refuse_for(error)
            elif not is_oom:  # a piece may have caused it, and the typed batch be fine
                self._reporter.fault(text)
            if blames_packing or not is_oom:
                self._cut()
                return True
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
            self._stepper.count(self._batches, cuts, self._course.plan)
            if self._redoes and self._reporter.is_sound:
                self._proven.note(cuts, self._course.plan)
                rows = self._proven.rows
        if is_split or self._attempts or rows != self._told_rows:
            self._reporter.count(Tally(int(is_split), int(self._attempts > 0), rows))
        self._told_rows = rows
        self._times = self._times and (self._times[0], time.monotonic())
        self._batches = []
        self._cuts = []
        self._start = None
        self._stepper.current = None
