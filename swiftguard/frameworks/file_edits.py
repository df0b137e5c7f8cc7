"""Changed arguments, as the lines to edit in the user's own config file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from swiftguard.documents import to_json
from swiftguard.frameworks.command.arguments import Arguments, as_scalar
from swiftguard.frameworks.command.files import head_of

_MOST_TEXT = 1 << 20


@dataclass(frozen=True)
class FileEdits:
    path: str
    steps: tuple[str, ...]


def between(before: Arguments, after: Arguments) -> FileEdits | None:
    if before.config is None:
        return None
    path = before.config.path
    lines = [line.decode(errors="replace") for line in head_of(path, _MOST_TEXT).splitlines()]
    is_json = path.lower().endswith(".json")
    steps = []
    for name in dict.fromkeys((*before.names(), *after.names())):
        is_overridden = before.given(name) and not before.in_file(name)
        for keys, value in _differences(name, before, after):
            text = f"{to_json(keys[-1]) if is_json else keys[-1]}: {to_json(value)}"
            if is_overridden:
                steps.append(f"in the command, {'remove' if value is None else 'change'} {before.origin(name)}")
                steps[-1] += "" if value is None else f" to {to_json(value)}"
            elif number := _line_of(keys, lines):
                steps.append(f"line {number}: {f'remove {keys[-1]}' if value is None else text}")
            else:
                steps.append(f"add{''.join(f' under {key}' for key in keys[:-1])}: {text}")
    return FileEdits(path, tuple(steps)) if steps else None


def _differences(name: str, before: Arguments, after: Arguments) -> Iterator[tuple[tuple[str, ...], object]]:
    """Of a block, such as that of the variables, only the entries that differ. None: it is gone."""
    words, old, new = after.values(name), before.mapping(name), after.mapping(name)
    if old and new and before.in_file(name):
        yield from (((name, key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key))
    elif words != before.values(name):
        yield (name,), new or (None if words is None else as_scalar(" ".join(words)))


def _line_of(keys: tuple[str, ...], lines: list[str]) -> int | None:
    """Of the least indented mention, and the last of those, which is the one that counts."""
    start = 0
    for key in keys:
        pattern = re.compile(rf"""(?:^\W*?|[{{,]\s*)["']?\b{re.escape(key)}["']?\s*:""")
        mentions = ((pattern.search(line.partition("#")[0]), index) for index, line in enumerate(lines))
        found = [(-match.end(), index) for match, index in mentions if match and index >= start]
        if not found:
            return None
        start = max(found)[1]
    return start + 1
