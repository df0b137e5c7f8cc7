"""The settings that a search may change."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class Settings:
    """The knobs. Their names are those of the recipe and of `--keep`."""

    batch_size: int = 1
    grad_accum: int = 1
    eval_batch_size: int = 1
    max_length: int | None = None  # None: unlimited, or the model's own maximum
    max_pixels: int | None = None  # None: the model family's default
    checkpointing: bool = False
    zero_stage: int = 0
    offload: bool = False
    expandable_segments: bool = False
    vision_checkpointing: bool | None = None  # None: no vision tower is trained

    @property
    def rows_per_step(self) -> int:
        """Rows that one rank takes for an optimizer step."""
        return self.batch_size * self.grad_accum

    @property
    def zero(self) -> tuple[int, bool]:
        """Where weights, gradients and optimizer state are kept."""
        return self.zero_stage, self.offload

    @property
    def caps(self) -> tuple[int | None, int | None]:
        """The knobs that change the data."""
        return self.max_length, self.max_pixels

    @property
    def split(self) -> tuple[int, int]:
        """How the window is divided."""
        return self.batch_size, self.grad_accum

    def with_batch(self, batch_size: int) -> Settings:
        """The only way in which the micro-batch changes, so that the window cannot."""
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
        pairs = {knob: (getattr(original, knob), getattr(self, knob)) for knob in KNOBS}
        return {knob: pair for knob, pair in pairs.items() if pair[0] != pair[1]}


KNOBS = tuple(knob.name for knob in fields(Settings))
