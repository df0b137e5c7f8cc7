"""The guard for GRPO and GKD. What was generated and rewarded is kept, and only what follows from it is redone."""

from __future__ import annotations

import contextlib
import functools
import sys
from dataclasses import replace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from .. import ranks
from ..patches import around, around_a_method, replaced
from ..plan import allocator
from ..plan.remedies import Remedy, Shortage, Shortfall, Switches
from ..redo import oom
from ..redo.reach import Reach
from ..redo.shards import Noted
from ..redo.snapshot import Snapshot
from ..redo.together import JointSnapshot
from ..shapes import tokens_in, width_of
from ..shared.codec import encode
from ..shared.protocol import Tally
from ..step.batches import Batch
from ..step.pieces import Cut
from ..step.run import Call, Stepper
from ..step.saver import why_it_fails
from ..trainers.rollout_steps import step_of
from .course import Course

_NOTHING = Reach({}, frozenset(), 0)  # its snapshot holds only the random states


class _MicroBatch(NamedTuple):
    batch: Batch
    call: Call
    randomness: Snapshot  # from after its generation


class RolloutGuard:
    def __init__(self, course: Course, stepper: Stepper, weighting: str | None = None, *, packs: bool = False) -> None:
        """The check's pieces agreed under that `weighting`, and if it `packs` also with no padding."""
        self._course = course
        self._adapter = adapter = course.adapter
        self._trainer = adapter.trainer
        self._reporter = course.reporter
        self._stepper = stepper
        self._step = step_of(adapter.trainer)
        guard, reasons = course.guard, course.check.savers
        # Nothing is compared later, so the check's word is the last, also where it could measure nothing.
        course.refuse({name: reasons[name] for name in course.plan.switches if reasons.get(name)})
        course.plan = replace(course.plan, weighting=weighting if guard and guard.may_split else None)
        self._packs = packs
        offered = [knobs for knobs in (guard.savers if guard else ()) if all(reasons.get(own) == "" for own in knobs)]
        # Slices come before pieces: they serve the passes without a gradient too, and draw no other random numbers.
        self._before_pieces = Switches(adapter, [knobs for knobs in offered if "chunked_loss" in knobs])
        self._after_pieces = Switches(adapter, [knobs for knobs in offered if "chunked_loss" not in knobs])
        self._turns_allocator = guard is not None and {"expandable_segments": True} in guard.savers
        # Their losses gather, so several ranks cut alike, and go back only together.
        self._together = course.together if guard else None
        self._shortage = Shortage(adapter.trainer.args.device, in_lockstep=bool(self._together))
        stepper.gathers = course.check.gathers
        self._reduction = ranks.Reduction(adapter.trainer, may_wait=False)
        self._kept: list[_MicroBatch] = []  # of this optimizer step
        self._shards: Noted | None = None  # as they were before the first of those
        self._is_spoilt = False  # the gradient that those have given is gone
        self._is_running = False
        self._has_looked = False
        self._tally = Tally()
        self._has_retried = False
        self._is_rehearsing = False

    def rehearse(self, made_up: contextlib.AbstractContextManager[tuple[Any, Call]]) -> None:
        """Runs that micro-batch, and keeps the remedies that it needs. The caller takes back all else."""

        def learn(inputs: Any) -> Any:
            with replaced(self, _is_running=True):
                return call(inputs)

        self._has_retried = True  # no generation has left a cache
        with replaced(self, _is_rehearsing=True, _has_looked=True), self.scoring(), made_up as (prepared, call):
            self._with_rescues(self._begin(prepared, learn))
        if self._tally.rows:
            self._reporter.count(Tally(rows=self._tally.rows))
        self._tally = Tally(rows=self._tally.rows)
        self._end()

    def scoring(self) -> contextlib.AbstractContextManager[None]:
        """Guards the passes without a gradient: those of a rollout, and of an evaluation."""
        return around(self._trainer, **{self._step.scoring: self._score})

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        base = sys.modules["transformers.trainer"].Trainer
        with around_a_method(base, "training_step", self._train), self.scoring():
            yield

    def _score(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return original(*args, **kwargs)
        randomness = Snapshot(_NOTHING)
        keeps_logits = self._step.keeps_logits(*args, **kwargs)
        self._note_the_shards()

        def work() -> Any:
            with self._stepper.savers.patched(self._course.plan, keeps_logits=keeps_logits):
                return original(*map(_copied, args), **kwargs)

        while True:
            try:
                return self._attempt(work)
            except Exception as error:
                if not self._rescue(error, randomness, None):
                    raise

    def _train(
        self, original: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if trainer is not self._trainer:
            return original(trainer, model, inputs, *args, **kwargs)

        def learn(prepared: Any) -> Any:
            with replaced(self, _is_running=True):
                return self._step.learn(lambda own: original(trainer, model, own, *args, **kwargs), prepared)

        prepared = self._step.prepared(model, inputs)
        start = None
        with self._reporter.own_work():
            start = self._begin(prepared, lambda flat: learn(self._step.nested(flat)))
        if start and (self._reporter.is_sound or self._together):
            loss = self._with_rescues(start)
        else:
            loss = self._attempt(lambda: learn(prepared), reduces=self._reduction.is_due)
        if trainer.accelerator.sync_gradients:
            self._end()
        return loss

    def _attempt(self, work: Callable[[], Any], *, reduces: bool = False) -> Any:
        if self._together is None:
            return work()
        return self._together.attempt(work, any_error=self._is_rehearsing or self._has_pieces, reduces=reduces)

    def _note_the_shards(self) -> None:
        """They can be put back only to where they hold no gradient."""
        if self._together and not self._kept:
            self._shards = None
            with self._reporter.own_work():
                self._shards = self._together.shards.note()

    def _begin(self, prepared: Any, call: Call) -> Snapshot:
        if self._together and not self._kept:
            self._reduction.begin_step()
        self._note_the_shards()
        if not self._has_looked:  # by now the callbacks have added their hooks
            self._has_looked = True
            self._stepper.look_again()
        if not self._kept:
            self._course.plan = self._shortage.recovered(self._course.plan)
        batch = Batch(self._step.flattened(prepared), self._trainer.args.per_device_train_batch_size, _NOTHING)
        self._kept.append(_MicroBatch(batch, call, Snapshot(_NOTHING)))
        return self._stepper.snapshot() if self._course.guard else self._kept[-1].randomness

    def _with_rescues(self, start: Snapshot) -> Any:
        """A backward pass that fails spoils the step's gradient, so the earlier micro-batches run again too."""
        *earlier, last = self._kept

        def work(cuts: Sequence[Cut]) -> Any:
            if self._is_spoilt:
                for own, cut in zip(earlier, cuts):
                    own.randomness.restore()
                    with self._adapter.micro_batch(is_last=False):
                        self._run(cut, own.call)
                start.restore()  # which also takes back what those have logged again
                self._is_spoilt = False
            return self._run(cuts[-1], last.call)

        while True:
            self._stepper.current = None
            cuts = [self._cut(own.batch) for own in (self._kept if self._is_spoilt else [last])]
            try:
                return self._attempt(functools.partial(work, cuts), reduces=self._reduction.is_due)
            except Exception as error:
                current = self._stepper.current
                if not self._rescue(error, start, current[0] if current else cuts[-1]):
                    raise

    def _run(self, cut: Cut, call: Call) -> Any:
        plan = self._course.plan
        if self._packs and not cut.is_whole:
            plan = replace(plan, packing=True)
            cut = Cut(cut.batch, [piece._replace(inputs=self._step.for_packing(piece.inputs)) for piece in cut.pieces])
        (loss,) = self._stepper.run_step([cut], plan, call)
        if not cut.is_whole:
            self._tally = replace(self._tally, split=1, rows=min(_rows_in(cut), self._tally.rows or cut.batch.count))
        return loss

    def _cut(self, batch: Batch) -> Cut:
        plan = self._course.plan
        if not self._has_pieces:
            return Cut.whole(batch)
        count = batch.count if batch.can_slice else 0
        sizes = [max(1, (plan.tokens or 0) // width_of(batch.inputs)), count, -count]
        size, fewest, most = map(abs, ranks.least(sizes, self._trainer.args.device) if self._together else sizes)
        if size >= fewest or fewest != most:
            return Cut.whole(batch)
        places = range(count)
        return Cut.into(batch, [places[first : first + size] for first in places[::size]], plan)

    @property
    def _has_pieces(self) -> bool:
        return bool(self._course.plan.weighting) and self._course.plan.tokens is not None

    def _rescue(self, error: Exception, start: Snapshot, cut: Cut | None) -> bool:
        """Whether to try again. There is no `cut` in a pass without a gradient."""
        if self._together:
            return self._together.drain.is_recovering and self._rescue_together(error, start, cut)
        is_oom = oom.is_oom(error, self._trainer.args.device)
        if self._course.guard is None or not (is_oom or (cut and not cut.is_whole)):
            return False
        text = oom.described(error)
        if cut is not None:
            self._trainer.model.zero_grad()
            self._is_spoilt = True
        with self._reporter.own_work():
            start.restore()
            oom.release()
            return self._remedy(text, cut, self._shortfall(cut)) if is_oom else self._more_plainly(error)
        return False

    def _rescue_together(self, error: Exception, start: Snapshot, cut: Cut | None) -> bool:
        """On every rank, with the same remedy."""
        together = self._together
        assert together is not None
        text = None if isinstance(error, oom.Elsewhere) else oom.described(error)
        together.put_back(JointSnapshot(together, self._shards, start) if self._shards else None)
        self._is_spoilt = bool(self._kept)
        oom.release()
        with together.drain.in_time():
            self._reduction.begin_again()
            if all(together.drain.exchange(oom.is_oom(error, self._trainer.args.device))):
                shortfall = self._course.shared(self._shortfall(cut) if text else None, self._course.plan)
                goes_on = self._remedy(text, cut, shortfall)
            else:
                goes_on = self._has_pieces and self._more_plainly(error)
            together.drain.compare({"their plan": encode(self._course.plan), "their remedy": goes_on})
        return goes_on

    def _more_plainly(self, error: Exception) -> bool:
        """Packing may have caused it, or else a piece, and the typed batch be fine."""
        self._course.refuse({"packing" if self._packs else "pieces": why_it_fails(error)})
        if not self._packs:
            self._course.plan = replace(self._course.plan, weighting=None)
        self._packs = False
        return True

    def _shortfall(self, cut: Cut | None) -> Shortfall:
        if cut is None:
            return Shortfall(0, None)
        tokens = tokens_in(cut.pieces[0].inputs)
        may_halve = self._course.plan.weighting and _rows_in(cut) > 1 and cut.batch.can_slice
        return Shortfall(tokens, tokens // 2 if may_halve else None)

    def _remedy(self, text: str | None, cut: Cut | None, shortfall: Shortfall) -> bool:
        """Whether one was left. A rank that has only waited for the one that failed has no `text`."""
        args = self._trainer.args
        remedy = self._next_remedy(shortfall, is_scoring=cut is None, is_own=text is not None)
        words, knobs = remedy[1:] if remedy else (None, {})
        self._course.plan = remedy.plan if remedy else self._course.plan
        is_evaluation = cut is None and not self._trainer.model.training
        typed_rows = args.per_device_eval_batch_size if is_evaluation else args.per_device_train_batch_size
        rows = _rows_in(cut) if cut and not cut.is_whole else typed_rows
        if text:
            self._reporter.rescued(text, rows, self._course.plan, words, knobs, is_evaluation)
        self._tally = replace(self._tally, redone=self._tally.redone or int(not is_evaluation))
        return remedy is not None

    def _next_remedy(self, shortfall: Shortfall, *, is_scoring: bool, is_own: bool) -> Remedy | None:
        plan = self._course.plan
        if self._turns_allocator:
            self._turns_allocator = False
            is_turned = allocator.turn_on(self._trainer)
            if any(self._together.drain.exchange(is_turned)) if self._together else is_turned:
                return Remedy(plan, "with expandable_segments", {"expandable_segments": True})
        if not self._has_retried:  # a generation leaves its cache behind
            self._has_retried = True
            return Remedy(plan, "with the cache emptied")
        if remedy := self._before_pieces.turn_the_next(plan, shortfall.tokens, evaluation=is_scoring):
            return remedy
        if shortfall.half is not None:
            return Remedy(self._shortage.lowered(plan, shortfall.half, is_short_here=is_own), "in smaller pieces")
        return self._after_pieces.turn_the_next(plan, shortfall.tokens, evaluation=is_scoring)

    def _end(self) -> None:
        if self._tally.split or self._tally.redone:
            self._reporter.count(self._tally)
        self._tally = Tally(rows=self._tally.rows)
        self._kept = []
        self._has_retried = False
        self._stepper.current = None


def _rows_in(cut: Cut) -> int:
    """In its first piece, which is its largest."""
    return len(cut.pieces[0].places) or cut.batch.count


def _copied(value: Any) -> Any:
    """A loss may cut its labels in place."""
    return {key: _copied(own) for key, own in value.items()} if type(value) is dict else value
