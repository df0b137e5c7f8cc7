"""vLLM beside a trainer: in its process and on its devices, or as a server of its own."""

from __future__ import annotations

from swiftguard.frameworks.bindings import Binding, Draft, flag, named_switch
from swiftguard.frameworks.command.arguments import Arguments

GENERATING_TASKS = ("grpo", "gkd")
_SYNC_PARTS = 16  # ms-swift drops those that get no layer
_SWIFT_OFFLOADS = ("offload_model", "offload_optimizer")


def bind_in_swift(arguments: Arguments) -> dict[str, Binding]:
    level = arguments.integer("sleep_level", minimum=0) or 0

    def write(draft: Draft, wanted: str) -> None:
        draft.arguments.set("sleep_level", 0 if wanted == "off" else level or 1)
        for name in _SWIFT_OFFLOADS:
            draft.arguments.set(name, wanted == "on")

    value = "off" if not level else "on" if all(map(arguments.boolean, _SWIFT_OFFLOADS)) else "vllm-only"
    sleep = Binding(value, arguments.origin("sleep_level"), write, ("sleep_level",))
    return {"vllm_memory": _share(arguments, 0.9), "vllm_sleep": sleep}


def bind_the_sync(arguments: Arguments) -> Binding:
    name = "move_model_batches"
    typed = arguments.integer(name) or 1
    return named_switch(arguments, name, is_on=typed >= _SYNC_PARTS, on=_SYNC_PARTS, off=typed)


def bind_in_trl(arguments: Arguments) -> dict[str, Binding]:
    """TRL cannot move the trainer out of the way."""
    name = "vllm_enable_sleep_mode"
    sleep = named_switch(arguments, name, is_on=arguments.boolean(name))
    return {"vllm_memory": _share(arguments, 0.3), "vllm_sleep": sleep}


def _share(arguments: Arguments, default: float) -> Binding:
    name = "vllm_gpu_memory_utilization"
    return flag(arguments, name, value=arguments.number(name, default))
