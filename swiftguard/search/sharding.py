"""What another ZeRO stage, streaming or offload would do to the parts that were measured under one."""

from __future__ import annotations

from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Parts


def model_state(parts: Parts, measured: Settings, sharding: Settings, ranks: int) -> int:
    """The optimizer state, gradients and weights that one device would keep."""

    def kept(of: Settings) -> list[float]:
        if of.streamed_layers:  # at best
            return [1, 1, 0]
        if of.offload:
            return [0, 0, of.zero_stage != 3]
        return [1 / ranks if of.zero_stage >= stage else 1 for stage in (1, 2, 3)]

    shares = zip((parts.optimizer, parts.gradients, parts.weights), kept(measured), kept(sharding), strict=True)
    return round(sum(size * new / old if old else size for size, old, new in shares))


def sharding_gain(parts: Parts, measured: Settings, sharding: Settings, ranks: int) -> int:
    """The most that it can save."""
    leaves_ddp = measured.zero_stage == 0 and sharding.zero_stage > 0 and ranks > 1
    second_copy = parts.gradients if leaves_ddp else 0  # which DDP holds
    return model_state(parts, measured, measured, ranks) - model_state(parts, measured, sharding, ranks) + second_copy
