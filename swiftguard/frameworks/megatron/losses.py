"""Where Megatron-SWIFT's gradient depends on how a step is divided into micro-batches."""

from __future__ import annotations

from swiftguard.frameworks.command.arguments import Arguments

# Until they were mended, these were divided by the tokens of the step, and then by its micro-batches as well.
_DIVIDED_TWICE = ("dapo", "cispo", "fipo")
_GRPO_MEANS_OVER_ROWS = ("grpo", "sapo", "dr_grpo")
_MEANS_OVER_ROWS = ("dpo", "rm", "grpo", "seq_cls")


def traits_of(task: str, arguments: Arguments, *, is_mended: bool) -> dict[str, object]:
    """What it has in common with the other trainers is in `objectives`."""
    kind = arguments.text("task_type") or "causal_lm" if task in ("sft", "pt") else task
    loss = arguments.text("loss_type") or "grpo"
    is_per_step = kind == "causal_lm" or (kind == "gkd" and is_mended)
    is_known = kind != "grpo" or loss in (*_GRPO_MEANS_OVER_ROWS, *_DIVIDED_TWICE)
    return {
        "expert_capacity": arguments.given("moe_expert_capacity_factor"),
        "z_loss": arguments.number("moe_z_loss_coeff", 0) > 0,
        "mean_of_each_batch": kind == "causal_lm" and not arguments.boolean("calculate_per_token_loss", default=True),
        "divided_twice": kind == "grpo" and loss in _DIVIDED_TWICE and not is_mended and loss,
        "unlisted": not is_known and f"Megatron's {loss} loss",
        "weighs_by_batch": not is_per_step and (kind not in _MEANS_OVER_ROWS or arguments.boolean("packing")) and kind,
    }
