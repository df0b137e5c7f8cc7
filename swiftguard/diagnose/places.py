"""What ran out of a device's memory. It is finer than the phase, and decides what can help."""

from __future__ import annotations

from enum import Enum

from swiftguard.core import Failure, Phase


class Place(Enum):
    """Each with the words for it."""

    WEIGHTS = "The model does not fit before training starts, so a smaller batch will not help"
    ACTIVATIONS = "The activations do not fit"
    TOWER = "The vision tower ran out of memory"
    LOGITS = "The logits (batch × length × vocabulary) do not fit"
    GRADIENTS = "The activations and gradients do not fit"
    OPTIMIZER = "The optimizer's state does not fit, so a smaller batch will not help"
    EVALUATION = "Evaluation ran out of memory"
    SAVE = "Gathering the state for a checkpoint ran out of memory, so a smaller batch will not help"
    GENERATION = "Generation ran out of memory"
    REWARD = "A reward model ran out of memory as it scored the completions"
    WEIGHT_SYNC = "The trainer ran out of memory as it gathered the weights for vLLM"
    COLOCATED_VLLM = "vLLM and training do not fit on the device together"
    VLLM_SERVER = "The vLLM server ran out of memory on its own devices"
    VLLM_CACHE = "vLLM has too little memory for its cache"
    UNKNOWN = "The device ran out of memory"


IN_A_STEP = (Place.ACTIVATIONS, Place.TOWER, Place.LOGITS, Place.GRADIENTS, Place.UNKNOWN)
_OF_PHASE = {
    Phase.LOAD: Place.WEIGHTS,
    Phase.FORWARD: Place.ACTIVATIONS,
    Phase.LOSS: Place.LOGITS,
    Phase.BACKWARD: Place.GRADIENTS,
    Phase.OPTIMIZER: Place.OPTIMIZER,
    Phase.EVAL: Place.EVALUATION,
    Phase.SAVE: Place.SAVE,
    Phase.GENERATE: Place.GENERATION,
    None: Place.UNKNOWN,
}


def is_in_tower(failure: Failure) -> bool:
    return failure.in_vision and failure.setup.medium != "audio"


def place_of(failure: Failure) -> Place:
    setup = failure.setup
    place = _OF_PHASE[failure.phase]
    if failure.vllm_lacks_cache:
        return Place.VLLM_CACHE
    if failure.in_vllm and "weight_sync" in setup.uses and "waking" not in setup.uses:
        return Place.WEIGHT_SYNC
    if "in_server" in setup.uses:
        return Place.VLLM_SERVER
    if failure.in_vllm:
        return Place.VLLM_SERVER if {"server_log", "vllm_server"} & set(setup.uses) else Place.COLOCATED_VLLM
    if "rewarding" in setup.uses:
        return Place.REWARD
    if place not in IN_A_STEP:
        return place
    if is_in_tower(failure):
        return Place.TOWER
    if "infonce" in dict(setup.traits):  # it has no vocabulary
        return Place.ACTIVATIONS if place is Place.LOGITS else place
    return Place.LOGITS if "logits" in setup.uses else place
