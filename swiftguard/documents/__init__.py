"""The YAML and JSON files that people write, read within stated limits."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from swiftguard.core import MIB, UserError

DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml")
MAX_BYTES = 4 * MIB
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted with every alias expanded


def read_document(path: Path, what: str) -> dict[str, Any]:
    """The mapping in a `.json` file, or in a YAML file of any other name. `what` names it in errors."""
    place = f"{what} {path}"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {place}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{place} is too large: the limit is {MAX_BYTES // MIB} MiB. Check that it is the right file.")
    return parse_document(data, place, as_json=path.suffix.lower() == ".json")


def parse_document(data: bytes, place: str, *, as_json: bool) -> dict[str, Any]:
    try:
        document = _parse_json(data, place) if as_json else _parse_yaml(data, place)
    except RecursionError:
        raise _too_deep(place) from None
    except ValueError as error:
        raise UserError(f"{place} cannot be read: {error}. Save it as UTF-8 text and check its values.") from None
    if not isinstance(document, dict):
        raise UserError(f"{place} must hold `key: value` pairs at its top level.")
    _check_size(document, place)
    return document


def to_text(content: dict[str, Any], suffix: str) -> str:
    if suffix == ".json":
        return to_json(content, indent=2) + "\n"
    import yaml

    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def to_json(value: Any, indent: int | None = None) -> str:
    """What YAML has and JSON lacks, such as a date, becomes text."""
    return json.dumps(_with_plain_keys(value), indent=indent, ensure_ascii=False, default=str)


def _with_plain_keys(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_with_plain_keys, value))
    if not isinstance(value, dict):
        return value
    return {
        key if key is None or isinstance(key, (int, float)) else str(key): _with_plain_keys(item)
        for key, item in value.items()
    }


def _parse_json(data: bytes, place: str) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}, line {error.lineno}: not valid JSON: {error.msg}. Correct that line.") from None


def _parse_yaml(data: bytes, place: str) -> Any:
    import yaml  # costs 20 ms, and most commands read no YAML

    try:
        # Measured before it is built: merge keys copy what they alias, so building is where a bomb goes off.
        _check_size(yaml.compose(data, Loader=yaml.SafeLoader), place)
        return yaml.safe_load(data)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{place}{line}: not valid YAML: {error.problem}. Correct that line.") from None
    except yaml.YAMLError:
        raise UserError(f"{place} is not text. Save it as UTF-8.") from None


def _check_size(root: Any, place: str) -> None:
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(place)
        value = getattr(value, "value", value)  # a YAML node
        if isinstance(value, dict):
            pending.extend((child, depth + 1) for child in value.values())
        elif isinstance(value, list):
            pending.extend((child, depth + 1) for child in value)
        elif isinstance(value, tuple):  # a YAML node's key and value
            pending.extend((child, depth) for child in value)
        if len(pending) > MAX_VALUES:
            break
    raise UserError(f"{place} holds over {MAX_VALUES:,} values once its aliases are expanded. Use fewer aliases.")


def _too_deep(place: str) -> UserError:
    return UserError(f"{place} is nested over {MAX_DEPTH} levels deep, or an alias holds itself. Flatten it.")
