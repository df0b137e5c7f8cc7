"""The settings that a search may try, in the order in which it prefers them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile

from swiftguard.core import Job, Policy, Trial
from swiftguard.runtime.shared.cost import divisors, eval_sizes
from swiftguard.runtime.shared.knobs import KNOBS, SCALING_KNOBS, Settings

Found = Trial | Settings | None  # the trial to run next, the settings that were settled on, or nothing

# A switch is a knob that is off by default and needs no rule of its own. They are turned on one on top of the other.
SWITCHES = [
    name
    for name, knob in KNOBS.items()
    if (knob.on or getattr(Settings, name) is False)
    and name not in ("expandable_segments", "streamed_layers", "offload")
]
_BEFORE_SHARDING = [name for name in takewhile(lambda name: name != "zero_stage", KNOBS) if name in SWITCHES]
_SETUP_SWITCHES = [name for name in SWITCHES if KNOBS[name].needs_restart or name not in _BEFORE_SHARDING]


@dataclass(frozen=True)
class Candidates:
    job: Job
    policy: Policy
    frozen: frozenset[str] = frozenset()  # knobs that did not apply, or that a checkpoint would not survive
    _chains: dict[Settings, list[list[Settings]]] = field(default_factory=dict, init=False)

    def allows(self, *knobs: str) -> bool:
        if self.policy.max_data_loss == 0 and any(knob in SCALING_KNOBS for knob in knobs):
            return False
        return not any(knob in self.job.fixed or knob in self.policy.keep or knob in self.frozen for knob in knobs)

    def batch_sizes(self, base: Settings, *, upward: bool = False) -> list[int]:
        if not self.allows("batch_size", "grad_accum"):
            return [base.batch_size]
        upward &= not self.job.why_flags_differ  # pieces can stand in for a smaller batch only
        return [
            size
            for size in divisors(base.rows_per_step)
            if size == base.batch_size or (self.job.batch_divides or size) % size == 0
            if size == base.batch_size or upward or size < base.batch_size
        ]

    def eval_batch_sizes(self, base: Settings) -> list[int]:
        original = base.eval_batch_size
        if not self.allows("eval_batch_size"):
            return [original]
        return eval_sizes(original)

    def chains(self, base: Settings) -> list[list[Settings]]:
        """The micro-batches, with one more switch on each time, until one needs a restart. Memory falls along each."""
        if base not in self._chains:
            self._chains[base] = [[v.with_batch(size) for size in self._sizes(v)] for v in self._variants(base)]
        return list(self._chains[base])

    def options(self, base: Settings, *, upward: bool = False) -> list[Settings]:
        """All that need no restart, the leanest last. With `upward`, larger batches and no checkpointing too."""
        setups = [own for own in self.setups(base) if not any(KNOBS[n].needs_restart for n in own.changes_from(base))]
        options = [settings for setup in setups for chain in self.chains(setup) for settings in chain]
        variants = [base, base.with_switch("checkpointing", False)] if self.allows("checkpointing") else [base]
        larger = [own.with_batch(size) for own in variants if upward for size in self.batch_sizes(own, upward=True)]
        return list(dict.fromkeys([options[0], *(own for own in larger if own not in options), *options]))

    def _sizes(self, variant: Settings) -> list[int]:
        """FSDP that begins to accumulate would begin to keep whole gradients, and memory would rise."""
        would_rise = variant.grad_accum == 1 and self._switched_on(variant, "gradient_sync") != variant
        return [variant.batch_size] if would_rise else self.batch_sizes(variant)

    def _variants(self, base: Settings) -> list[Settings]:
        variants = [base]
        for name in _BEFORE_SHARDING:
            if (switched := self._switched_on(variants[-1], name)) != variants[-1]:
                if KNOBS[name].needs_restart:
                    break
                variants.append(switched)
        return variants

    def leanest(self, base: Settings) -> Settings:
        """The least memory that `base` can take without another setup or any loss of data."""
        return replace(self.chains(base)[-1][-1], eval_batch_size=self.eval_batch_sizes(base)[-1])

    def setups(self, base: Settings) -> list[Settings]:
        """`base`, then what the lossless knobs that are in no chain make of it, in their order."""
        setups, reached = [], set()
        for name in KNOBS:
            reached.add(name)
            base = self._set_up(base, name) if name in _SETUP_SWITCHES else base
            setups += [setup for setup in self._sharded(base) if setup.changes_from(base).keys() <= reached]
        return list(dict.fromkeys(setups))

    def shardings(self, base: Settings) -> list[Settings]:
        """The setups that have every switch on. Only these may lose data, or show that nothing fits."""
        return self._sharded(reduce(self._set_up, _SETUP_SWITCHES, base))

    def _set_up(self, base: Settings, name: str) -> Settings:
        """A slow saver comes on top of all others, and moves only what checkpointing keeps."""
        if not KNOBS[name].is_saver:
            return self._switched_on(base, name)
        others = self.chains(base)[-1][0]
        return self._switched_on(others, name) if others.checkpointing and self.allows(name) else base

    def _switched_on(self, base: Settings, name: str) -> Settings:
        switched = base.switched_on(name)
        return switched if base.has(name) and self.allows(*switched.changes_from(base)) else base

    def _sharded(self, base: Settings) -> list[Settings]:
        """`base`, then the higher ZeRO stages or tensor-parallel sizes, then streaming, then offload."""
        if base.streamed_layers:  # which goes with none of the others
            return [base]
        resident = base.with_values_of(self.job.settings, ["teacher_offload"])  # a teacher's layers are streamed too
        may_stream = not base.zero_stage and self.allows("streamed_layers")
        streamed = [resident.switched_on("streamed_layers")] if may_stream else []
        stages = [stage for stage in self.job.zero_stages if stage > base.zero_stage and self.allows("zero_stage")]
        # One rank gains nothing from a higher stage, but needs one to offload.
        stage_is_free = "zero_stage" not in (*self.policy.keep, *self.frozen)
        sharded = [replace(base, zero_stage=stage) for stage in sorted(stages)]
        sizes = self.job.tensor_parallel_sizes if self.allows("tensor_parallel", "grad_accum") else ()
        split = [base.with_tensor_parallel(size) for size in sizes if _is_wider(size, base)]
        offloaded = [
            replace(settings, zero_stage=stage, offload=True)
            for settings in (base, *split)
            for stage in sorted(self.job.offload_stages)
            if stage == base.zero_stage or (stage > base.zero_stage and stage_is_free)
            if base.offload or self.allows("offload")
        ]
        return list(dict.fromkeys([base, *sharded, *split, *streamed, *offloaded]))

    def caps(self, knob: str, above: int) -> range:
        """The values of a data knob, from its floor up to just under `above`."""
        pixels, frames = self.job.pixel_control, self.job.frame_control
        if not self.allows(knob):
            return range(0)
        if knob == "max_pixels":
            step = pixels.step if pixels else 28 * 28
            return range(max(1, -(-self.policy.min_pixels // step)) * step, above, step)
        if knob == "max_frames":
            return range(frames.least, above, frames.step) if frames else range(0)
        return range(self.policy.min_length, above)


def _is_wider(size: int, base: Settings) -> bool:
    return size != base.tensor_parallel and size % (base.tensor_parallel or 1) == 0
