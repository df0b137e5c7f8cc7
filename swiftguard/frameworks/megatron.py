"""ms-swift's `megatron` program, which is read but not searched."""

from __future__ import annotations

import math
from dataclasses import replace

from swiftguard.frameworks.bindings import Binding, count
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import Topology
from swiftguard.frameworks.ms_swift import MS_SWIFT, SwiftCommand, find_entry


def _match(invocation: Invocation) -> int:
    entry = find_entry(invocation)
    return 4 if entry and entry.program == "megatron" else 0


class MegatronCommand(SwiftCommand):
    def _with_parallelism(self, topology: Topology) -> Topology:
        kinds = ("tensor_model", "pipeline_model", "context")
        sizes = (self._arguments.integer(f"{kind}_parallel_size") or 1 for kind in kinds)
        return replace(topology, ranks_per_row=math.prod(sizes))

    def _bind(self) -> dict[str, Binding]:
        arguments = self._arguments
        rows = (arguments.integer("global_batch_size") or 16) // self._topology.data_parallel
        recomputes = arguments.text("recompute_granularity") != "none"
        return super()._bind() | {
            "batch_size": count(arguments, "micro_batch_size", default=1, always=True),
            "grad_accum": Binding(lambda of: max(1, rows // of.batch_size), arguments.origin("global_batch_size")),
            "checkpointing": Binding(recomputes, arguments.origin("recompute_granularity")),
        }

    def _warnings(self) -> list[str]:
        return [warning for warning in super()._warnings() if "another version" not in warning]

    def _why_unsearchable(self) -> str | None:
        return "Megatron has its own memory settings"

    def _why_unguarded(self) -> str | None:
        return "Megatron runs its own training loop"


MEGATRON = replace(MS_SWIFT, match=_match, parse=MegatronCommand, programs=("megatron",))
