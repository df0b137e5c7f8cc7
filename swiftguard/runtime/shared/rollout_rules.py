"""Where a trainer that generates gives the typed gradient at a smaller micro-batch with more accumulation.

No check runs a generation, so only what is listed here may change. The supervisor asks with a command's flags, and the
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

# The steps that the guard can take apart, so as to redo one without generating again.
GUARDED = (
    Rule("ms-swift", "grpo", (None,), (4, 6), (4, 6)),
    Rule("ms-swift", "gkd", (None,), (4, 6), (4, 6)),
    Rule("ms-swift", "grpo", (None,), (3, 12), (3, 12)),
    Rule("ms-swift", "gkd", (None,), (3, 12), (3, 12)),
    Rule("trl", "grpo", (None,), (0, 29), (1, 20)),
    Rule("trl", "gkd", (None,), (0, 29), (1, 20)),
)


def unknown_step(package: str, version: str | None, method: str) -> str | None:
    """Its name, unless the guard knows it. Without a version, that is left to the live Trainer."""
    rules = [rule for rule in GUARDED if (rule.package, rule.method) == (package, method)]
    is_known = any(version is None or _covers(rule, version) for rule in rules)
    return None if is_known else f"{method.upper()} of {package} {version or ''}".rstrip()


def unlisted(package: str, version: str | None, method: str, loss: str | None) -> str | None:
    """The name of what no rule covers, if none does.

    Without a version, a rule must hold on all that are listed. Without a loss, any rule of the method will do.
    """
    own = [rule for rule in RULES if (rule.package, rule.method) == (package, method)]
    rules = [rule for rule in own if loss is None or loss in rule.losses or rule.losses == (None,)]
    if version is None:
        is_listed = any(rule.oldest == min(other.oldest for other in own) for rule in rules)
    else:
        is_listed = any(_covers(rule, version) for rule in rules)
    name = f"the {loss} loss" if loss and method == "grpo" else method.upper()
    return None if is_listed else f"{name} of {package} {version or ''}".rstrip()


def traits_of_options(method: str, option: Options) -> dict[str, object]:
    """Those that tie the rows of a micro-batch together, or keep the guard out of the step."""
    quantile = option("top_entropy_quantile")
    return {
        "entropy_quantile": isinstance(quantile, (int, float)) and quantile < 1,
        "parallel_rollouts": option("sequence_parallel_size") not in (None, 1),
        "replaces_prompts": option("truncation_strategy") == "delete",
        "samples_by_batch": method == "gkd" and (option("lmbda") != 0 or option("seq_kd")),
        "entropy_bonus": option("entropy_coef") or option("use_adaptive_entropy"),
        "sdar": option("sdar_loss_coef"),
        "chord": option("chord_sft_dataset"),
        "multi_turn": option("multi_turn_scheduler") or option("enable_server_multi_turn"),
        "async_rollouts": option("async_generate"),
        "remote_teacher": option("teacher_model_server") or option("use_teacher_api"),
        "liger_rollouts": option("use_liger_kernel") or option("use_liger_loss"),
    }


def _covers(rule: Rule, version: str) -> bool:
    release = tuple(map(int, re.findall(r"\d{1,6}", version)[:2]))
    precedes_the_oldest = release == rule.oldest and re.match(r"\d+\.\d+(\.0)?\.?(dev|a|b|rc)", version)
    return rule.oldest <= release <= rule.newest and not precedes_the_oldest
