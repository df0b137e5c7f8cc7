"""Collating rows without changing them."""

from __future__ import annotations

import collections
import copy
from typing import Any, Callable, Mapping, Sequence

Collate = Callable[[list], Any]  # type: ignore[type-arg]


def copied(row: Any) -> Any:
    """Collators change the rows that they are given, and their lists."""
    if isinstance(row, list):
        return list(map(copied, row)) if row and isinstance(row[0], Mapping) else list(row)
    row = copy.copy(row)
    if isinstance(row, (dict, collections.UserDict)):
        row.update({key: list(value) for key, value in row.items() if type(value) is list})
    return row


def collated(collate: Collate, rows: Sequence[Any]) -> Any:
    return collate(list(map(copied, rows)))
