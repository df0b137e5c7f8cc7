"""A trainer's arguments: its flags, and the config file that lies under or over them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from swiftguard.core import UserError
from swiftguard.documents import parse_document, to_json
from swiftguard.frameworks.command.files import ConfigFile, SideFiles
from swiftguard.frameworks.command.flags import Flag, Flags, Value, canonical

TRUE_WORDS = frozenset({"true", "yes", "t", "y", "1"})
FALSE_WORDS = frozenset({"false", "no", "f", "n", "0"})


class Precedence(Enum):
    FLAGS_WIN = "flags"
    FILE_WINS = "file"
    FILE_ONLY = "file only"


@dataclass
class Arguments:
    """Methods that take several names treat them as aliases: the first one that is given counts."""

    flags: Flags
    config: ConfigFile | None = None
    config_flag: Flag | None = None  # the item of `flags` whose first value names the file
    precedence: Precedence = Precedence.FLAGS_WIN
    problems: list[str] = field(default_factory=list)  # what the trainer itself will reject
    edits_the_file: bool = False  # a new value goes there, in place of any override: their syntax varies by version

    def names(self) -> list[str]:
        in_file = [canonical(str(key)) for key in self.config.content] if self.config else []
        typed = [item.name for item in self.flags.items if item.spelling and item is not self.config_flag]
        return [
            name for name in dict.fromkeys(in_file + typed) if not self.in_file(name) or self.values(name) is not None
        ]

    def given(self, *names: str) -> str | None:
        return next((name for name in names if self.values(name) is not None), None)

    def in_file(self, name: str) -> bool:
        """Whether the value that counts is the config file's."""
        if self.config is None:
            return False
        if self.precedence is Precedence.FILE_ONLY:
            return True
        return self._key(name) is not None and (self.precedence is Precedence.FILE_WINS or not self.flags.find(name))

    def values(self, name: str) -> list[str] | None:
        if self.config and self.in_file(name):
            value = self.config.content.get(self._key(name) or name)
            if value is None:
                return None
            return [_word(item) for item in value] if isinstance(value, list) else [_word(value)]
        item = self.flags.find(name)
        if item is None:
            return None
        return ["false"] if item.negated else item.values

    def is_null(self, name: str) -> bool:
        """Whether it is stated to have no value, which is not to leave it at its default."""
        return self.in_file(name) and self._key(name) is not None and self.values(name) is None

    def text(self, *names: str) -> str | None:
        name = self.given(*names)
        values = self.values(name) if name else None
        return values[0] if values else None

    def integer(self, *names: str, minimum: int | None = 1) -> int | None:
        name = self.given(*names)
        if name is None:
            return None
        number = whole_number(self._single(name))
        if number is None or (minimum is not None and number < minimum):
            self._reject(name, "a whole number" if minimum is None else f"a whole number of at least {minimum}")
            return None
        return number

    def number(self, name: str, default: float) -> float:
        text = self._single(name)
        try:
            return default if text is None else float(text)
        except ValueError:
            self._reject(name, "a number")
            return default

    def boolean(self, name: str, default: bool = False) -> bool:
        values = self.values(name)
        if values is None:
            return default
        word = (self._single(name) or "").lower() if values else "true"
        if word not in TRUE_WORDS | FALSE_WORDS:
            self._reject(name, "true or false")
            return default
        return word in TRUE_WORDS

    def mapping(self, name: str) -> dict[str, Any]:
        """The value of a flag that holds a JSON object."""
        text = self.text(name) or ""
        try:
            return parse_document(text.encode(errors="replace"), name, as_json=True) if text.strip() else {}
        except UserError:
            return {}

    def origin(self, *names: str) -> str:
        name = self.given(*names)
        if name is None:
            return "default"
        item = self.flags.find(name)
        if self.config and self.in_file(name):
            return f"{name} in {os.path.basename(self.config.path)}"
        return item.spelling if item else name

    def set(self, name: str, value: Value | dict[str, Any]) -> None:
        if self.edits_the_file:
            self.flags.remove(name)
        if self.config and (
            self.edits_the_file or (self.in_file(name) and self.precedence is not Precedence.FLAGS_WIN)
        ):
            self.config.set(name, value)
        elif self.text(name) != _word(value):
            self.flags.set(name, _word(value) if isinstance(value, dict) else value)

    def replace(self, name: str, value: Value) -> None:
        """Only where the user gave it, which proves that this trainer has the flag."""
        if self.given(name):
            self.set(name, value)

    def remove(self, *names: str) -> None:
        self.flags.remove(*names)
        if self.config:
            for name in names:
                self.config.remove(name)

    def words(self, side: SideFiles) -> list[str]:
        if self.config and self.config_flag and self.config.edited:
            self.config_flag.values[0] = self.config.copy_to(side)
        return self.flags.words()

    def _key(self, name: str) -> str | None:
        return self.config.keys.get(name) if self.config else None

    def _single(self, name: str) -> str | None:
        """Several values come as one text, which is no number. Other words after a flag may be the program's own."""
        values = self.values(name) or []
        if len(values) > 1 and (self.in_file(name) or not isinstance(as_scalar(values[1].strip(",")), str)):
            return " ".join(values)
        return self.text(name)

    def _reject(self, name: str, expected: str) -> None:
        given = f"{self.origin(name)} is {self._single(name) or ''!r}, which is not "
        if not any(problem.startswith(given) for problem in self.problems):
            self.problems.append(given + expected)


def whole_number(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    try:
        return int(str(value))
    except ValueError:
        return None


def as_scalar(text: str, *, any_number: bool = True) -> Any:
    """A flag's value as a config file holds it. Without `any_number`, a float must print as it was typed."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"0|-?[1-9]\d{0,18}", text):
        return int(text)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text) and (any_number or str(float(text)) == text):
        return float(text)
    return text


def _word(value: object) -> str:
    return to_json(value) if isinstance(value, dict) else str(value)
