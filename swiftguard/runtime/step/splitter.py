"""Cutting typed batches into the pieces that a plan allows."""

from __future__ import annotations

import contextlib
from typing import Callable, ContextManager, Sequence

from .. import ranks
from ..shared.cost import Collating, collation_under, cost_of
from ..shared.plan import Plan
from ..shared.protocol import Row
from ..trainers.authors import wrote_the_loss
from ..trainers.hf import TrainerAdapter
from .allowance import Allowance, tokens_of
from .batches import Batch
from .pieces import Cut, Piece
from .run import Stepper

_WHOLE = 1 << 30  # as the size of a piece


class Splitter:
    def __init__(self, adapter: TrainerAdapter, stepper: Stepper | None = None, *, in_lockstep: bool = False) -> None:
        """`cuts` needs the `stepper` that was checked, which knows whether rows may leave their batch."""
        self.collation = Collating(adapter.is_padded(), adapter.logits())
        self._stepper = stepper
        self._in_lockstep = in_lockstep
        self._patch = adapter.patch_size()
        self._device = adapter.trainer.args.device

    def shapes(self, batch: Batch, plan: Plan) -> list[Row]:
        """Empty if it cannot be cut."""
        return batch.shapes(self._patch, keeps_width=plan.keeps_width)

    def collation_under(self, plan: Plan) -> Collating:
        return collation_under(plan, self.collation)

    def cuts(
        self,
        batches: Sequence[Batch],
        plan: Plan,
        own_work: Callable[[], ContextManager[object]] = contextlib.nullcontext,
        *,
        may_regroup: bool = True,
    ) -> list[Cut | None]:
        """For each batch of a step. None: its rows have gone into the last. In lockstep, every rank must call it.

        If `own_work` swallows an error, the batches stay whole, and no other rank is left waiting.
        """
        is_worth_it = plan.packing and (len(batches) > 1 or self._in_lockstep)
        if batches and may_regroup and plan.budget and (plan.budget.regroups or is_worth_it):
            merged = None
            with own_work():
                merged = self.regrouped(batches, plan) if self.may_regroup() else None
            if merged := self._as_many_as_the_others(merged, plan) if self._in_lockstep else merged:
                return [*[None] * (len(batches) - 1), merged]
        cuts = list(map(Cut.whole, batches))
        with own_work():
            cuts = [self.cut(batch, plan) for batch in batches]
        return list(self.agreed(cuts, plan) if self._in_lockstep else cuts)

    def may_regroup(self) -> bool:
        """The ranks' pieces then differ in their rows, so in lockstep the loss must be known to gather none."""
        stepper = self._stepper
        assert stepper is not None
        if not self._in_lockstep or not stepper.may_regroup:
            return stepper.may_regroup
        return stepper.adapter.known_weighting() == "scaled" and not (
            stepper.gathers or wrote_the_loss(stepper.trainer)
        )

    def _as_many_as_the_others(self, cut: Cut | None, plan: Plan) -> Cut | None:
        count = len(cut.pieces) if cut else 0
        rows, most = map(abs, ranks.least([cut.batch.count if cut else 0, -count], self._device))
        if cut is None or rows < most:
            return None
        with contextlib.suppress(Exception):  # the other ranks are waiting for a count
            groups = [list(piece.places) for piece in cut.pieces]
            tokens = [tokens_of(row) for row in self.shapes(cut.batch, plan)] if count < most else []
            while len(groups) < most:
                heaviest = max(groups, key=lambda group: (len(group) > 1, sum(tokens[place] for place in group)))
                groups.append(heaviest[1::2])
                del heaviest[1::2]
            cut = Cut.into(cut.batch, groups, plan) if count < most else cut
        return cut if ranks.least([len(cut.pieces)], self._device) == [most] else None

    def cut(self, batch: Batch, plan: Plan) -> Cut:
        allowance = Allowance(plan, self.collation)
        if not plan.weighting or allowance.surely_fits(batch.inputs, batch.size):
            return Cut.whole(batch)
        shapes = self.shapes(batch, plan)
        if not shapes or allowance.fits(shapes):
            return Cut.whole(batch)
        if not self._in_lockstep:
            return Cut.into(batch, allowance.groups(shapes), plan)
        # `agreed` counts on the longest rows sharing a piece.
        return Cut.into(batch, allowance.by_count(shapes) if plan.packing else allowance.by_length(shapes), plan)

    def regrouped(self, batches: Sequence[Batch], plan: Plan) -> Cut | None:
        """The rows of a whole step, as those of one batch."""
        if plan.weighting != "scaled" or plan.keeps_width or not all(batch.can_collate for batch in batches):
            return None
        merged = Batch.joined(batches)
        if merged.count < 2:  # as at the end of an epoch
            return None
        return Cut.into(merged, Allowance(plan, self.collation).groups(self.shapes(merged, plan)), plan)

    def agreed(self, cuts: Sequence[Cut], plan: Plan) -> list[Cut]:
        """All ranks cut a batch alike, since a loss may gather a value for each row. If one cannot, none does."""
        size_of = max if plan.packing else min  # the last piece of `by_count` holds only what is left
        own = [size_of(len(piece.places) or _WHOLE for piece in cut.pieces) for cut in cuts]
        sizes = ranks.least(own, self._device)
        agreed = []
        for cut, size in zip(cuts, sizes):
            if size != _WHOLE:
                cut = self._evenly(cut.batch, size, plan)
                fewest, most = ranks.least([len(cut.pieces), -len(cut.pieces)], self._device)
                cut = cut if fewest == -most else Cut.whole(cut.batch)
            agreed.append(cut)
        return agreed

    def halved(self, batch: Batch, piece: Piece, plan: Plan) -> int | None:
        """Half its tokens. None if it is one row, or cannot be cut."""
        shapes = self.shapes(batch, plan) if plan.weighting else []
        own = tuple(shape for shape in shapes if not piece.places or shape.index in piece.places)
        return cost_of(own, self.collation_under(plan)).tokens // 2 if len(own) > 1 else None

    def _evenly(self, batch: Batch, size: int, plan: Plan) -> Cut:
        try:
            groups = Allowance(plan, self.collation).evenly(self.shapes(batch, plan), size)
            return Cut.into(batch, groups, plan) if groups else Cut.whole(batch)
        except Exception:  # the other ranks are waiting for a count
            return Cut.whole(batch)
