"""YAML text to nodes, and nodes to values. Each stage is measured before the next, which costs more, is built."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import yaml

from swiftguard.core import UserError
from swiftguard.documents import limits


def compose(data: bytes, place: str) -> yaml.MappingNode:
    with _yaml_errors(place):
        try:
            root = _compose(data, place, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
        except yaml.YAMLError:  # libyaml is many times faster, but refuses some text that PyYAML itself writes
            root = _compose(data, place, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        raise limits.not_a_mapping(place)
    limits.check_size(root, place)  # merge keys copy what they alias, so aliases would expand in `construct`
    return root


def construct(root: yaml.MappingNode, place: str) -> dict[str, Any]:
    with _yaml_errors(place):
        document = yaml.constructor.SafeConstructor().construct_document(root)
    if not isinstance(document, dict):
        raise limits.not_a_mapping(place)
    return document


def _compose(data: bytes, place: str, loader: Any) -> object:
    depth = count = 0
    for event in yaml.parse(data, loader):
        count += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if count > limits.MAX_VALUES:
            raise limits.too_many(place)
        if depth > limits.MAX_DEPTH + 1:
            raise limits.too_deep(place)
    return yaml.compose(data, loader)


def _fix(error: yaml.MarkedYAMLError) -> str:
    if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
        return "Replace the file's no-break spaces (U+00A0) with plain ones"
    if "expected ':'" in (error.problem or "") and error.context_mark:  # it is noticed only at the next key
        return f"Write line {error.context_mark.line + 1} as `key: value`, with a space after the colon"
    return "Use spaces in place of tabs" if r"'\t'" in (error.problem or "") else "Correct that line"


@contextlib.contextmanager
def _yaml_errors(place: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{place}{line}: not valid YAML: {error.problem}. {_fix(error)}.") from None
    except yaml.YAMLError:
        raise UserError(f"{place} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # a value that does not suit its tag
        raise limits.unreadable(place, error) from None
