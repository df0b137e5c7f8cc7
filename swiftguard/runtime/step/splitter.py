"""Cutting typed batches into the pieces that a plan allows."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from .. import ranks
from ..shared.cost import cost_of
from ..shared.plan import Plan
from ..shared.protocol import Row
from ..trainers.hf import TrainerAdapter
from .allowance import Allowance
from .batches import Batch
from .pieces import Cut, Piece

_WHOLE = 1 << 30  # as the size of a piece


class Collation(NamedTuple):
    padded: bool
    logits: str


class Splitter:
    def __init__(self, adapter: TrainerAdapter) -> None:
        self.collation = Collation(adapter.is_padded(), adapter.logits())
        self._patch = adapter.patch_size()
        self._device = adapter.trainer.args.device

    def shapes(self, batch: Batch, plan: Plan) -> list[Row]:
        """Empty if it cannot be cut."""
        return batch.shapes(self._patch, keeps_width=plan.keeps_width)

    def cut(self, batch: Batch, plan: Plan) -> Cut:
        allowance = Allowance(plan, self.collation)
        if not plan.weighting or allowance.surely_fits(batch.inputs, batch.size):
            return Cut.whole(batch)
        shapes = self.shapes(batch, plan)
        if not shapes or allowance.fits(shapes):
            return Cut.whole(batch)
        return Cut.into(batch, allowance.groups(shapes), plan)

    def regrouped(self, batches: Sequence[Batch], plan: Plan) -> Cut | None:
        """The rows of a whole step, as those of one batch."""
        if plan.weighting != "scaled" or plan.keeps_width or not all(batch.can_collate for batch in batches):
            return None
        merged = Batch.joined(batches)
        return Cut.into(merged, Allowance(plan, self.collation).groups(self.shapes(merged, plan)), plan)

    def agreed(self, cuts: Sequence[Cut], plan: Plan) -> list[Cut]:
        """All ranks cut a batch alike, since a loss may gather a value for each row. If one cannot, none does."""
        sizes = ranks.least([min(len(piece.places) or _WHOLE for piece in cut.pieces) for cut in cuts], self._device)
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
        return cost_of(own, self.collation).tokens // 2 if len(own) > 1 else None

    def _evenly(self, batch: Batch, size: int, plan: Plan) -> Cut:
        try:
            groups = Allowance(plan, self.collation).evenly(self.shapes(batch, plan), size)
            return Cut.into(batch, groups, plan) if groups else Cut.whole(batch)
        except Exception:  # the other ranks are waiting for a count
            return Cut.whole(batch)
