"""Command-line flags that can be edited in place and written back in the user's own spelling."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

Value = bool | int | float | str | list[str]

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=|\Z)")

# argparse takes any unambiguous prefix. Each name here has the shortest one that no other Trainer flag shares.
_SHORTEST_PREFIX = {
    "per_device_train_batch_size": "per_device_t",
    "per_device_eval_batch_size": "per_device_e",
    "gradient_accumulation_steps": "gradient_a",
    "sequence_parallel_size": "sequence_parallel_",
    "resume_from_checkpoint": "resume_from_c",
    "nproc_per_node": "nproc",
    "max_length": "max_len",
    "max_pixels": "max_pix",
    "max_steps": "max_step",
}
# HfArgumentParser gives a boolean that defaults to true a second flag, --no_NAME.
_NEGATABLE = frozenset({"gradient_checkpointing", "add_version", "check_model", "check_model_is_latest", "freeze_vit"})


@functools.cache  # every search for a flag asks it of all the others
def canonical(spelling: str) -> str:
    name = spelling.lstrip("-").replace("-", "_")
    for full, prefix in _SHORTEST_PREFIX.items():
        if name.startswith(prefix) and full.startswith(name):
            return full
    return name


@dataclass
class Flag:
    spelling: str  # empty for words that follow no flag
    values: list[str] = field(default_factory=list)
    joined: bool = False  # typed as --name=value
    may_negate: bool = False  # its program gives every switch a --no-NAME

    @property
    def negated(self) -> bool:
        name = canonical(self.spelling)
        return name.startswith("no_") and (self.may_negate or name[3:] in _NEGATABLE)

    @property
    def name(self) -> str:
        return canonical(self.spelling)[3 if self.negated else 0 :]

    def words(self) -> list[str]:
        if self.joined and len(self.values) == 1:
            return [f"{self.spelling}={self.values[0]}"]
        return [self.spelling, *self.values] if self.spelling else list(self.values)

    def assign(self, value: Value) -> None:
        if self.negated:
            if value is False:
                return
            self.spelling = "--" + self.spelling[len("--no_") :]
        if isinstance(value, bool):
            capitalised = bool(self.values) and self.values[0].istitle()
            self.values = [str(value) if capitalised else str(value).lower()]
        else:
            self.values = list(value) if isinstance(value, list) else [str(value)]


@dataclass
class Flags:
    items: list[Flag] = field(default_factory=list)

    @classmethod
    def parse(cls, words: Iterable[str]) -> Flags:
        """A trainer's arguments: a flag takes every word up to the next flag."""
        items: list[Flag] = []
        for word in words:
            if _FLAG.match(word):
                items.append(_flag(word))
            elif items and not items[-1].joined:
                items[-1].values.append(word)
            else:
                items.append(Flag("", [word]))
        return cls(items)

    @classmethod
    def parse_leading(cls, words: Sequence[str], switches: Collection[str]) -> tuple[Flags, list[str]]:
        """A launcher's options, of one value each unless in `switches`, and the words from its program on."""
        items: list[Flag] = []
        rest = list(words)
        while rest and rest[0].startswith("-"):
            item = _flag(rest.pop(0))
            items.append(item)
            if item.spelling == "--":
                break
            if not item.joined and item.name not in switches and rest:
                item.values.append(rest.pop(0))
        return cls(items), rest

    def find(self, *names: str) -> Flag | None:
        """The last of its repeats, which is the one that counts."""
        return next((item for item in reversed(self.items) if item.name in names), None)

    def first_operand(self) -> Flag | None:
        """The word before any flag, where a config file may stand."""
        return next((item for item in self.items[:1] if item.values and not item.spelling), None)

    def text(self, *names: str) -> str | None:
        item = self.find(*names)
        return item.values[0] if item and item.values else None

    def set(self, name: str, value: Value) -> None:
        item = self.find(name)
        if item is None:
            item = Flag(f"--{name}")
            ends_options = bool(self.items) and self.items[-1].spelling == "--"
            self.items.insert(len(self.items) - ends_options, item)
        item.assign(value)

    def remove(self, *names: str) -> None:
        self.items = [item for item in self.items if item.name not in names]

    def take(self, names: re.Pattern[str]) -> Flags:
        """Moves the flags with such a name into a list of their own."""
        taken = [item for item in self.items if names.fullmatch(item.name)]
        self.remove(*(item.name for item in taken))
        return Flags(taken)

    def words(self) -> list[str]:
        return [word for item in self.items for word in item.words()]


def _flag(word: str) -> Flag:
    spelling, equals, value = word.partition("=")
    return Flag(spelling, [value] if equals else [], joined=bool(equals))
