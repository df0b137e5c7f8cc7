"""The numbers that a pass leaves behind, such as metrics and counters, and merging those of a batch's pieces.

Nothing is known of them by name. The check sees what the typed batch leaves, and finds the rule by which the pieces'
numbers give the same: as they are, a mean over rows or some kind of token, a sum, the most or the least.
"""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from ..redo.reach import GENERATORS, SEQUENCES, Path, Reach, assign, entries

KEPT = "as they are"
_PADDED = "with the padding that pieces leave out"
MOST_ELEMENTS = 4096  # a larger tensor is no metric, and is only compared
_MOST_LISTED = 16  # numbers in a list that changes otherwise than by growing
_CLOCK = "timers?|timings?|stopwatch|elapsed|seconds"
_OF_THE_MACHINE = re.compile(
    rf"(?i)(?!.*(loss|acc|bank))(.*[^a-z])?({_CLOCK}|(run)?time(stamp)?|per_sec\w*|speed|mem(ory)?|vram)(?![a-z])"
)
# Fewer words, and only at the name's end, since a `time_embedding` or a `memory` may hold what is learnt.
_HOLDS_TIMES = re.compile(rf"(?i)(.*[^a-z])?({_CLOCK})")
_LEAVES = (torch.Tensor, np.ndarray, *SEQUENCES, tuple, set, *GENERATORS)


def is_the_trainings(name: Any, holder: Any = "") -> bool:
    """Times and sizes in memory differ from run to run anyway."""
    return not (_OF_THE_MACHINE.match(str(name)) or _HOLDS_TIMES.fullmatch(str(holder)))


def numbers_in(value: Any) -> list[float]:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        is_small = int(np.prod(value.shape)) <= MOST_ELEMENTS and str(value.dtype)[:1] in "tfiu"
        return list(map(float, value.reshape(-1).tolist())) if is_small else []
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if is_the_trainings(key)]
    if isinstance(value, (*SEQUENCES, tuple)):
        return [number for item in value for number in numbers_in(item)]
    return [float(value)] if isinstance(value, (int, float, np.number)) and not isinstance(value, bool) else []


def _rebuilt(value: Any, numbers: Iterator[float]) -> Any:
    """`value` with these in the place of its own numbers."""
    count = len(numbers_in(value))
    if not count:
        return value
    if isinstance(value, Mapping):
        return {key: _rebuilt(own, numbers) if is_the_trainings(key) else own for key, own in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_rebuilt(item, numbers) for item in value)
    own = np.array([next(numbers) for _ in range(count)])
    if torch.is_tensor(value):
        return value.new_tensor(own if value.is_floating_point() else own.round()).view(value.shape)
    own = own.round() if np.asarray(value).dtype.kind in "iu" else own
    return own.reshape(value.shape).astype(value.dtype) if isinstance(value, np.ndarray) else type(value)(own[0])


class Entry(NamedTuple):
    holder: Any
    value: Any
    length: int  # of a sequence
    copy: Any  # what may change in place


def _is_a_small_array(value: Any) -> bool:
    return type(value) in (torch.Tensor, np.ndarray) and np.prod(value.shape) <= MOST_ELEMENTS


def read(reach: Reach) -> dict[Path, Entry]:
    found = {}
    for path, holder in reach:
        own = {} if isinstance(holder, _LEAVES) else entries(holder)
        for key, value in list(own.items()) if len(own) <= reach.most_keyed else ():
            if isinstance(value, (int, float, np.number)):
                found[(*path, key)] = Entry(holder, value, 0, value)
            elif isinstance(value, SEQUENCES):
                is_copied = len(value) <= _MOST_LISTED or isinstance(value, collections.deque)
                found[(*path, key)] = Entry(holder, value, len(value), list(value) if is_copied else None)
            elif _is_a_small_array(value) and id(value) not in reach.apart:
                copy = value.detach().clone() if torch.is_tensor(value) else value.copy()
                found[(*path, key)] = Entry(holder, value, 0, copy)
    return found


