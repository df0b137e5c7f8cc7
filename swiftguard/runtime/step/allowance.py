"""How much one piece may hold, and grouping rows into the pieces that take the least time."""

from __future__ import annotations

from operator import le
from typing import Any, Mapping, Sequence

import torch

from ..shared.cost import BatchCost, Collation, cost_of
from ..shared.plan import Budget, Plan
from ..shared.protocol import Row


class Allowance:
    def __init__(self, plan: Plan, collation: Collation) -> None:
        self._budget = plan.budget or Budget()
        self._tokens = plan.tokens
        self._collation = collation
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
        return len(rows) == 1 or self._allows(cost_of(tuple(rows), self._collation), len(rows))

    def groups(self, rows: Sequence[Row]) -> list[list[int]]:
        """Of like length, longest first, with the least padding and overhead in all."""
        if self._is_by_rows and self._budget.rows:
            return self.evenly(rows, self._budget.rows)
        rows = sorted(rows, key=lambda row: -row.length)
        best: dict[int, tuple[int, list[list[Row]]]] = {len(rows): (0, [])}  # for the rows from there on
        end = len(rows)
        for start in reversed(range(len(rows))):
            while not self.fits(rows[start:end]):
                end -= 1
            each = rows[start].length * rows[start].sequences * self._collation.padded
            cost, stop = min((each * (stop - start) + best[stop][0], -stop) for stop in range(start + 1, end + 1))
            best[start] = cost + self._budget.overhead, [rows[start:-stop], *best[-stop][1]]
        return [[row.index for row in group] for group in best[0][1]]

    def evenly(self, rows: Sequence[Row], size: int) -> list[list[int]]:
        places = [row.index for row in (rows if self._is_by_rows else sorted(rows, key=lambda row: -row.length))]
        return [places[start : start + size] for start in range(0, len(places), size)]

    def _allows(self, cost: BatchCost, rows: int) -> bool:
        is_known = not self._budget.costs or any(all(map(le, cost.drivers, most)) for most in self._budget.costs)
        is_small = cost.tokens <= self._tokens if self._tokens is not None else True
        return is_small and rows <= (self._budget.rows or rows) and is_known
