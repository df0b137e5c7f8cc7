"""The guard around `prediction_step`. The typed batch stays, and runs in pieces that give its loss and its outputs."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

from ..check.before import samples_of, uneven_groups
from ..check.comparing import Comparer
from ..check.during import Vetter
from ..check.observing import Observer
from ..patches import around, replaced
from ..plan.remedies import Remedy, Shortage, Shortfall
from ..redo import oom
from ..shapes import tokens_in
from ..shared.plan import Budget, Plan
from ..shared.protocol import Tally
from ..step.batches import Batch
from ..step.keeping import Keeper
from ..step.pieces import Cut
from ..step.run import Call, Stepper, joined
from ..step.splitter import Splitter
from ..trainers.authors import is_users
from ..trainers.hf_rows import Source
from .course import Course

_WHOLE = "an evaluation's pieces would give other numbers"


class EvaluationGuard:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._adapter = course.adapter
        self._trainer = trainer = course.adapter.trainer
        self._reporter = course.reporter
        # ms-swift gathers what it has generated, and a step of the script's own may gather anything.
        may_gather = getattr(trainer.args, "predict_with_generate", False) or is_users(type(trainer).prediction_step)
        self._in_lockstep = (course.check.in_lockstep or may_gather) and trainer.args.world_size > 1
        self._stepper = Stepper(course.adapter, evaluation=True)
        self._stepper.gathers = course.check.gathers
        self._splitter = Splitter(course.adapter, self._stepper)
        self._shortage = Shortage(trainer.args.device, in_lockstep=self._in_lockstep)
        self._together = course.together if course.guard and (self._in_lockstep or self._adapter.is_sharded) else None
        self._keeper = Keeper(2 * trainer.args.world_size)
        may_split = course.plan.eval_rows or (course.guard and course.guard.may_split_evaluation)
        self._own = Plan("scaled" if may_split and not course.check.why_evaluation_whole else None)
        self._proven_rows: int | None = None
        self._is_processed = False

    @functools.cached_property
    def _comparer(self) -> Comparer:
        return Comparer(Observer(self._stepper, self._reporter.listener.progress))

    @functools.cached_property
    def _vetter(self) -> Vetter:
        check = replace(self._course.check, weighting=None, in_lockstep=self._in_lockstep)
        return Vetter(self._comparer, self._splitter, check, None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the length of one evaluation."""
        trainer = self._trainer
        self._preprocess = trainer.preprocess_logits_for_metrics
        once = self._preprocess and self._preprocess_once
        processing = replaced(trainer, preprocess_logits_for_metrics=once)
        with around(trainer, prediction_step=self._step), processing, self._keeper.listening():
            yield

    def why_whole(self, source: Source) -> str | None:
        """Before step 1, so that the search counts on no pieces that the run would refuse."""
        trainer = self._trainer
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._stepper.keeps_logits = trainer.compute_metrics is not None and not trainer.args.prediction_loss_only
        batch = next(samples_of(source, trainer.args.per_device_eval_batch_size, self._comparer), None)
        plan = replace(self._plan(), weighting="scaled", savers={})
        if batch is None or batch.count < 2 or trainer.args.per_device_eval_batch_size < 2:
            return None
        if not self._splitter.shapes(batch, plan):
            return f"{_WHOLE}: its batch cannot be sliced"
        trainer.model.eval()
        call = _call(trainer.prediction_step, trainer.model, not self._stepper.keeps_logits)
        verdict = self._vetter.vet(Cut.into(batch, uneven_groups(batch.count), plan), plan, self._calling(call))
        return verdict.refusals.get("pieces") and f"{_WHOLE}: {verdict.refusals['pieces']}"

    def _plan(self) -> Plan:
        """Predictions have a value at each padded position too, so their pieces keep the batch's width."""
        own = self._own
        shared = replace(self._course.plan, packing=False)
        budget = Budget(rows=shared.eval_rows)
        keeps_width = own.keeps_width or self._stepper.keeps_logits
        return replace(shared, weighting=own.weighting, budget=budget, tokens=own.tokens, keeps_width=keeps_width)

    def _step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        stepper = self._stepper
        is_loss_only = args[0] if args else kwargs.pop("prediction_loss_only")
        stepper.keeps_logits = not is_loss_only
        batch = Batch(inputs, self._trainer.args.per_device_eval_batch_size, stepper.reach, self._keeper.latest)
        self._keeper.forget_all_but(self._trainer.args.world_size)
        together = self._together
        start = None
        joint_start = None
        cut: Cut

        def work() -> Any:
            nonlocal cut
            # A count that the ranks have given up on is made anew.
            with self._adapter.counting_once(batch.inputs) if together else contextlib.nullcontext():
                if not cut.is_whole or self._plan().switches:
                    cut = self._vetted(cut, functools.partial(_call, original, model), args[1:], kwargs)
                call = _call(original, model, is_loss_only, *args[1:], **kwargs)
                return stepper.run_step([cut], self._plan(), call if cut.is_whole else self._processed(call))

        with self._adapter.counting_once(batch.inputs):
            with self._reporter.own_work():
                self._own = self._shortage.recovered(self._own)
                if self._reporter.is_sound and self._course.guard and (together or not self._in_lockstep):
                    start = stepper.snapshot()
                    joint_start = together.with_shards(start) if together else None
            while True:
                cut = self._cut(batch)
                stepper.current = None
                try:
                    ((loss, results),) = together.attempt(work) if together else work()
                    break
                except Exception as error:
                    can_go_back = together.drain.is_recovering if together else start is not None
                    if not can_go_back or not oom.is_oom(error, self._trainer.args.device):
                        raise
                    text = oom.described(error)
                    oom.release()
                    if together:
                        together.put_back(joint_start)
                    elif start:
                        start.restore()
                    with together.drain.in_time() if together else contextlib.nullcontext():
                        is_rescued = self._rescue(text, cut, is_own=not isinstance(error, oom.Elsewhere))
                    if not is_rescued:
                        raise
        stepper.current = None
        self._is_processed = not cut.is_whole
        if cut.is_whole:
            return results[0]
        if self._own.tokens is not None:
            self._proven_rows = min(len(cut.pieces[0].places), self._proven_rows or batch.size)
            self._reporter.count(Tally(eval_rows=self._proven_rows))
        places = [place for piece in cut.pieces for place in piece.places]
        return loss, *joined([result[1:] for result in results], places, self._adapter.generation_padding())

    def _cut(self, batch: Batch) -> Cut:
        cut = Cut.whole(batch)
        with self._reporter.own_work():
            if self._reporter.is_sound:
                cut = self._splitter.cut(batch, self._plan())
        return self._splitter.agreed([cut], self._plan())[0] if self._in_lockstep and self._own.weighting else cut

    def _vetted(self, cut: Cut, make_call: Callable[..., Call], args: Sequence[Any], kwargs: dict[str, Any]) -> Cut:
        """Generating may write files, and is too slow to compare. Only its loss is."""
        generates = self._stepper.keeps_logits and getattr(self._trainer.args, "predict_with_generate", False)
        plan = self._plan()
        if generates and not cut.is_whole and self._adapter.samples_answers():
            refusal: str | None = "it would sample other answers"
        elif generates and "labels" not in cut.batch.inputs:
            return cut
        else:
            self._vetter.count_a_step()
            call = make_call(generates or not self._stepper.keeps_logits, *args, **kwargs)
            verdict = self._vetter.vet(cut, plan, self._calling(call))
            refusal = verdict.refusals.pop("pieces", None)
            self._own = replace(self._own, keeps_width=verdict.plan.keeps_width and not self._stepper.keeps_logits)
            self._course.learn(verdict.refusals, {})
        if refusal:
            self._own = Plan()
            self._course.learn({"evaluation": f"{_WHOLE}: {refusal}"}, {})
        return cut if self._plan() == plan else self._cut(cut.batch)

    def _processed(self, call: Call) -> Call:
        """The logits of a piece are boiled down at once, so that they are never all there."""

        def processing(inputs: Any) -> Any:
            loss, logits, labels = call(inputs)
            is_due = logits is not None and self._preprocess is not None
            return loss, self._preprocess(logits, labels) if is_due else logits, labels

        return processing

    def _preprocess_once(self, logits: Any, labels: Any) -> Any:
        return logits if self._is_processed else self._preprocess(logits, labels)

    def _calling(self, call: Call) -> Callable[[Sequence[Cut]], Any]:
        @contextlib.contextmanager
        def calling(cuts: Sequence[Cut]) -> Iterator[Call]:
            with self._adapter.counting_once(cuts[0].batch.inputs):
                yield self._processed(call)

        return calling

    def _rescue(self, text: str, cut: Cut, *, is_own: bool) -> bool:
        course = self._course
        failed, piece = self._stepper.current or (cut, cut.pieces[0])
        piece = piece if failed is cut else cut.pieces[0]
        remedy = None
        with self._reporter.own_work():
            shortfall = Shortfall(tokens_in(piece.inputs), self._splitter.halved(cut.batch, piece, self._plan()))
            if self._in_lockstep:
                shortfall = course.shared(shortfall if is_own else None, self._own)
            if shortfall.half is not None:
                self._own = self._shortage.lowered(self._own, shortfall.half, is_short_here=is_own)
                remedy = Remedy(course.plan, f"in {len(self._cut(cut.batch).pieces)} pieces")
            else:
                remedy = course.switches.turn_the_next(course.plan, shortfall.tokens, evaluation=True)
            course.plan = remedy.plan if remedy else course.plan
            if remedy and is_own:
                rows = len(piece.places) or cut.batch.count
                self._reporter.rescued(text, rows, course.plan, remedy.words, remedy.knobs, evaluation=True)
        return remedy is not None


def _call(step: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Call:
    return lambda inputs: step(model, inputs, *args, **kwargs)
