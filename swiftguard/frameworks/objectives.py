"""The traits of each training objective."""

from __future__ import annotations

from collections.abc import Mapping

from swiftguard.frameworks.command.arguments import FALSE_WORDS, Arguments, as_scalar
from swiftguard.runtime.shared import loss_rules, rollout_rules

# With the name by which each is known.
GENERATING_TASKS = {
    **{task: task.upper() for task in ("grpo", "gkd", "ppo", "rloo")},
    **dict.fromkeys(("onlinedpo", "nashmd", "xpo"), "online DPO"),
    "distillation": "distillation",
}
_ROUTER_LOSS_FLAGS = ("router_aux_loss_coef", "moe_aux_loss_coef", "moe_aux_loss_coeff")


def traits_of(task: str, losses: list[str], arguments: Arguments, variables: Mapping[str, str]) -> dict[str, object]:
    samples = task != "gkd" or arguments.number("lmbda", 0.5) > 0 or arguments.boolean("seq_kd")
    return {
        **loss_rules.traits_of(task, losses, arguments.number),
        "infonce": "infonce" in losses and variables.get("INFONCE_USE_BATCH", "true").lower() not in FALSE_WORDS,
        "router_loss": any(arguments.number(name, 0) > 0 for name in _ROUTER_LOSS_FLAGS),
        "generates": GENERATING_TASKS.get(task),
        "trains_on_samples": samples and GENERATING_TASKS.get(task),
        "evaluates_samples": task in GENERATING_TASKS,
    }


def traits_of_rollouts(task: str, arguments: Arguments) -> dict[str, object]:
    def option(name: str) -> object:
        values = arguments.values(name)
        if values is None or arguments.is_null(name):
            return None
        text = " ".join(values) or "true"
        return False if text.lower() in FALSE_WORDS else as_scalar(text)

    return rollout_rules.traits_of_options(task, option)


def keep_generation_batch(arguments: Arguments, rows_before: int, rows_after: int) -> None:
    """Rows are those of one micro-batch over all ranks."""
    steps = arguments.integer("steps_per_generation")
    if steps is None or rows_before == rows_after:
        return
    scaled, remainder = divmod(steps * rows_before, rows_after)
    if remainder:
        # No whole number keeps it. Stating the size makes the trainer refuse, where rounding would train otherwise.
        arguments.remove("steps_per_generation")
        arguments.set("generation_batch_size", steps * rows_before)
    else:
        arguments.set("steps_per_generation", scaled)
