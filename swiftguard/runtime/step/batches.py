"""A batch as the trainer got it, and the two ways to make a smaller one from some of its rows.

Collating those rows again leaves out the padding that only the others need. Slicing the batch keeps its width, and so
also serves a collator that draws random numbers, a model that reads the width, and a rank that was sent no rows.
"""

from __future__ import annotations

import copy
import functools
import re
from typing import Any, Iterable, Mapping, Sequence

import torch

from ..collating import Collate, collated
from ..redo.reach import Reach
from ..redo.snapshot import rewinding
from ..shapes import is_encoded, shape_of
from ..shared.protocol import Row
from .keeping import Kept

_MEDIA = re.compile(r"pixel|image|video|audio")


class _Unsliceable(Exception):
    pass


class Batch:
    def __init__(self, inputs: Any, size: int, reach: Reach, kept: Iterable[Kept] = ()) -> None:
        """`size` is the most rows that it may have. Its own are among the `kept`. `reach` holds a collator's state."""
        self.inputs = copy.copy(inputs)  # the trainer takes keys out of its own
        self.size = size
        self._reach = reach
        self._kept = list(kept)

    @classmethod
    def of(cls, rows: Sequence[Any], collate: Collate, reach: Reach) -> Batch:
        with rewinding(reach) as before:
            batch = cls(collated(collate, rows), len(rows), reach)
            can_collate = _is_same(batch.inputs, collated(collate, rows)) and not before.has_drawn()
        vars(batch).update(given=(list(rows), collate), can_collate=can_collate)
        return batch

    @classmethod
    def joined(cls, batches: Sequence[Batch]) -> Batch:
        """All their rows, which were never collated together. It can only be run in pieces."""
        given = [batch.given for batch in batches if batch.given]
        rows = [row for own, _ in given for row in own]
        batch = cls(None, len(rows), batches[0]._reach)
        vars(batch).update(given=(rows, given[0][1]), can_collate=True)
        return batch

    def with_rows(self, rows: Sequence[Any]) -> Batch:
        assert self.given is not None
        return Batch.of(rows, self.given[1], self._reach)

    def part(self, places: Sequence[int]) -> Batch:
        """Some of its rows, as a batch that is just as wide."""
        part = Batch(self._sliced(places), len(places), self._reach)
        vars(part).update(given=self.given and ([self.rows[at] for at in places], self.given[1]))
        vars(part).update(can_collate=self.can_collate)
        return part

    @functools.cached_property
    def given(self) -> tuple[list[Any], Collate] | None:
        """Its rows, and their collator."""
        kept = next((kept for kept in self._kept if kept.belongs_to(self.inputs)), None)
        rows = kept.rows(self.inputs) if kept else []
        return (rows, kept.collate) if kept and rows else None

    @property
    def rows(self) -> list[Any]:
        """Empty if they are not known."""
        return self.given[0] if self.given else []

    @functools.cached_property
    def can_collate(self) -> bool:
        """Whether its rows are sure to give this very batch again."""
        if self.given is None:
            return False
        rows, collate = self.given
        with rewinding(self._reach) as before:
            return _is_same(self.inputs, collated(collate, rows)) and not before.has_drawn()

    @functools.cached_property
    def can_slice(self) -> bool:
        if not isinstance(self.inputs, Mapping) or not self.count:
            return False
        media = [key for key, value in self.inputs.items() if _MEDIA.search(key) and torch.is_tensor(value)]
        if media and is_encoded(self.inputs):  # one row may have two images, and the next none
            rows = self.rows or [None]
            if not all(isinstance(row, Mapping) and torch.is_tensor(row.get(key)) for row in rows for key in media):
                return False
        try:
            self._sliced([0])
        except _Unsliceable:
            return False
        return True

    @property
    def count(self) -> int:
        """Of its rows. 0 if unknown."""
        if self.rows:
            return len(self.rows)
        values = self.inputs.values() if isinstance(self.inputs, Mapping) else ()
        count = next((len(value) for value in values if torch.is_tensor(value) and value.ndim), 0)
        return count if count <= self.size else 0

    def shapes(self, patch: int, *, keeps_width: bool) -> list[Row]:
        """Empty if it cannot be cut that way."""
        if self._is_sliced(keeps_width):
            items = [self._sliced([place]) for place in range(self.count)] if self.can_slice else []
        elif all(map(is_encoded, self.rows)):
            items = self.rows
        else:
            assert self.given is not None
            rows, collate = self.given
            with rewinding(self._reach):
                items = [row if is_encoded(row) else collated(collate, [row]) for row in rows]
        return [shape_of(place, item, patch) for place, item in enumerate(items)]

    def cut(self, groups: Sequence[Sequence[int]], *, keeps_width: bool) -> list[Any]:
        if self._is_sliced(keeps_width):
            return list(map(self._sliced, groups))
        assert self.given is not None
        rows, collate = self.given
        with rewinding(self._reach):
            return [collated(collate, [rows[place] for place in group]) for group in groups]

    def _is_sliced(self, keeps_width: bool) -> bool:
        return keeps_width or not self.can_collate

    def _sliced(self, places: Sequence[int]) -> Any:
        return _sliced("", self.inputs, list(places), self.count)


def _sliced(name: str, value: Any, places: list[int], count: int) -> Any:
    if isinstance(value, Mapping):
        part: Any = copy.copy(value)
        part.update({key: _sliced(key, item, places, count) for key, item in value.items()})
        return part
    if isinstance(value, (list, tuple)):
        if len(value) != count:
            raise _Unsliceable
        return type(value)(value[place] for place in places)
    if not getattr(value, "ndim", 0):
        return value
    axis = int("position_ids" in name and value.ndim == 3)  # a vision model's have their three kinds first
    if value.shape[axis] != count:
        raise _Unsliceable
    return value[:, places] if axis else value[places]


def _is_same(first: Any, second: Any) -> bool:
    """In all their tensors, wherever those are."""
    if isinstance(first, Mapping):
        is_alike = isinstance(second, Mapping) and first.keys() == second.keys()
        return is_alike and all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)):
        return isinstance(second, (list, tuple)) and len(first) == len(second) and all(map(_is_same, first, second))
    if torch.is_tensor(first):
        return getattr(second, "shape", None) == first.shape and bool(first.cpu().equal(second.cpu().to(first.dtype)))
    return True
