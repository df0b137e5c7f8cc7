"""Reading a recipe's `plan`, which people may edit."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from swiftguard.documents.values import Value
from swiftguard.runtime.shared.plan import PLAN_SAVERS, WEIGHTINGS
from swiftguard.runtime.shared.recipe_plan import DRIVERS, SPARED, SPLIT

_count = partial(Value.whole_number, least=1)


def _choice(value: Value, choices: tuple[str, ...]) -> str:
    if (text := value.text()).lower() not in choices:
        raise value.error(f"{text!r} is not one of {', '.join(choices)}. Write one of those.")
    return text.lower()


def _switch(value: Value) -> bool:
    return _choice(value, ("true", "false")) == "true"


def _savers(value: Value) -> dict[str, int]:
    value.fields((), PLAN_SAVERS)
    return {name: tokens.whole_number(0) for name, tokens in value.entries().items()}  # one with no number is not off


def _spared(value: Value) -> dict[str, int]:
    ends = {name: tokens.whole_number(0) for name, tokens in value.fields(SPARED, ()).items()}
    if ends["all_up_to"] > ends["none_from"]:
        raise value.error("`all_up_to` is more than `none_from`. Lower it: a longer piece can spare fewer layers.")
    return ends


def _amount(value: Value) -> int:
    """A length squared has more digits than any count."""
    return int(value.text()) if re.fullmatch(r"[0-9]{1,18}", value.text()) else value.whole_number(0)


def _costs(value: Value) -> list[dict[str, int]]:
    return [{name: _amount(own) for name, own in cost.fields(DRIVERS, ()).items()} for cost in value.items()]


_ARGUMENTS: dict[str, Callable[[Value], Any]] = {
    **dict.fromkeys((*SPLIT, "per_device_eval_batch_size"), _count),
    "gradient_checkpointing": _switch,
}


def _arguments(value: Value) -> dict[str, dict[str, Any]]:
    return {
        name: {side: _ARGUMENTS[name](own) for side, own in change.fields(("from", "to"), ()).items()}
        for name, change in value.fields(SPLIT, [name for name in _ARGUMENTS if name not in SPLIT]).items()
    }


KEYS: dict[str, Callable[[Value], Any]] = {
    "rows": _count,
    "tokens": _count,
    "costs": _costs,
    "overhead": partial(Value.whole_number, least=0),
    "regroups": _switch,
    "packing": _switch,
    "weighting": partial(_choice, choices=WEIGHTINGS),
    "keeps_width": _switch,
    "eval_rows": _count,
    "savers": _savers,
    "chunk": _count,
    "tile": _count,
    "attention": _switch,
    "checkpointing": _switch,
    "vision_checkpointing": _switch,
    "spared": _spared,
    "streamed_layers": lambda value: "all" if value.text().lower() == "all" else _count(value),
    "arguments": _arguments,
    "sync_each_batch": _switch,
    "training": _count,
}


def read_plans(value: Value | None) -> list[dict[str, Any]]:
    """A list holds one for each of a script's trainings."""
    if value is None or value.is_null:
        return []
    plans = value.items() if value.is_list else [value]
    return [{key: KEYS[key](own) for key, own in plan.fields((), list(KEYS)).items()} for plan in plans]
