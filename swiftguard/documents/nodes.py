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


@contextlib.contextmanager
def _yaml_errors(place: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        has_odd_space = mark is not None and "\xa0" in (mark.buffer or "")
        fix = "Replace the file's no-break spaces (U+00A0) with plain ones" if has_odd_space else "Correct that line"
        raise UserError(f"{place}{line}: not valid YAML: {error.problem}. {fix}.") from None
    except yaml.YAMLError:
        raise UserError(f"{place} is not text. Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # a value that does not suit its tag
        raise limits.unreadable(place, error) from None
