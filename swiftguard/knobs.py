"""The settings that a search may change. Each field of `Settings` is one row of the table `KNOBS`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any


class Tier(IntEnum):
    SAME_RESULT = 1
    SLOW = 2
    CHANGES_DATA = 3


@dataclass(frozen=True)
class Knob:
    name: str
    place: int  # in the order of the search, within its tier
    tier: Tier = Tier.SAME_RESULT
    needs_restart: bool = False  # False: the probe can turn it within a launch
    survives_resume: bool = False
    changes_memory_model: bool = True  # measurements at two of its values are never pooled


def knob(default: Any, **facts: Any) -> Any:
    return field(default=default, metadata=facts)


@dataclass(frozen=True)
class Settings:
    """The knobs. Their names are those of the recipe and of `--keep`."""

    batch_size: int = knob(1, place=30, survives_resume=True, changes_memory_model=False)
    grad_accum: int = knob(1, place=31, survives_resume=True, changes_memory_model=False)
    eval_batch_size: int = knob(1, place=10, survives_resume=True, changes_memory_model=False)
    # None: unlimited, or the model's own maximum
    max_length: int | None = knob(
        None, place=30, tier=Tier.CHANGES_DATA, needs_restart=True, changes_memory_model=False
    )
    # None: the model family's default
    max_pixels: int | None = knob(
        None, place=10, tier=Tier.CHANGES_DATA, needs_restart=True, changes_memory_model=False
    )
    checkpointing: bool = knob(False, place=60, survives_resume=True)
    zero_stage: int = knob(0, place=80, needs_restart=True)
    offload: bool = knob(False, place=20, tier=Tier.SLOW, needs_restart=True)
    expandable_segments: bool = knob(
        False, place=20, needs_restart=True, survives_resume=True, changes_memory_model=False
    )
    vision_checkpointing: bool | None = knob(None, place=61, survives_resume=True)  # None: no vision tower is trained

    @property
    def rows_per_step(self) -> int:
        """Rows that one rank takes for an optimizer step."""
        return self.batch_size * self.grad_accum

    @property
    def zero(self) -> tuple[int, bool]:
        """Where weights, gradients and optimizer state are kept."""
        return self.zero_stage, self.offload

    @property
    def data_limits(self) -> tuple[int | None, int | None]:
        """The knobs that change the data."""
        return self.max_length, self.max_pixels

    @property
    def split(self) -> tuple[int, int]:
        """How the rows of a step are divided."""
        return self.batch_size, self.grad_accum

    def with_batch(self, batch_size: int) -> Settings:
        """The only way in which the micro-batch changes, so that the rows of a step cannot."""
        grad_accum, remainder = divmod(self.rows_per_step, batch_size)
        if remainder:
            raise ValueError(f"{batch_size} does not divide {self.rows_per_step}")
        return replace(self, batch_size=batch_size, grad_accum=grad_accum)

    def with_allocator_of(self, other: Settings) -> Settings:
        return replace(self, expandable_segments=other.expandable_segments)

    def trains_like(self, other: Settings) -> bool:
        """Equal but for the allocator, which changes no argument and no result."""
        return self.with_allocator_of(other) == other

    def changes_from(self, original: Settings) -> dict[str, tuple[Any, Any]]:
        pairs = {name: (getattr(original, name), value) for name, value in vars(self).items()}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


_ROWS = [Knob(row.name, **row.metadata) for row in fields(Settings)]
KNOBS: Mapping[str, Knob] = {row.name: row for row in sorted(_ROWS, key=lambda row: (row.tier, row.place))}
