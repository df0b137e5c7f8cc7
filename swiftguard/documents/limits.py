"""What any YAML or JSON file must keep to, and the errors for one that does not."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from swiftguard.core import MIB, UserError

MAX_BYTES = 4 * MIB
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted with every alias expanded


def read_limited(path: Path, place: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {place}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{place} is too large: the limit is {MAX_BYTES // MIB} MiB. Check that it is the right file.")
    return data


def check_size(root: Any, place: str) -> None:
    pending = [(root, 0)]
    characters = 0
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise too_deep(place)
        value = getattr(value, "value", value)  # a YAML node
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, dict):
            pending.extend((child, depth + 1) for child in value.values())
        elif isinstance(value, list):
            pending.extend((child, depth + 1) for child in value)
        elif isinstance(value, tuple):  # a YAML node's key and value
            pending.extend((child, depth) for child in value)
        if characters > MAX_BYTES:
            raise UserError(
                f"{place} holds over {MAX_BYTES // MIB} MiB of text, with its aliases expanded. Use fewer aliases."
            )
        if len(pending) > MAX_VALUES:
            break
    raise too_many(place)


def too_many(place: str) -> UserError:
    return UserError(
        f"{place} holds over {MAX_VALUES:,} values, with its aliases expanded. "
        "Check that it is the right file, or use fewer aliases."
    )


def too_deep(place: str) -> UserError:
    return UserError(f"{place} is nested over {MAX_DEPTH} levels deep, or an alias holds itself. Flatten it.")


def not_a_mapping(place: str) -> UserError:
    return UserError(f"{place} must hold `key: value` pairs at its top level.")


def unreadable(place: str, error: Exception) -> UserError:
    return UserError(f"{place} cannot be read: {error}. Save it as UTF-8 text and check its values.")
