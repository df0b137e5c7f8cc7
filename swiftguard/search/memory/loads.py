"""How heavy a batch is, and what limits on length and pixels make of its rows."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from swiftguard.probe.protocol import Batch, Row, Survey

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

    def within(self, other: BatchCost) -> bool:
        return all(mine <= theirs for mine, theirs in zip(self, other, strict=True))


def cost_of(batch: Batch, survey: Survey) -> BatchCost:
    longest = max(row.length for row in batch)
    sequences = sum(row.sequences for row in batch)
    if survey.padded:
        tokens, attention = sequences * longest, sequences * longest**2
    else:
        tokens = sum(row.sequences * row.length for row in batch)
        attention = sum(row.sequences * row.length**2 for row in batch)
    if survey.logits == "all":
        logits = tokens
    elif survey.logits == "supervised" and (sequences == 1 or not survey.padded):
        logits = sum(row.sequences * row.supervised for row in batch)
    else:
        logits = sequences * (longest - min(row.prompt for row in batch)) if survey.padded else tokens
    images = [area for row in batch for area in row.images * row.sequences]
    vision = sum(images), sum(area * area for area in images)
    return BatchCost(tokens, attention, logits, *vision, longest, max(images, default=0), not batch[0].opens_step)


def pixels_per_token(survey: Survey) -> int:
    return survey.pixels_per_token or _DEFAULT_PIXELS_PER_TOKEN


def scaled(row: Row, cap: int | None, survey: Survey) -> Row:
    if cap is None or not row.images or max(row.images) <= cap:
        return row
    images = tuple(min(area, cap) for area in row.images)
    saved = (sum(row.images) - sum(images)) // survey.pixels_per_token if survey.pixels_per_token else 0
    return replace(row, images=images, length=max(1, row.length - saved), prompt=max(0, row.prompt - saved))


def cut(row: Row, length: int | None, *, keep_head: bool = False) -> Row:
    """A row with images stays whole: its placeholder tokens cannot be cut."""
    if length is None or row.length <= length or row.images:
        return row
    prompt = min(row.prompt, length) if keep_head else max(0, row.prompt - (row.length - length))
    return replace(row, length=length, prompt=prompt, supervised=min(row.supervised, length - prompt))


def upper_bound(rows: list[Row], size: int, survey: Survey) -> tuple[Batch, ...]:
    """Batches of `size` that are at least as heavy as any that these rows can form."""

    def top(ranked: list[Row]) -> list[Row]:
        return [row for row in ranked[:size] for _ in range(min(row.count, size))][:size]

    longest = top(sorted(rows, key=lambda row: -row.length))
    batches = [longest]
    if survey.logits != "all":
        by_answer = top(sorted(rows, key=lambda row: -row.supervised))
        # One short prompt makes every row of a padded batch keep its logits.
        earliest = min(rows, key=lambda row: row.prompt)
        mixed = survey.padded and len(longest) > 1
        batches.append([longest[0], earliest, *longest[1:-1]] if mixed else by_answer)
    if any(row.images for row in rows):
        batches.append(top(sorted(rows, key=lambda row: -sum(row.images))))
    return undominated([tuple(batch) for batch in batches], survey)


def undominated(batches: list[Batch], survey: Survey) -> tuple[Batch, ...]:
    by_cost = {cost_of(batch, survey): batch for batch in batches}
    heaviest = [cost for cost in by_cost if not any(cost != other and cost.within(other) for other in by_cost)]
    return tuple(by_cost[cost] for cost in sorted(heaviest, key=lambda cost: -(cost.tokens + cost.logits)))
