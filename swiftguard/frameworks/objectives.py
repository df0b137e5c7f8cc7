"""What each training objective allows: where splitting a batch changes it, and where it cannot be rehearsed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from swiftguard.core import Job
from swiftguard.frameworks.command.arguments import FALSE_WORDS, Arguments, as_scalar
from swiftguard.runtime.shared.rollout_rules import OWN_EVALUATION, why_options_tie_rows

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
    **dict.fromkeys(("onlinedpo", "nashmd", "xpo"), "online DPO generates inside the training step"),
}
GENERATING_TASKS = frozenset(_UNGUARDED_TASKS)
ROUTER_LOSS = "the router's auxiliary loss balances the experts within each micro-batch"
_ROUTER_LOSS_FLAGS = ("router_aux_loss_coef", "moe_aux_loss_coef", "moe_aux_loss_coeff")


def constrain(job: Job, task: str, losses: list[str], arguments: Arguments, why_rollouts_stay: str | None) -> Job:
    """`why_rollouts_stay`: why the batch must stay if this task is one that generates."""
    fixed = dict(job.fixed)
    reason = _why_batch_is_fixed(task, losses, arguments, job.env)
    if task in GENERATING_TASKS:
        reason = reason or why_rollouts_stay
        fixed.setdefault("eval_batch_size", OWN_EVALUATION)
    if reason:
        fixed |= dict.fromkeys(("batch_size", "grad_accum"), reason)
    return replace(
        job,
        fixed=fixed,
        why_flags_differ=job.why_flags_differ or _why_tokens_weigh_otherwise(task, losses, arguments),
        unsearchable=job.unsearchable or (_UNGUARDED_TASKS[task] if task == "ppo" else None),
        unrehearsable=job.unrehearsable or _why_unrehearsable(task, arguments),
        why_unguarded=job.why_unguarded or _UNGUARDED_TASKS.get(task),
    )


def why_flags_tie_rollouts(task: str, arguments: Arguments) -> str | None:
    def option(name: str) -> object:
        values = arguments.values(name)
        if values is None or arguments.is_null(name):
            return None
        text = " ".join(values) or "true"
        return False if text.lower() in FALSE_WORDS else as_scalar(text)

    return why_options_tie_rows(task, option)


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
    if any(arguments.number(name, 0) > 0 for name in _ROUTER_LOSS_FLAGS):
        return ROUTER_LOSS
    return None


def _why_tokens_weigh_otherwise(task: str, losses: list[str], arguments: Arguments) -> str | None:
    if task in ("cpo", "simpo"):
        has_likelihood_term = arguments.number("cpo_alpha", 1) != 0
    elif task == "dpo":
        has_likelihood_term = "sft" in losses or arguments.number("rpo_alpha", 0) != 0
    else:
        has_likelihood_term = task == "orpo"
    return f"{task} averages its likelihood term over the tokens of each micro-batch" if has_likelihood_term else None


def _why_unrehearsable(task: str, arguments: Arguments) -> str | None:
    if task == "gkd":
        samples = arguments.number("lmbda", 0.5) > 0 or arguments.boolean("seq_kd")
        return "GKD's batches depend on what the model generates" if samples else None
    if task in ("grpo", "rloo"):
        return f"{task.upper()}'s batches depend on what the model generates"
    return "its batches depend on what the model generates" if task in GENERATING_TASKS else None
