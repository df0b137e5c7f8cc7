"""What a command's optimizer allows. One that is not known is assumed to survive neither ZeRO nor offload."""

from __future__ import annotations

import re
from dataclasses import dataclass

from swiftguard.frameworks.command.arguments import Arguments

_PLAIN_ADAMW = re.compile(r"adamw(_torch(_fused|_npu_fused|_xla)?)?|paged_adamw_32bit")
# These update each weight on its own, so ZeRO's flat shards change nothing.
_ELEMENTWISE = re.compile(r"(paged_)?(adamw?|ademamix|adagrad|lion|rmsprop|sgd)(_\w+)?")
# Values of ms-swift's --optimizer that only give learning rates to groups of weights, and leave the rule to --optim.
_ONLY_GROUPS = ("default", "lorap", "multimodal")


@dataclass(frozen=True)
class Optimizer:
    name: str = "adamw_torch"
    one_per_weight: bool = False

    @classmethod
    def read(cls, arguments: Arguments) -> Optimizer:
        name = (arguments.text("optimizer") or "default").lower()
        if name in _ONLY_GROUPS:
            # Such as --use_galore, which ms-swift and LLaMA-Factory put before --optim.
            switched = (kind for kind in ("galore", "apollo", "muon") if arguments.boolean(f"use_{kind}"))
            name = next(switched, (arguments.text("optim") or cls.name).lower())
        if arguments.boolean(f"{name}_layerwise"):
            name += "_layerwise"
        return cls(name, name == "galore" and arguments.boolean("galore_optim_per_parameter"))

    @property
    def why_not_sharded(self) -> str | None:
        if _ELEMENTWISE.fullmatch(self.name):
            return None
        return f"ZeRO flattens the weights, and the {self.name} optimizer may need them whole"

    @property
    def why_not_offloaded(self) -> str | None:
        if _PLAIN_ADAMW.fullmatch(self.name):
            return None
        return f"offload would replace the {self.name} optimizer with one of DeepSpeed's"

    @property
    def why_unguarded(self) -> str | None:
        steps_in_backward = self.name.endswith(("lomo", "_layerwise"))
        return f"the {self.name} optimizer changes the weights during the backward pass" if steps_in_backward else None

    @property
    def why_throwaway(self) -> str | None:
        return "GaLore keeps a separate optimizer for each weight" if self.one_per_weight else self.why_unguarded
