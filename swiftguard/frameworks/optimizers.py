"""The traits of a command's optimizer. One that is not known is assumed to survive neither ZeRO nor offload."""

from __future__ import annotations

import re

from swiftguard.frameworks.command.arguments import Arguments

_PLAIN_ADAMW = re.compile(r"adamw(_torch(_fused|_npu_fused|_xla)?)?|paged_adamw_32bit")
# These update each weight on its own, so ZeRO's flat shards change nothing.
_ELEMENTWISE = re.compile(r"(paged_)?(adamw?|ademamix|adagrad|lion|rmsprop|sgd)(_\w+)?")
# Values of ms-swift's --optimizer that only give learning rates to groups of weights, and leave the rule to --optim.
_ONLY_GROUPS = ("default", "lorap", "multimodal")


def traits_of(arguments: Arguments) -> dict[str, object]:
    name = (arguments.text("optimizer") or "default").lower()
    if name in _ONLY_GROUPS:
        # Such as --use_galore, which ms-swift and LLaMA-Factory put before --optim.
        switched = (kind for kind in ("galore", "apollo", "muon") if arguments.boolean(f"use_{kind}"))
        name = next(switched, (arguments.text("optim") or "adamw_torch").lower())
    if arguments.boolean(f"{name}_layerwise"):
        name += "_layerwise"
    return {
        "needs_whole_weights": not _ELEMENTWISE.fullmatch(name) and name,
        "other_optimizer": not _PLAIN_ADAMW.fullmatch(name) and name,
        "steps_in_backward": name.endswith(("lomo", "_layerwise")) and f"the {name}",
        "optimizer_per_weight": name == "galore" and arguments.boolean("galore_optim_per_parameter"),
    }
