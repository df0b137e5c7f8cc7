"""What vLLM's knobs cure. Its share is the one knob that a failure can call on in either direction."""

from __future__ import annotations

from swiftguard.core import Failure, Phase
from swiftguard.diagnose.places import Place, place_of
from swiftguard.runtime.shared.knobs import KNOBS, Settings

SHARES = tuple(twentieths / 20 for twentieths in range(19, 0, -1))


def may_cure(candidate: Settings, failed: Settings, failure: Failure) -> bool:
    """By vLLM's knobs alone."""
    syncs_in_parts = KNOBS["sync_in_parts"].is_leaner(candidate.sync_in_parts, failed.sync_in_parts)
    if syncs_in_parts and place_of(failure) is Place.WEIGHT_SYNC:
        return True
    share, before = candidate.vllm_memory, failed.vllm_memory
    if share is None or before is None:
        return False
    if not (failure.in_vllm or failure.phase is Phase.GENERATE):
        return failed.vllm_sleep == "off" and (share < before or candidate.vllm_sleep != "off")
    trainer_makes_way = KNOBS["vllm_sleep"].is_leaner(candidate.vllm_sleep, failed.vllm_sleep)
    if failure.vllm_lacks_cache:  # older versions count what the trainer holds against their share
        return share > before or (share == before and trainer_makes_way)
    if failure.vllm_lacks_its_share and failure.free is not None and failure.capacity:
        return trainer_makes_way or share < min(before, failure.free / failure.capacity)
    return trainer_makes_way or share < before
