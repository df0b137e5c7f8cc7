"""The YAML and JSON files that people write, read within stated limits."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from swiftguard.core import UserError
from swiftguard.documents.limits import check_size, not_a_mapping, read_limited, too_deep, unreadable

DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml")


def read_document(path: Path, what: str) -> dict[str, Any]:
    """The mapping in a `.json` file, or in a YAML file of any other name. `what` names it in errors."""
    place = f"{what} {path}"
    return parse_document(read_limited(path, place), place, as_json=path.suffix.lower() == ".json")


def parse_document(data: bytes, place: str, *, as_json: bool) -> dict[str, Any]:
    if not as_json:
        from swiftguard.documents import nodes  # yaml costs 20 ms, and most commands read none

        return nodes.construct(nodes.compose(data, place), place)
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}, line {error.lineno}: not valid JSON: {error.msg}. Correct that line.") from None
    except RecursionError:
        raise too_deep(place) from None
    except ValueError as error:
        raise unreadable(place, error) from None
    if not isinstance(document, dict):
        raise not_a_mapping(place)
    check_size(document, place)
    return document


def to_text(content: dict[str, Any], suffix: str) -> str:
    if suffix == ".json":
        return to_json(content, indent=2) + "\n"
    from swiftguard.documents.dumping import to_yaml

    return to_yaml(content)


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
