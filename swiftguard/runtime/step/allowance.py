"""How much one piece may hold, and grouping rows into the pieces that take the least time."""

from __future__ import annotations

from operator import le
from typing import Any, Callable, Mapping, Sequence

import torch

from ..shared.cost import BatchCost, Collation, collation_under, cost_of, piece_cost
from ..shared.plan import Budget, Plan
from ..shared.protocol import Row

_MOST_PADDED = 6  # times its tokens: a packed piece has its padding before and after the layers
_EVEN_ENOUGH = 1.02


class Allowance:
    def __init__(self, plan: Plan, typed: Collation) -> None:
        self._budget = plan.budget or Budget()
        self._tokens = plan.tokens
        self._typed = typed
        self._collation = collation_under(plan, typed)
        self._packs = plan.packing and typed.padded
        self._plan = plan
        # What was measured then is a smaller batch, whose rows come in their order.
        self._is_by_rows = plan.tokens is None and not self._budget.costs

    def surely_fits(self, inputs: Any, rows: int) -> bool:
        """From the shapes of a collated batch alone, which needs no wait for the device."""
        if (self._tokens is None and not self._budget.costs) or not isinstance(inputs, Mapping):
            return rows <= (self._budget.rows or rows) and self._tokens is None
        tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
        ids = [value for name, value in tensors.items() if name.endswith("input_ids")]
        pixels = sum(value.numel() // 3 for name, value in tensors.items() if "pixel_values" in name)
        # A pair's prompt may be held once, and run twice.
        tokens = sum(value.numel() for value in ids) * (2 if len(ids) > 2 else 1) or rows
        longest = sum(value.shape[-1] for value in ids)
        return self._allows(BatchCost(tokens, tokens * longest, tokens, pixels, pixels**2), rows)

    def fits(self, rows: Sequence[Row]) -> bool:
        if len(rows) == 1:
            return True
        cost = piece_cost(tuple(rows), self._plan, self._typed)
        if self._packs and cost_of(tuple(rows), self._typed).tokens > _MOST_PADDED * cost.tokens:
            return False
        return self._allows(cost, len(rows))

    def groups(self, rows: Sequence[Row]) -> list[list[int]]:
        """The longest row is in the first."""
        if not self._packs or (self._is_by_rows and self._budget.rows):
            return self.by_length(rows)
        rows = sorted(rows, key=lambda row: -row.length)
        best = _first_fit(rows, lambda group, _: self.fits(group))
        # The least limit on the tokens that needs no more pieces fills them evenly.
        low = sum(map(tokens_of, rows)) / len(best)
        high = float(max(sum(map(tokens_of, group)) for group in best))
        while high > low * _EVEN_ENOUGH:
            limit = (low + high) / 2
            found = _first_fit(rows, lambda group, tokens: tokens <= limit and self.fits(group))  # noqa: B023
            if len(found) <= len(best):
                best = found
                high = limit
            else:
                low = limit
        return [[row.index for row in group] for group in best]

    def by_length(self, rows: Sequence[Row]) -> list[list[int]]:
        """Of like length, longest first, with the least padding and overhead in all."""
        if self._is_by_rows and self._budget.rows:
            return self.evenly(rows, self._budget.rows)
        rows = sorted(rows, key=lambda row: -row.length)
        best: dict[int, tuple[int, list[list[Row]]]] = {len(rows): (0, [])}  # for the rows from there on
        end = len(rows)
        for start in reversed(range(len(rows))):
            while not self.fits(rows[start:end]):
                end -= 1
            each = tokens_of(rows[start]) * self._collation.padded
            cost, stop = min((each * (stop - start) + best[stop][0], -stop) for stop in range(start + 1, end + 1))
            best[start] = cost + self._budget.overhead, [rows[start:-stop], *best[-stop][1]]
        return [[row.index for row in group] for group in best[0][1]]

    def by_count(self, rows: Sequence[Row]) -> list[list[int]]:
        """With as many rows in each as fit in all."""
        by_index = {row.index: row for row in rows}
        ways = (self.evenly(rows, size) for size in range(len(rows), 0, -1))
        return next(way for way in ways if all(self.fits([by_index[at] for at in group]) for group in way))

    def evenly(self, rows: Sequence[Row], size: int) -> list[list[int]]:
        places = [row.index for row in (rows if self._is_by_rows else sorted(rows, key=lambda row: -row.length))]
        return [places[start : start + size] for start in range(0, len(places), size)]

    def _allows(self, cost: BatchCost, rows: int) -> bool:
        is_known = not self._budget.costs or any(all(map(le, cost.drivers, most)) for most in self._budget.costs)
        is_small = cost.tokens <= self._tokens if self._tokens is not None else True
        return is_small and rows <= (self._budget.rows or rows) and is_known


def tokens_of(row: Row) -> int:
    return row.length * row.sequences


def _first_fit(rows: Sequence[Row], fits: Callable[[list[Row], int], bool]) -> list[list[Row]]:
    """`fits` gets some rows and their tokens. Sorted rows stay among their like, which saves padding."""
    groups: list[list[Row]] = []
    sizes: list[int] = []
    for row in rows:
        places = (at for at, group in enumerate(groups) if fits([*group, row], sizes[at] + tokens_of(row)))
        place = next(places, len(groups))
        if place == len(groups):
            groups.append([])
            sizes.append(0)
        groups[place].append(row)
        sizes[place] += tokens_of(row)
    return groups
