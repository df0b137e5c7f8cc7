"""The traits that follow from a task and its losses, whether a command or a log names them."""

from __future__ import annotations

from typing import Callable, Sequence


def traits_of(task: str | None, losses: Sequence[str], number: Callable[[str, float], float]) -> dict[str, object]:
    """`number` gives an option's value, or else the default."""
    if task in ("cpo", "simpo"):
        has_likelihood_term = number("cpo_alpha", 1) != 0
    else:
        has_likelihood_term = task == "orpo" or (task == "dpo" and ("sft" in losses or number("rpo_alpha", 0) != 0))
    return {
        **{loss: loss in losses for loss in ("online_contrastive", "bnpo", "bco_pair")},
        **{own: task == own for own in ("kto", "ppo")},
        "aot": {"aot", "aot_pair", "aot_unpaired"}.intersection(losses),
        "likelihood_term": has_likelihood_term and str(task).upper(),
    }
