"""How much one piece may hold, and cutting rows into the pieces that take the least time."""

from __future__ import annotations

from operator import le
from typing import Any, Sequence

import torch

from ..cost import BatchCost, Collation, cost_of
from ..plan.meters import room
from ..protocol import Budget, Row

_RECOVERY, _LEAST_RECOVERY = 1.1, 64 << 20  # with this much more room than at the OOM, its limit no longer holds


class Allowance:
    """The rehearsal's budget, and a limit on tokens that each OOM lowers."""

    def __init__(self, budget: Budget | None, collation: Collation, device: Any) -> None:
        self._budget, self._collation, self._device = budget or Budget(), collation, device
        self.tokens: int | None = None
        self._room = 0

    def lower(self, failed: Sequence[Row]) -> None:
        self.tokens, self._room = cost_of(tuple(failed), self._collation).tokens // 2, room(self._device)

    def recover(self) -> None:
        if self.tokens is not None and room(self._device) > self._room * _RECOVERY + _LEAST_RECOVERY:
            self.tokens = None

    def surely_fits(self, inputs: Any, rows: int) -> bool:
        """From the shapes of a collated batch alone, which needs no wait for the device."""
        if self.tokens is None and not self._budget.costs:
            return rows <= (self._budget.rows or rows)
        tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
        ids = [value for name, value in tensors.items() if name.endswith("input_ids")]
        pixels = sum(value.numel() // 3 for name, value in tensors.items() if "pixel_values" in name)
        # A pair's prompt may be held once, and run twice.
        tokens = sum(value.numel() for value in ids) * (2 if len(ids) > 2 else 1) or rows
        longest = sum(value.shape[-1] for value in ids)
        return self._allows(BatchCost(tokens, tokens * longest, tokens, pixels, pixels**2), rows)

    def fits(self, rows: Sequence[Row]) -> bool:
        return len(rows) == 1 or self._allows(cost_of(tuple(rows), self._collation), len(rows))

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Of like length, longest first, with the least padding and overhead in all."""
        rows = sorted(rows, key=lambda row: -row.length)
        best: dict[int, tuple[int, list[list[Row]]]] = {len(rows): (0, [])}  # for the rows from there on
        end = len(rows)
        for start in reversed(range(len(rows))):
            while not self.fits(rows[start:end]):
                end -= 1
            each = rows[start].length * rows[start].sequences * self._collation.padded
            cost, stop = min((each * (stop - start) + best[stop][0], -stop) for stop in range(start + 1, end + 1))
            best[start] = cost + self._budget.overhead, [rows[start:-stop], *best[-stop][1]]
        return best[0][1]

    def _allows(self, cost: BatchCost, rows: int) -> bool:
        is_known = not self._budget.costs or any(all(map(le, cost.drivers, most)) for most in self._budget.costs)
        is_small = cost.tokens <= self.tokens if self.tokens is not None else True
        return is_small and rows <= (self._budget.rows or rows) and is_known
