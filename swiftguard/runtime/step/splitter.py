"""Turning typed batches into pieces that fit."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ..protocol import Budget, Row
from ..redo.snapshot import Snapshot
from ..shapes import is_encoded, shape_of
from ..trainers.hf import TrainerAdapter
from .allowance import Allowance
from .pieces import Piece, TypedBatch, collated, pieces_of


class Collation(NamedTuple):
    padded: bool
    logits: str

    @classmethod
    def of(cls, adapter: TrainerAdapter) -> Collation:
        return cls(adapter.is_padded(), adapter.logits())


class Part(NamedTuple):
    piece: Piece
    batch: TypedBatch
    rows: Sequence[Row] = ()  # empty: the whole batch

    @classmethod
    def whole(cls, batch: TypedBatch) -> Part:
        return cls(Piece(batch.inputs), batch)

    @property
    def size(self) -> int:
        """0 if unknown."""
        return len(self.rows or (self.batch.origin.indices if self.batch.origin else ()))


class Splitter:
    def __init__(self, adapter: TrainerAdapter, weighting: str | None, budget: Budget | None) -> None:
        self.weighting, self._patch = weighting, adapter.patch_size()
        self._allowance = Allowance(budget, Collation.of(adapter), adapter.trainer.args.device)
        self.recover = self._allowance.recover
        self.proven_rows: int | None = None  # see `Tally.rows`

    def parts(self, batch: TypedBatch) -> list[Part]:
        whole = [Part.whole(batch)]
        if not (self.weighting and batch.origin) or self._allowance.surely_fits(
            batch.inputs, len(batch.origin.indices)
        ):
            return whole
        shapes = self._shapes([batch])
        return (
            whole if not shapes or self._allowance.fits(shapes) else self._cut([batch], self._allowance.groups(shapes))
        )

    def evenly(self, batch: TypedBatch, size: int) -> list[Part]:
        """Empty if its rows cannot be had."""
        rows = sorted(self._shapes([batch]), key=lambda row: -row.length)
        return self._cut([batch], [rows[start : start + size] for start in range(0, len(rows), size)]) if rows else []

    def regrouped(self, batches: Sequence[TypedBatch]) -> list[Part]:
        """The rows of a whole step. Empty if they cannot be had."""
        shapes = self._shapes(batches) if self.weighting == "scaled" else []
        return self._cut(batches, self._allowance.groups(shapes)) if shapes else []

    def shrink(self, failed: Part) -> bool:
        """Whether the next attempt will be in smaller pieces."""
        rows = failed.rows or (self._shapes([failed.batch]) if self.weighting else ())
        if len(rows) > 1:
            self._allowance.lower(rows)
        return len(rows) > 1

    def note_a_pass(self, parts: Sequence[Part]) -> None:
        if parts[0].rows and self._allowance.tokens is not None:
            self.proven_rows = min(len(parts[0].rows), self.proven_rows or len(parts[0].rows))

    def _shapes(self, batches: Sequence[TypedBatch]) -> list[Row]:
        origin = batches[0].origin
        if origin is None:
            return []
        snapshot = Snapshot([origin.dataset], depth=2)  # a data set may count, or draw from a generator of its own
        try:
            rows = [row for batch in batches for row in batch.rows()] if all(batch.rows() for batch in batches) else []
            encoded = [row if is_encoded(row) else collated(origin.collate, [row]) for row in rows]
        finally:
            snapshot.restore()
        return [shape_of(place, row, self._patch) for place, row in enumerate(encoded)]

    def _cut(self, batches: Sequence[TypedBatch], groups: list[list[Row]]) -> list[Part]:
        assert batches[0].origin and self.weighting
        rows = [row for batch in batches for row in batch.rows()]
        chosen = [[rows[shape.index] for shape in group] for group in groups]
        pieces = pieces_of(batches[0].origin.collate, chosen, self.weighting)
        return [Part(piece, batches[0], group) for piece, group in zip(pieces, groups)]
