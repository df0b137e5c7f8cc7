"""swiftguard's own formats, which people edit: each value knows its line, and keeps `no` and `1.10` as typed."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from swiftguard.core import UserError
from swiftguard.documents import nodes
from swiftguard.documents.limits import read_limited

T = TypeVar("T")


def read_values(path: Path, what: str) -> tuple[Value, dict[str, Any]]:
    """The file's top level, as typed and as YAML understands it. It is read once, so it may be a pipe."""
    place = f"{what} {path}"
    node = nodes.compose(read_limited(path, place), place)
    root = Value(node, "", place)
    root.refuse_repeated_keys()
    return root, nodes.construct(node, place)  # which also resolves the merge keys in the nodes


@dataclass(frozen=True)
class Value:
    node: yaml.Node
    place: str
    file: str  # as errors name it

    @property
    def line(self) -> int:
        return self.node.start_mark.line + 1

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_null(self) -> bool:
        return self.node.tag.endswith(":null")

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.file}, line {self.line}{', ' * bool(self.place)}{self.place}: {problem}")

    def refuse_repeated_keys(self) -> None:
        """YAML would keep the last one, and say nothing."""
        if isinstance(self.node, yaml.SequenceNode):
            for item in self.node.value:
                Value(item, "", self.file).refuse_repeated_keys()
        elif isinstance(self.node, yaml.MappingNode):
            seen = set()
            for key, value in self.node.value:
                name = Value(key, "", self.file)
                if name.text() in seen:
                    raise name.error(f"the key {name.text()!r} is given twice. Keep one.")
                seen.add(name.text())
                Value(value, "", self.file).refuse_repeated_keys()

    def entries(self) -> dict[str, Value]:
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("it must hold `key: value` pairs.")
        prefix = f"{self.place}." * bool(self.place)
        return {key.value: Value(value, prefix + key.value, self.file) for key, value in self.node.value}

    def fields(self, required: Sequence[str], optional: Sequence[str]) -> dict[str, Value]:
        entries, known = self.entries(), [*required, *optional]
        for key, value in entries.items():
            if key not in known:
                nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
                raise value.error(f"unknown key {key!r}. The nearest is {nearest!r}; the keys are {', '.join(known)}.")
        given = {key: value for key, value in entries.items() if not value.is_null}
        for key in required:
            if key not in given:
                raise self.error(f"`{key}` is missing. Add it{', as `format: 1`' * (key == 'format')}.")
        return given

    def items(self) -> list[Value]:
        if not isinstance(self.node, yaml.SequenceNode) or not self.node.value:
            raise self.error("it must be a list with at least one entry.")
        return [Value(item, f"{self.place}[{index}]", self.file) for index, item in enumerate(self.node.value)]

    def text(self) -> str:
        if isinstance(self.node, yaml.ScalarNode):
            # JSON escapes an emoji as two surrogates. One alone can only stand for a byte that is not UTF-8.
            text = str(self.node.value).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
            if not re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
                return text
        raise self.error("it must be plain text. Put it in quotes if it holds brackets or a colon.")

    def whole_number(self, least: int) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", text := self.text()) or int(text) < least:
            raise self.error(f"{text!r} is not a whole number of {least} or more. Correct it.")
        return int(text)

    def parsed(self, parse: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parse(text)
        except UserError as error:
            raise self.error(str(error)) from None
