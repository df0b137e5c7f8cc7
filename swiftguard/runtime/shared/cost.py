"""How heavy a batch is, which sizes it may have, and what limits on length, pixels and frames make of a row."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, isqrt
from typing import Any, NamedTuple, Protocol

from .plan import Plan
from .protocol import Batch, Row, Survey

_DEFAULT_PIXELS_PER_TOKEN = 28 * 28


class BatchCost(NamedTuple):
    tokens: int = 0  # padding included
    attention: int = 0  # pairs of tokens
    logits: int = 0  # positions that get logits
    pixels: int = 0
    vision_attention: int = 0  # pairs of pixels
    longest: int = 0
    largest_image: int = 0
    meets_gradients: int = 1  # 0 for the first batch of an optimizer step

    @property
    def drivers(self) -> tuple[int, ...]:
        """What memory grows with."""
        return self.tokens, self.attention, self.logits, self.pixels, self.vision_attention

    def within(self, other: BatchCost) -> bool:
        return all(mine <= theirs for mine, theirs in zip(self, other))


class Collation(Protocol):
    """How rows become a batch: see `Survey`."""

    @property
    def padded(self) -> bool: ...

    @property
    def logits(self) -> str: ...


class Collating(NamedTuple):
    padded: bool
    logits: str


def collation_under(plan: Plan, typed: Collation) -> Collating:
    return Collating(typed.padded and not plan.packing, typed.logits)


def positions(
    padded: bool, logits: str, sequences: Any, longest: Any, length: Any, supervised: Any, least_prompt: Any
) -> tuple[Any, Any]:
    """The tokens of a batch, and how many of them get logits. Given arrays, of many batches at once."""
    tokens = sequences * longest if padded else length
    tail = sequences * (longest - least_prompt) if padded and logits != "all" else tokens
    is_exact = (logits == "supervised") & ((sequences == 1) | (not padded))
    return tokens, tail + is_exact * (supervised - tail)


def cost_of(batch: Batch, survey: Collation) -> BatchCost:
    longest, sequences = max(row.length for row in batch), sum(row.sequences for row in batch)
    length = sum(row.sequences * row.length for row in batch)
    supervised, least_prompt = sum(row.sequences * row.supervised for row in batch), min(row.prompt for row in batch)
    tokens, logits = positions(survey.padded, survey.logits, sequences, longest, length, supervised, least_prompt)
    attention = tokens * longest if survey.padded else sum(row.sequences * row.length**2 for row in batch)
    images = [area for row in batch for area in row.images * row.sequences]
    vision = sum(images), sum(area * area for area in images)
    return BatchCost(tokens, attention, logits, *vision, longest, max(images, default=0), not batch[0].opens_step)


def piece_cost(rows: Batch, plan: Plan, typed: Collation) -> BatchCost:
    """A packed piece has its padding again at the output layer."""
    cost = cost_of(rows, collation_under(plan, typed))
    return cost if "chunked_loss" in plan.savers else cost._replace(logits=cost_of(rows, typed).logits)


def pixels_per_token(survey: Survey) -> int:
    return survey.pixels_per_token or _DEFAULT_PIXELS_PER_TOKEN


def scaled(row: Row, cap: int | None, survey: Survey) -> Row:
    if cap is None or not row.images or max(row.images) <= cap:
        return row
    images = tuple(min(area, cap) for area in row.images)
    saved = (sum(row.images) - sum(images)) // survey.pixels_per_token if survey.pixels_per_token else 0
    return replace(_shorter(row, saved), images=images)


def thinned(row: Row, cap: int | None, survey: Survey) -> Row:
    """With no more frames than that in each video."""
    if cap is None or all(frames <= cap for frames, _ in row.clips):
        return row
    start = len(row.images) - sum(entries for _, entries in row.clips)
    images, clips = row.images[:start], []
    for frames, entries in row.clips:
        own, share, start = row.images[start : start + entries], min(1, cap / frames), start + entries
        kept = own[: ceil(entries * share)] if entries > 1 else (round(own[0] * share),)
        images += kept
        clips.append((min(frames, cap), len(kept)))
    pixels = sum(row.images) - sum(images)
    saved = pixels // survey.pixels_per_token if survey.pixels_per_token else row.prompt * pixels // sum(row.images)
    return replace(_shorter(row, saved), images=images, clips=tuple(clips))


def _shorter(row: Row, saved: int) -> Row:
    return replace(row, length=max(1, row.length - saved), prompt=max(0, row.prompt - saved))


def cut(row: Row, length: int | None, *, keep_head: bool = False) -> Row:
    """A row with images stays whole: its placeholder tokens cannot be cut."""
    if length is None or row.length <= length or row.images:
        return row
    prompt = min(row.prompt, length) if keep_head else max(0, row.prompt - (row.length - length))
    return replace(row, length=length, prompt=prompt, supervised=min(row.supervised, length - prompt))


def divisors(number: int) -> list[int]:
    """Largest first."""
    low = [candidate for candidate in range(1, isqrt(number) + 1) if number % candidate == 0]
    return sorted({*low, *(number // candidate for candidate in low)}, reverse=True)


def eval_sizes(typed: int) -> list[int]:
    """Any size evaluates the same rows, so halves are offered beside divisors. Largest first."""
    return sorted({*divisors(typed), *(typed >> shift for shift in range(typed.bit_length()))}, reverse=True)
