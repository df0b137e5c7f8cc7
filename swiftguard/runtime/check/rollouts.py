"""The check before step 1 for GRPO and GKD, on a micro-batch that was neither generated nor rewarded."""

from __future__ import annotations

import contextlib
import functools
import sys
from dataclasses import replace
from typing import Any, Iterator, Sequence

from ..patches import replaced
from ..shared.plan import IN_STEP_SAVERS, Plan
from ..shared.protocol import Check
from ..step.batches import Batch
from ..step.pieces import Cut
from ..step.run import Call
from ..trainers.hf_rows import Source
from ..trainers.rollout_steps import step_of
from .before import Checker, uneven_groups
from .comparing import Comparer, Unmeasurable
from .observing import Side
from .packing import why_packing_is_ruled_out
from .rules import by_rule
from .savers import SaverCheck, ruled_out

_SAMPLES_DIFFER = "the model would generate with it too, and so draw other samples"
# Real rows are masked in ways that the stand-in's are not, so a weight by their tokens might pass here and be wrong.
_WEIGHTINGS = ("scaled", "rows")


class RolloutChecker(Checker):
    def __init__(self, comparer: Comparer, *, may_pack: bool) -> None:
        super().__init__(comparer, Plan())
        self._may_pack = may_pack
        self._step = step_of(self._trainer)
        # How they run. The supervisor keeps to flags, since a real micro-batch may be one that cannot be cut.
        self.pieces = Plan()

    def check(self, source: Source | None) -> Check:
        found = super().check(source)
        savers = {**found.savers, "attention": _SAMPLES_DIFFER}
        if found.inconclusive and not self.fault:  # the loss is the library's own, of a version that was tested
            savers.update(self._reasons(is_tied=self._adapter.balances_experts()))
        return replace(found, savers=savers)

    def _check(self, source: Source | None) -> Check:
        sample = self._stand_in()
        self._first_loss = self._side([Cut.whole(sample)], self._typed).take(1)[0].loss
        self.sample = sample
        ruled = by_rule(self._adapter, "")
        with self._adapters_off_zero():
            batch = self._stand_in()
            typed = self._side([Cut.whole(batch)], self._typed)
            if self._observer.any_rank(not any(own.any() for own in typed.take(1)[0].sketches.values())):
                raise Unmeasurable("the typed gradient is zero")
            is_tied = self._adapter.balances_experts() or self._comparer.is_added_aside(typed)
            compare = functools.partial(self._switched, batch, typed)
            savers = SaverCheck(self._stepper, compare, self._reasons(is_tied=is_tied))
            savers.run(self._typed)
            may_cut = ruled.by_flags and batch.count > 1 and not is_tied
            self._comparer.must_follow_the_loss(typed)
            pieces = self._weigh_pieces(batch, typed) if may_cut else {}
        differences = {name: float(f"{value:.2g}") for name, value in {**pieces, **savers.differences}.items()}
        # `why_flags_differ` has the rule's reason, if the batch must stay.
        return replace(ruled, by_flags=True, inconclusive=None, savers=savers.reasons, differences=differences)

    def _reasons(self, *, is_tied: bool) -> dict[str, str]:
        reasons = ruled_out(self._adapter, balances_experts=is_tied)
        return {name: reasons[name] for name in IN_STEP_SAVERS}

    def _weigh_pieces(self, batch: Batch, typed: Side) -> dict[str, float]:
        for weighting in _WEIGHTINGS:
            plan = Plan(weighting)
            pieces = self._side([Cut.into(batch, uneven_groups(batch.count), plan)], plan)
            found = self._comparer.compare(typed, pieces, is_hasty=True)
            if not found.objection:
                self.pieces = plan
                return {"pieces": found.difference, **(self._pack_pieces(batch, typed) if self._may_pack else {})}
        return {}

    def _pack_pieces(self, batch: Batch, typed: Side) -> dict[str, float]:
        differences: dict[str, float] = {}
        packable = Batch(self._step.for_packing(batch.inputs), batch.size, self._stepper.reach)
        why_not = why_packing_is_ruled_out(self._adapter, balances_experts=False)
        if not self._observer.any_rank(why_not or self._why_not_packed(packable, typed, Plan(), differences)):
            self.pieces = replace(self.pieces, packing=True)
        return differences

    @contextlib.contextmanager
    def made_up(self, length: int) -> Iterator[tuple[Any, Call]]:
        """A micro-batch with completions of that length, and the step for it."""
        batch = self._stand_in(length)
        with self._calling([Cut.whole(batch)]) as call:
            yield self._step.nested(batch.inputs), call

    def _stand_in(self, length: int = 0) -> Batch:
        with self._padded():
            inputs = self._step.flattened(self._step.stand_in(length))
        return Batch(inputs, self._trainer.args.per_device_train_batch_size, self._stepper.reach)

    def _padded(self) -> contextlib.AbstractContextManager[None]:
        template = getattr(self._trainer, "template", None)
        return replaced(template, padding_free=False) if template else contextlib.nullcontext()

    @contextlib.contextmanager
    def _calling(self, cuts: Sequence[Cut]) -> Iterator[Call]:
        trainer = self._trainer
        count = self._step.count_of(self._step.nested(cuts[0].batch.inputs))

        def step(prepared: Any) -> Any:
            base = sys.modules["transformers.trainer"].Trainer
            return base.training_step(trainer, trainer.model_wrapped, prepared, count)

        is_alone = replaced(trainer, current_gradient_accumulation_steps=1)
        with is_alone, self._padded(), self._adapter.micro_batch(is_last=False):
            yield lambda inputs: self._step.learn(step, self._step.nested(inputs))
