"""The guard around `training_step`: a step is cut by the plan, checked if so changed, and redone after an OOM."""

from __future__ import annotations

import contextlib
import functools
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
from ..plan.remedies import Remedy, Shortage, Shortfall
from ..redo import oom
from ..redo.snapshot import Snapshot
from ..redo.together import JointSnapshot, Together
from ..shapes import is_stream, tokens_in
from ..shared.codec import encode
from ..shared.plan import FOR_SPEED
from ..shared.protocol import EMERGENCY_CHECKPOINT, Fault, Pace, SavedStep, Tally
from ..step.batches import Batch
from ..step.keeping import Keeper
from ..step.pieces import Cut, Piece
from ..step.run import Call
from ..step.splitter import Splitter
from .course import Course

_STAND_IN_ROWS = 4
_SAVE_SECONDS = 1800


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
        can_rewind = bool(course.together) or not self._in_lockstep
        self._redoes = course.guard is not None and can_rewind
        # A recipe that runs alone may have no guard, but goes back on a step that a part for speed has failed.
        is_fast = any(name in FOR_SPEED for name in course.plan.switches)
        self._rewinds = self._redoes or (is_fast and can_rewind)
        self._together = course.together if self._rewinds else None
        # Past two ranks, another order of adding would show in the last bit of a run that is otherwise as typed.
        is_exact = trainer.args.world_size <= 2 or course.plan.changes_steps
        self._reduction = ranks.Reduction(trainer, may_wait=self._rewinds and is_exact)
        self._shortage = Shortage(trainer.args.device, in_lockstep=self._in_lockstep)
        self._turns_allocator = course.guard is not None and {"expandable_segments": True} in course.guard.savers
        self._first_weight = next(weight for weight in trainer.model.parameters() if weight.requires_grad)
        self._began_at = trainer.state.global_step
        self._handed: list[Any] = []  # to the Trainer's loop
        self._batches: list[Batch] = []
        self._cuts: list[Cut | None] = []  # for each micro-batch. None: its rows have gone into a later one
        self._position = 0
        self._start: Snapshot | None = None  # None: this rank cannot do this step again on its own
        self._joint_start: JointSnapshot | None = None
        self._failure: Exception | None = None  # that the other ranks will hear of when they next wait for this one
        self._attempts = 0
        self._has_retried = False
        self._is_counted = False
        self._is_vetting = False
        self._skips_the_check = False  # in this step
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

    @property
    def start_of_the_step(self) -> Snapshot | None:
        return self._start

    def fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In the place of `get_batch_samples`."""
        self._times = self._times or (time.monotonic(), time.monotonic())
        if not self._batches:  # the step has ended, but the loop would hold its batches while the next are made
            self._handed.clear()
        fetched, *rest = original(*args, **kwargs)
        self._handed = list(fetched)
        self._batches = []
        self._position = 0
        self._attempts = 0
        self._has_retried = False
        self._is_counted = False
        self._skips_the_check = False
        self._owes_losses = False
        with self._reporter.own_work():
            if self._vetter is None:  # by now the callbacks have added their hooks
                self._stepper.look_again()
                self._vetter = Vetter(self._comparer, self._splitter, self._course.check, self._sample)
            self._course.plan = self._shortage.recovered(self._course.plan)
        size = self._trainer.args.per_device_train_batch_size
        self._batches = [Batch(inputs, size, self._stepper.reach, self.keeper.latest) for inputs in fetched]
        self.keeper.forget_all_but(self._fetched)
        self._cut()
        return self._handed, *rest

    def step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """In the place of `training_step`."""
        position = self._position
        self._position += 1
        if position >= len(self._cuts):  # not called by the Trainer's loop
            return original(model, inputs, *args, **kwargs)
        if position == 0:
            self._begin()

        def work(first: int) -> Any:
            return self._on_its_own(lambda batch: original(model, batch, *args, **kwargs), inputs, first, position)

        together = self._together
        is_last = position == len(self._cuts) - 1
        syncs = self._trainer.accelerator.sync_gradients or self._reduction.is_due
        if together is None:
            loss = work(position)
        elif self._in_lockstep or is_last or syncs:
            loss = self._with_the_others(together, work, position)
        else:
            loss = self._until_the_others_wait(work, position)
        if is_last:
            self._end()
        return loss

    def _on_its_own(self, call: Call, inputs: Any, first: int, last: int) -> Any:
        if self._failure is not None:
            raise self._failure
        with self._reduction.held_back():
            while True:
                try:
                    loss = self._run(call, inputs, first, last)
                    break
                except Exception as error:
                    if self._in_lockstep or self._start is None or not self._rescue(error, self._start):
                        raise
                first = 0
        if self._trainer.accelerator.sync_gradients:
            self._reduction.end_step()
        return loss

    def _until_the_others_wait(self, work: Callable[[int], Any], position: int) -> Any:
        """After an OOM that nothing cures, the step's batches are passed over, so that all ranks can save."""
        try:
            return work(position)
        except Exception as error:
            if self._joint_start is None or not oom.is_oom(error, self._trainer.args.device):
                raise
            oom.described(error)
            self._failure = error
            return torch.zeros((), device=self._trainer.args.device)

    def _with_the_others(self, together: Together, work: Callable[[int], Any], first: int) -> Any:
        while True:
            # The typed step may be fine where a part for speed fails.
            is_fast = self._in_lockstep and any(name in FOR_SPEED for name in self._course.plan.switches)
            try:
                attempt = functools.partial(work, first)
                return together.attempt(attempt, any_error=is_fast, reduces=self._reduction.is_due)
            except Exception as error:
                if not (together.drain.is_recovering and self._rescue_together(together, error)):
                    raise
            first = 0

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
        self._start = self._joint_start = self._failure = None
        with self._reporter.own_work():
            # Older versions may begin an epoch in the middle of an optimizer step.
            if self._reporter.is_sound and self._rewinds and self._first_weight.grad is None:
                self._start = self._stepper.snapshot()
                self._joint_start = self._together.with_shards(self._start) if self._together else None

    def _run(self, call: Call, inputs: Any, first: int, last: int) -> Any:
        """The micro-batches from `first` to `last`, and the loss of the last."""
        self._stepper.current = None
        if first == 0 and not self._skips_the_check:
            self._is_vetting = True
            self._vet(call)
        self._is_vetting = False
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
        try:
            cut = self._stand_in(cut.batch) if is_regrouped else cut
        except Exception as error:  # collating its rows takes memory too
            if self._vetter.may_be_skipped and not self._in_lockstep and oom.is_oom(error, self._trainer.args.device):
                return
            raise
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

    def _rescue(self, error: Exception, start: Snapshot) -> bool:
        """Whether this rank is to do the step again, while the others go on."""
        if self._stepper.current is None or not self._is_ours(error, self._stepper.current[0]):
            return False
        text = oom.described(error)
        self._trainer.model.zero_grad()
        with self._reporter.own_work():
            self._put_back(start.restore)
            if self._blame(error, text) or self._remedy(error, text, is_final=not self._together):
                return True
            if not ranks.are_several():
                self._save_the_last_step()
        return False

    def _rescue_together(self, together: Together, error: Exception) -> bool:
        """On every rank: whether all are to do the step again."""
        text = oom.described(error)
        drain = together.drain
        is_own = not isinstance(error, oom.Elsewhere)
        self._put_back(functools.partial(together.put_back, self._joint_start))
        with drain.in_time():
            self._reduction.begin_again()
            self._start = self._joint_start and self._joint_start.own
            if self._in_lockstep:
                goes_on = self._in_another_way(together, error, text)
                drain.compare({"their plan": encode(self._course.plan)})
            else:
                goes_on = not is_own or self._remedy(error, text, is_final=True)
            if all(drain.exchange(goes_on)):
                return True
        if oom.is_oom(error, self._trainer.args.device) and self._redoes:
            with drain.in_time(_SAVE_SECONDS):
                self._save_the_last_step(functools.partial(drain.exchange, "saved"))
        return False

    def _in_another_way(self, together: Together, error: Exception, text: str) -> bool:
        """Whether one is left. Ranks in lockstep all take the same."""
        exchange = together.drain.exchange
        is_oom = all(exchange(oom.is_oom(error, self._trainer.args.device)))
        if not is_oom or any(exchange(bool(self._course.plan.packing and self._stepper.packing.refusal))):
            return self._without_speed(error)
        is_in_the_check = self._is_vetting and bool(self._vetter and self._vetter.may_be_skipped)
        if all(exchange(is_in_the_check or isinstance(error, oom.Elsewhere))):
            self._skips_the_check = True
            return True
        return self._remedy(error, text, is_final=True)

    def _is_ours(self, error: Exception, cut: Cut) -> bool:
        """Whether the step might pass if it were run in another way."""
        if oom.is_oom(error, self._trainer.args.device):
            return self._redoes or bool(self._course.plan.packing and self._stepper.packing.refusal)
        failures = self._stepper.savers.failures
        is_fast = any(name in FOR_SPEED and name not in failures for name in self._course.plan.savers)
        return self._course.plan.packing or is_fast or (self._redoes and not cut.is_whole)

    def _put_back(self, restore: Callable[[], None]) -> None:
        self._attempts += 1
        flos = self._trainer.current_flos  # the loop counts a batch once
        restore()
        self._trainer.current_flos = flos
        oom.release()

    def _blame(self, error: Exception, text: str) -> bool:
        """Whether a way of ours to run the step is the cause, and has been dropped."""
        # After a refusal in this step, pieces that were cut to have no padding have run with it.
        is_refused = self._course.plan.packing and self._stepper.packing.refusal
        if oom.is_oom(error, self._trainer.args.device) and not is_refused:
            return False
        if not self._without_speed(error):  # a piece may have caused it, and the typed batch be fine
            self._reporter.fault(text)
            self._cut()
        return True

    def _without_speed(self, error: Exception) -> bool:
        """Whether a part for speed was left to drop."""
        if not self._course.plan.packing:
            return self._stepper.savers.stand_aside(self._course.plan, error)
        self._stepper.packing.refuse_for(error)
        self._cut()
        return True

    def _remedy(self, error: Exception, text: str, *, is_final: bool) -> bool:
        """Whether one was left for this OOM. That none is, is told only once it `is_final`."""
        course = self._course
        is_own = not isinstance(error, oom.Elsewhere)
        first = next(filter(None, self._cuts))
        cut, piece = self._stepper.current or (first, first.pieces[0])
        half = self._splitter.halved(cut.batch, piece, course.plan) if self._reporter.is_sound and is_own else None
        shortfall = Shortfall(tokens_in(piece.inputs), half)
        if self._in_lockstep:
            shortfall = course.shared(shortfall if is_own else None, course.plan)
        self._proven.note_an_oom()
        remedy = self._next_remedy(shortfall, is_own) if self._redoes and self._failure is None else None
        if is_own and (remedy or is_final):
            words, knobs = remedy[1:] if remedy else (None, {})
            self._reporter.rescued(text, len(piece.places) or cut.batch.count, course.plan, words, knobs)
        return remedy is not None

    def _save_the_last_step(self, wait_for_all: Callable[[], object] = lambda: None) -> None:
        """The first rank to exit ends the others."""
        assert self._course.guard is not None
        step = self._trainer.state.global_step
        if step == self._began_at:
            return
        folder = os.path.join(self._course.guard.save_to, f"checkpoint-{step}")
        try:
            self._adapter.save_checkpoint(self._course.guard.save_to)
        except Exception as error:  # the OOM is what the user must see
            shutil.rmtree(folder, ignore_errors=True)
            self._reporter.listener.try_to_send(Fault(EMERGENCY_CHECKPOINT, oom.described(error)))
        else:
            wait_for_all()
            self._reporter.listener.try_to_send(SavedStep(step, folder))

    def _next_remedy(self, shortfall: Shortfall, is_own: bool) -> Remedy | None:
        """It has been applied."""
        course = self._course
        if self._turns_allocator:  # at once, since it costs nothing, and pieces of many sizes fragment memory
            self._turns_allocator = False
            if self._on_any_rank(allocator.turn_on(self._trainer)):
                return Remedy(course.plan, "with expandable_segments", {"expandable_segments": True})
        if shortfall.half is not None:
            course.plan = self._shortage.lowered(course.plan, shortfall.half, is_short_here=is_own)
            self._cut()
            return Remedy(course.plan, f"in {sum(len(own.pieces) for own in filter(None, self._cuts))} pieces")
        if not self._has_retried:
            self._has_retried = True
            return Remedy(course.plan, "with the cache emptied")
        remedy = course.switches.turn_the_next(course.plan, shortfall.tokens)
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
        self._start = self._joint_start = None
        self._stepper.current = None
