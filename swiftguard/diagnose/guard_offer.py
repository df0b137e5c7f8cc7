"""What swiftguard's guard would do about a lack of memory, for a job that ran without it."""

from __future__ import annotations

from swiftguard.core import Setup
from swiftguard.diagnose.places import Place
from swiftguard.runtime.shared import traits
from swiftguard.runtime.shared.knobs import KNOBS

_IN_LAYERS = (Place.ACTIVATIONS, Place.GRADIENTS)
# What each knob does, and the places that it relieves.
_CURES = {
    "eval_batch_size": ("runs the evaluation's batches in pieces", (Place.EVALUATION,)),
    "batch_size": ("splits heavy batches", (*_IN_LAYERS, Place.TOWER, Place.LOGITS)),
    "chunked_loss": ("computes the logits in chunks", (Place.LOGITS, Place.GRADIENTS, Place.EVALUATION)),
    "checkpointing": ("turns on checkpointing", (*_IN_LAYERS, Place.TOWER)),
    "vision_checkpointing": ("checkpoints the tower", (*_IN_LAYERS, Place.TOWER)),
    "tiled_mlp": ("tiles a long row's MLPs", _IN_LAYERS),
    "activation_offload": ("moves activations to host memory", _IN_LAYERS),
}


def guard_offer(setup: Setup, place: Place) -> str | None:
    """None unless the log shows a job that the guard takes, and something is left for it to do there."""
    known = dict(setup.traits) | {name: "on" for name in setup.uses if name in traits.TRAITS}
    is_taken = setup.trainer and setup.accelerator == "CUDA" and not traits.why_not(traits.SEARCH | traits.GUARD, known)
    if not is_taken or "swiftguard" in setup.uses:
        return None
    is_before_the_head = place is Place.EVALUATION and "logits" not in setup.uses
    is_spent = {
        "eval_batch_size": setup.eval_batch_size == 1 or traits.why_not(traits.BATCH | traits.EVAL_BATCH, known),
        "batch_size": setup.batch_size == 1 or traits.why_not(traits.BATCH, known),
        "chunked_loss": "fused_loss" in setup.uses or "infonce" in known or is_before_the_head,
        "checkpointing": setup.checkpointing is not False,
        "vision_checkpointing": not {"trained_tower", "no_tower_checkpointing"} <= set(setup.uses),
        "tiled_mlp": "router_loss" in known,
    }
    cures = [
        _CURES[knob][0] for knob in KNOBS if knob in _CURES and place in _CURES[knob][1] and not is_spent.get(knob)
    ]
    if not cures:
        return None
    *others, last = cures
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"run the command under swiftguard, which {listed}"
