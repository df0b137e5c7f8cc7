"""What each training objective allows: where splitting a batch changes it, and where it cannot be rehearsed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from swiftguard.core import Job
from swiftguard.frameworks.command.arguments import FALSE_WORDS, Arguments

_TOKEN_MEAN_TASKS = frozenset({"orpo", "cpo", "simpo"})
# The loss types in which one row's loss depends on the other rows of its micro-batch.
_TIED_LOSSES = {
    "infonce": "InfoNCE takes its negatives from the micro-batch",
    "online_contrastive": "online_contrastive picks its hard pairs from the micro-batch",
    "bnpo": "the bnpo loss is normalised over each micro-batch",
    "bco_pair": "bco_pair updates its reward baseline with each micro-batch",
    **dict.fromkeys(("aot", "aot_pair", "aot_unpaired"), "AOT sorts the rewards within each micro-batch"),
}
_UNGUARDED_TASKS = {
    "grpo": "GRPO generates inside the training step",
    "gkd": "GKD has its own training step, which may generate",
    "ppo": "PPO runs its own training loop",
    "rloo": "RLOO generates inside the training step",
    "distillation": "distillation generates inside the training step",
}
_GENERATIONS = {"grpo": 8, "rloo": 2}  # of each prompt, by default
_ROUTER_LOSS_FLAGS = ("router_aux_loss_coef", "moe_aux_loss_coef", "moe_aux_loss_coeff")


def constrain(job: Job, task: str, losses: list[str], arguments: Arguments, groups_per_step: bool) -> Job:
    """`groups_per_step`: GRPO needs whole groups in each micro-batch over all ranks, as early versions do."""
    fixed = dict(job.fixed)
    if reason := _why_batch_is_fixed(task, losses, arguments, job.env):
        fixed |= dict.fromkeys(("batch_size", "grad_accum"), reason)
    job = replace(
        job,
        fixed=fixed,
        warnings=(*job.warnings, *_weighting_warnings(task, losses, arguments)),
        unsearchable=job.unsearchable or (_UNGUARDED_TASKS[task] if task == "ppo" else None),
        unrehearsable=job.unrehearsable or _why_unrehearsable(task, arguments),
        why_unguarded=job.why_unguarded or _UNGUARDED_TASKS.get(task),
    )
    if task not in _GENERATIONS:
        return job
    group = arguments.integer("num_generations") or _GENERATIONS[task]
    eval_group = arguments.integer("num_generations_eval") or group
    per_rank = group // math.gcd(group, job.world_size) if groups_per_step else 1
    return replace(
        job,
        batch_multiple=group if "real" in losses else per_rank,
        eval_batch_multiple=eval_group // math.gcd(eval_group, job.world_size) if job.evaluates else 1,
    )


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


def _why_batch_is_fixed(task: str, losses: list[str], arguments: Arguments, variables: Mapping[str, str]) -> str | None:
    if variables.get("INFONCE_USE_BATCH", "true").lower() in FALSE_WORDS:
        losses = [loss for loss in losses if loss != "infonce"]
    if reason := next(filter(None, map(_TIED_LOSSES.get, losses)), None):
        return reason
    if task == "kto":
        return "KTO estimates its KL baseline from the micro-batch"
    if task == "grpo" and arguments.number("top_entropy_quantile", 1) < 1:
        return "top_entropy_quantile takes its threshold from the micro-batch"
    if any(arguments.number(name, 0) > 0 for name in _ROUTER_LOSS_FLAGS):
        return "the router's auxiliary loss balances the experts within each micro-batch"
    return None


def _weighting_warnings(task: str, losses: list[str], arguments: Arguments) -> list[str]:
    if task in _TOKEN_MEAN_TASKS:
        has_likelihood_term = task == "orpo" or arguments.number("cpo_alpha", 1) != 0
    else:
        has_likelihood_term = task == "dpo" and ("sft" in losses or arguments.number("rpo_alpha", 0) != 0)
    if not has_likelihood_term:
        return []
    return [
        f"{task} averages its likelihood term over each micro-batch: another batch size weights tokens differently."
    ]


def _why_unrehearsable(task: str, arguments: Arguments) -> str | None:
    if task in _GENERATIONS:
        return f"{task.upper()}'s batches depend on what the model generates"
    if task == "distillation":
        return "its batches depend on what the model generates"
    if task == "gkd" and (arguments.number("lmbda", 0.5) > 0 or arguments.boolean("seq_kd")):
        return "GKD's batches depend on what the model generates"
    return None
