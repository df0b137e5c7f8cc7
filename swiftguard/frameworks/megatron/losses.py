"""Where Megatron-SWIFT's gradient depends on how a step is divided into micro-batches."""

from __future__ import annotations

from swiftguard.frameworks.command.arguments import Arguments

# Until they were mended, these were divided by the tokens of the step, and then by its micro-batches as well.
_DIVIDED_TWICE = ("dapo", "cispo", "fipo")
_GRPO_MEANS_OVER_ROWS = ("grpo", "sapo", "dr_grpo")
_MEANS_OVER_ROWS = ("dpo", "rm", "grpo", "seq_cls")


def why_batch_is_fixed(task: str, arguments: Arguments, *, is_mended: bool) -> str | None:
    """What it has in common with the other trainers is in `objectives`."""
    kind = arguments.text("task_type") or "causal_lm" if task in ("sft", "pt") else task
    if arguments.given("moe_expert_capacity_factor"):
        return "an expert's capacity, and so the tokens that are dropped, follow the micro-batch"
    if arguments.number("moe_z_loss_coeff", 0) > 0:
        return "the router's z-loss is averaged over each micro-batch"
    if kind == "causal_lm":
        is_per_token = arguments.boolean("calculate_per_token_loss", default=True)
        return None if is_per_token else "without calculate_per_token_loss, each micro-batch has its own mean"
    if kind == "gkd" and is_mended:
        return None
    loss = arguments.text("loss_type") or "grpo"
    if kind == "grpo" and loss in _DIVIDED_TWICE and not is_mended:
        return f"Megatron's {loss} loss shrinks with the number of micro-batches"
    if kind == "grpo" and loss not in (*_GRPO_MEANS_OVER_ROWS, *_DIVIDED_TWICE):
        return f"Megatron's {loss} loss is not known to give the same gradient at another micro-batch"
    if kind not in _MEANS_OVER_ROWS or arguments.boolean("packing"):
        return f"Megatron's {kind} loss weights a row by the others in its micro-batch"
    return None