@dataclass
class Change:
    """Of one number, vector or list."""

    start: Any  # None for a list that has grown
    values: list[Any]  # after each piece, or what each has added to the list
    counts: Mapping[str, Sequence[int]]  # of each piece, in all that a mean may be over
    padding: float = 1.0  # the batch's positions, in those of its pieces
    earlier: Any = 0  # of a new copy of a running total: what that was before the batch

    def under(self, rule: str) -> Any:
        """By how much it has changed, or what the list has gained. None if the rule cannot apply."""
        is_list = self.start is None
        if rule == KEPT:
            return np.concatenate(self.values) if is_list else self.values[-1] - self.start
        if rule == _PADDED:
            return None if is_list else (self.values[-1] - self.start - self.earlier) * self.padding + self.earlier
        how, _, over = rule.partition(" over ")
        if len({len(value) for value in self.values}) > 1 or (over and not any(self.counts.get(over, ()))):
            return None
        values = self._each(how)
        if over:
            shares = np.array(self.counts[over]) / sum(self.counts[over])
            return shares[shares > 0] @ values[shares > 0]
        return {"sum": values.sum(0), "most": values.max(0), "least": values.min(0), "last": values[-1]}[how]

    def is_a_ratio_under(self, rule: str) -> bool:
        """Whether each piece's value is a whole number over that rule's count, as an accuracy is."""
        how, _, over = rule.partition(" over ")
        if not over or self.under(rule) is None:
            return False
        hits = np.nan_to_num(self._each(how)) * np.array(self.counts[over])[:, None]
        return bool(np.allclose(hits, hits.round(), rtol=1e-6, atol=1e-4))

    def _each(self, how: str) -> Any:
        values = np.stack(self.values) - (0 if self.start is None else self.start)
        return np.diff(values, axis=0, prepend=0) if how == "added" else values

    def rules(self, usual: str) -> list[str]:
        """The likeliest first."""
        overs = dict.fromkeys(name for name in (usual, "tokens", "rows", *self.counts) if name in self.counts)
        hows = ("mean",) if self.start is None else ("added", "mean")
        return [
            KEPT,
            *(f"{how} over {over}" for over in overs for how in hows),
            _PADDED,
            "sum",
            "most",
            "least",
            "last",
        ]


class Account:
    """What one batch does to the numbers, piece by piece."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._readings = [read(reach)]
        self._gains: list[dict[Path, list[Any]]] = []

    def note_a_piece(self) -> None:
        before = self._readings[-1]
        self._readings.append(read(self._reach))
        gains = ((path, _gained(before.get(path), entry)) for path, entry in self._readings[-1].items())
        self._gains.append({path: items for path, items in gains if items is not None})

    def changes(self, counts: Mapping[str, Sequence[int]], padding: float) -> dict[Path, Change]:
        found = {}
        for path, last in self._readings[-1].items():
            first = self._readings[0].get(path)
            if first and first.copy is last.copy and first.length == last.length:
                continue
            change = self._growth(path) or self._other_change(path)
            if change:
                found[path] = Change(*change, counts, padding)
        totals = [own for path, own in found.items() if path in self._readings[0] and own.start is not None]
        for own in (own for path, own in found.items() if path not in self._readings[0]):
            own.earlier = next((total.start for total in totals if _are_equal(total.values, own.values)), 0)
        return found

    def _growth(self, path: Path) -> tuple[Any, list[Any]] | None:
        if not all(path in gains or path not in reading for gains, reading in zip(self._gains, self._readings[1:])):
            return None
        values = [np.array(numbers_in(gains.get(path, []))) for gains in self._gains]
        return (None, values) if any(map(len, values)) else None

    def _other_change(self, path: Path) -> tuple[Any, list[Any]] | None:
        found = [np.array(numbers_in(own[path].copy if path in own else None)) for own in self._readings]
        last = found[-1]
        if not len(last) or any(len(own) not in (0, len(last)) for own in found):
            return None  # what takes the batch's shape is a cache
        start, *values = (own if len(own) else np.zeros_like(last) for own in found)
        is_changed = any(not np.array_equal(start, own, equal_nan=True) for own in values)
        return (start, values) if is_changed else None

    def settle(self, path: Path, change: Change, merged: Any) -> None:
        """Leaves it as if the batch had run whole."""
        entry = self._readings[-1][path]
        if change.start is not None:
            assign(entry.holder, path[-1], _rebuilt(entry.value, iter(change.start + merged)))
            return
        items = _rebuilt(self._gains[-1][path], iter(merged))
        first = self._readings[0].get(path)
        if isinstance(entry.value, list):
            entry.value[first.length if first else 0 :] = items
        else:
            entry.value.clear()
            entry.value.extend([*(first.copy if first else ()), *items])


def _are_equal(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return all(map(np.array_equal, ours, theirs))


def _gained(before: Entry | None, after: Entry) -> list[Any] | None:
    """What was appended to a sequence. None for anything else."""
    if not isinstance(after.value, SEQUENCES) or (before and before.value is not after.value):
        return None
    if isinstance(after.value, list):
        return after.value[before.length if before else 0 :]
    kept = before.copy if before else []
    lost = next(at for at in range(len(kept) + 1) if all(a is b for a, b in zip(kept[at:], after.copy)))
    return list(after.copy[len(kept) - lost :])
