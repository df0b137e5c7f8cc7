"""Reading a recipe's `plan`, which people may edit."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from swiftguard.documents.values import Value
from swiftguard.runtime.shared.plan import IN_STEP_SAVERS, WEIGHTINGS
from swiftguard.runtime.shared.recipe_plan import SPLIT

_count = partial(Value.whole_number, least=1)


def _choice(value: Value, choices: tuple[str, ...]) -> str:
    if (text := value.text()).lower() not in choices:
        raise value.error(f"{text!r} is not one of {', '.join(choices)}. Write one of those.")
    return text.lower()


def _switch(value: Value) -> bool:
    return _choice(value, ("true", "false")) == "true"


def _savers(value: Value) -> dict[str, int]:
    value.fields((), IN_STEP_SAVERS)
    return {name: tokens.whole_number(0) for name, tokens in value.entries().items()}  # one with no number is not off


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
    "weighting": partial(_choice, choices=WEIGHTINGS),
    "keeps_width": _switch,
    "eval_rows": _count,
    "savers": _savers,
    "attention": _switch,
    "checkpointing": _switch,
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
