"""The settings that a search may try, in the order in which it prefers them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import isqrt

from swiftguard.core import Job, Policy, Trial
from swiftguard.knobs import Settings

Found = Trial | Settings | None  # the trial to run next, the settings that were settled on, or nothing


def divisors(number: int) -> list[int]:
    """Largest first."""
    low = [candidate for candidate in range(1, isqrt(number) + 1) if number % candidate == 0]
    return sorted({*low, *(number // candidate for candidate in low)}, reverse=True)


def with_checkpointing(settings: Settings, enabled: bool) -> Settings:
    vision = None if settings.vision_checkpointing is None else enabled
    return replace(settings, checkpointing=enabled, vision_checkpointing=vision)


@dataclass(frozen=True)
class Candidates:
    job: Job
    policy: Policy
    frozen: frozenset[str] = frozenset()  # knobs that did not apply, or that a checkpoint would not survive

    def allows(self, *knobs: str) -> bool:
        return not any(knob in self.job.fixed or knob in self.policy.keep or knob in self.frozen for knob in knobs)

    def batch_sizes(self, base: Settings, *, upward: bool = False) -> list[int]:
        if not self.allows("batch_size", "grad_accum"):
            return [base.batch_size]
        return [
            size
            for size in divisors(base.rows_per_step)
            if size == base.batch_size or (size % self.job.batch_multiple == 0 and (upward or size < base.batch_size))
        ]

    def eval_batch_sizes(self, base: Settings) -> list[int]:
        original = base.eval_batch_size
        if not self.allows("eval_batch_size"):
            return [original]
        smaller = {*divisors(original), *(original >> shift for shift in range(original.bit_length()))}
        return sorted({original} | {size for size in smaller if size % self.job.eval_batch_multiple == 0}, reverse=True)

    def chains(self, base: Settings) -> list[list[Settings]]:
        """The micro-batches without and then with checkpointing. Along a chain, memory only falls."""
        variants = [base]
        checkpointed = with_checkpointing(base, True)
        if self.allows(*checkpointed.changes_from(base)) and checkpointed != base:
            variants.append(checkpointed)
        return [[variant.with_batch(size) for size in self.batch_sizes(base)] for variant in variants]

    def leanest(self, base: Settings) -> Settings:
        """The least memory that `base` can take without another launch or any loss of data."""
        return replace(self.chains(base)[-1][-1], eval_batch_size=self.eval_batch_sizes(base)[-1])

    def shardings(self, base: Settings) -> list[Settings]:
        """`base`, then the higher ZeRO stages, then offload."""
        stages = [stage for stage in self.job.zero_stages if stage > base.zero_stage and self.allows("zero_stage")]
        # One rank gains nothing from a higher stage, but needs one to offload.
        stage_is_free = "zero_stage" not in (*self.policy.keep, *self.frozen)
        sharded = [replace(base, zero_stage=stage) for stage in sorted(stages)]
        offloaded = [
            replace(base, zero_stage=stage, offload=True)
            for stage in sorted(self.job.offload_stages)
            if stage == base.zero_stage or (stage > base.zero_stage and stage_is_free)
            if base.offload or self.allows("offload")
        ]
        return list(dict.fromkeys([base, *sharded, *offloaded]))

    def pixel_caps(self, above: int) -> range:
        """The limits from the floor up to just under `above`."""
        if not self.allows("max_pixels"):
            return range(0)
        step = self.job.pixel_control.step if self.job.pixel_control else 28 * 28
        return range(max(1, -(-self.policy.min_pixels // step)) * step, above, step)

    def lengths(self, above: int) -> range:
        return range(self.policy.min_length, above) if self.allows("max_length") else range(0)
