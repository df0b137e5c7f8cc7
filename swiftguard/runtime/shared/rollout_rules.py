"""Where a trainer that generates gives the typed gradient at a smaller micro-batch with more accumulation.

No check runs such a step, so only what is listed here may change. The supervisor asks with a command's flags, and the
runtime with a live Trainer's arguments. tests/real/test_rollouts.py trains each loss on each of its versions.
"""

from __future__ import annotations

import re
from typing import Any, Callable, NamedTuple, Tuple

Release = Tuple[int, int]
Options = Callable[[str], Any]  # an argument's value by its name; None where it is not set


class Rule(NamedTuple):
    package: str
    method: str
    losses: tuple[str | None, ...]  # (None,) where the method has only one
    oldest: Release
    newest: Release


RULES = (
    Rule("ms-swift", "grpo", ("grpo", "sapo", "dr_grpo"), (3, 12), (4, 6)),
    Rule("ms-swift", "grpo", ("dapo", "cispo"), (4, 6), (4, 6)),
    Rule("trl", "grpo", ("grpo", "dr_grpo", "dapo"), (0, 24), (1, 20)),
    Rule("trl", "grpo", ("sapo", "cispo"), (0, 29), (1, 20)),
    Rule("trl", "grpo", ("luspo", "vespo"), (1, 20), (1, 20)),
    Rule("trl", "rloo", (None,), (0, 24), (1, 20)),
    Rule("trl", "distillation", (None,), (1, 20), (1, 20)),
    Rule("trl", "gkd", (None,), (1, 20), (1, 20)),
)
OWN_EVALUATION = "another evaluation batch would draw other samples, or weigh their tokens otherwise"

_ENTROPY_BONUS = "the entropy bonus is a mean over each micro-batch's tokens"
_LIGER = "Liger's loss is not known to be the same at another micro-batch"
# Each of these ties the rows of a micro-batch together, unless it is zero, false or empty.
_TYING_OPTIONS = {
    "entropy_coef": _ENTROPY_BONUS,
    "use_adaptive_entropy": _ENTROPY_BONUS,
    "sdar_loss_coef": "SDAR's term is a mean over each micro-batch's tokens",
    "chord_sft_dataset": "CHORD draws rows of its own for each micro-batch",
    "multi_turn_scheduler": "a multi-turn rollout may give micro-batches of unequal size",
    "use_liger_kernel": _LIGER,
    "use_liger_loss": _LIGER,
}


def why_not_listed(package: str, version: str | None, method: str, loss: str | None) -> str | None:
    """Without a version, a rule must hold on all that are listed. Without a loss, any rule of the method will do."""
    own = [rule for rule in RULES if (rule.package, rule.method) == (package, method)]
    rules = [rule for rule in own if loss is None or loss in rule.losses or rule.losses == (None,)]
    if version is None:
        is_listed = any(rule.oldest == min(other.oldest for other in own) for rule in rules)
    else:
        is_listed = any(_covers(rule, version) for rule in rules)
    if is_listed:
        return None
    name = f"the {loss} loss" if loss and method == "grpo" else method.upper()
    installed = f"{package} {version}" if version else package
    return f"{name} of {installed} is not known to give the same gradient at another micro-batch"


def why_options_tie_rows(method: str, option: Options) -> str | None:
    quantile = option("top_entropy_quantile")
    if isinstance(quantile, (int, float)) and quantile < 1:
        return "top_entropy_quantile takes its threshold from the micro-batch"
    if option("sequence_parallel_size") not in (None, 1):
        return "under sequence parallelism, the gradient is not known to be the same at another micro-batch"
    if option("truncation_strategy") == "delete":
        return "the prompts that replace those that are too long are drawn by the micro-batch"
    if method == "gkd" and (option("lmbda") != 0 or option("seq_kd")):
        return "GKD samples its answers for each micro-batch"
    return next((reason for name, reason in _TYING_OPTIONS.items() if option(name)), None)


def _covers(rule: Rule, version: str) -> bool:
    release = tuple(map(int, re.findall(r"\d{1,6}", version)[:2]))
    precedes_the_oldest = release == rule.oldest and re.match(r"\d+\.\d+(\.0)?\.?(dev|a|b|rc)", version)
    return rule.oldest <= release <= rule.newest and not precedes_the_oldest
