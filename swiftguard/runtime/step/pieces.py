"""The pieces of a batch, and the weights under which they add up to it."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import torch

from ..shapes import IGNORED
from ..shared.plan import Plan
from .batches import Batch


class Piece(NamedTuple):
    inputs: Any
    places: Sequence[int] = ()  # of its rows in the batch; empty for the whole batch
    weight: float = 1.0


class Cut(NamedTuple):
    batch: Batch
    pieces: Sequence[Piece]

    @classmethod
    def whole(cls, batch: Batch) -> Cut:
        return cls(batch, [Piece(batch.inputs)])

    @classmethod
    def into(cls, batch: Batch, groups: Sequence[Sequence[int]], plan: Plan) -> Cut:
        pieces = list(map(Piece, batch.cut(groups, keeps_width=plan.keeps_width), groups))
        return cls(batch, pieces).weighted(plan.weighting)

    @property
    def is_whole(self) -> bool:
        return not any(piece.places for piece in self.pieces)

    def weighted(self, weighting: str | None) -> Cut:
        if weighting in (None, "scaled"):
            return self
        counts = [_counts(piece, ()).get(str(weighting), len(piece.places)) for piece in self.pieces]
        # A piece with no label has no finite mean. Another stands in at no weight, since other ranks count the pieces.
        stand_in = next((piece for piece, count in zip(self.pieces, counts) if count), None)
        if stand_in is None:
            return self
        pieces = (piece if count else stand_in for piece, count in zip(self.pieces, counts))
        return Cut(self.batch, [piece._replace(weight=count / sum(counts)) for piece, count in zip(pieces, counts)])

    def counts(self) -> dict[str, list[int]]:
        """For each piece, all that a number of the trainer's may be a mean over."""
        rows = self.batch.rows
        each = [_counts(piece, [rows[place] for place in piece.places if rows]) for piece in self.pieces]
        names = [name for name in each[0] if all(name in counts for counts in each)]
        return {name: [own[name] if piece.weight else 0 for own, piece in zip(each, self.pieces)] for name in names}


def _counts(piece: Piece, rows: Sequence[Any]) -> dict[str, int]:
    counts = {"rows": len(piece.places)}
    for key, value in piece.inputs.items() if isinstance(piece.inputs, Mapping) else ():
        if torch.is_tensor(value) and 0 < value.ndim < 3 and key.endswith(("labels", "mask")):
            marked = value != (IGNORED if key.endswith("labels") else 0)
            counts[key] = int(marked.sum())
            shifted = marked[:, 1:] if value.ndim > 1 else marked
            counts["tokens" if key == "labels" else f"shifted {key}"] = int(shifted.sum())
            counts["positions"] = value.numel()
            if len(value) == 2 * len(piece.places):  # the chosen answers, then the rejected ones
                chosen, rejected = (int(half.sum()) for half in shifted.chunk(2))
                counts.update({f"chosen {key}": chosen, f"rejected {key}": rejected})
    for row in (row for row in rows if isinstance(row, Mapping)):
        for key, value in row.items():
            if key.endswith("_labels") and isinstance(value, list):
                counts[key] = counts.get(key, 0) + len(value) - value.count(IGNORED)
    return counts
