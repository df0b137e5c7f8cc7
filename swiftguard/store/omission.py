"""Taking the secrets out of a command by its structure. Whatever is not named as left out stays exactly as it was."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from swiftguard.core import Command, UserError
from swiftguard.documents import DOCUMENT_SUFFIXES, parse_document, to_json, to_text
from swiftguard.store.secret_names import ISSUED, is_secret, looks_generated
from swiftguard.store.urls import tokens_in_paths, without_access

_FLAG = r"--?[A-Za-z][\w.-]*"
# --flag=..., VARIABLE=... and a.key=value. A sentence that happens to begin with `word=` is none of them.
_ASSIGNMENT = r"(?s)(--?[\w.-]+|[A-Z_][A-Z\d_]*|\+*[\w.-]+(?==(?:[^\s,;]*$|\{)))=(.*)"
_PAIRS = r"[\w.-]+=[^\s,;]*(?:[,; ]+[\w.-]+=[^\s,;]*)*[,;]?"
_HEADER = r"([A-Za-z]+(?:-\w+)+|Authorization|Cookie): *(\S.*)"
_SCHEME = r"(?:Bearer|Basic|Token) +"
_ISSUED_ALONE = rf"(?<![\w/.-]){ISSUED}(?![\w/-]|\.\w)"  # not as a part of a file's name
_GONE: Any = object()


class Omission:
    """Collects the `names` and `values` of what it leaves out. `known` are secrets that were found elsewhere."""

    def __init__(self, known: Collection[str] = ()) -> None:
        self.names: list[str] = []
        self.values: set[str] = set()
        self._known = [value for value in known if looks_generated(value)]

    def from_command(self, command: Command) -> Command:
        argv = self._from_words(command.argv)
        env = self.from_mapping(command.env)
        files = {path: self.from_file(path, text) for path, text in command.files.items()}
        return replace(command, argv=argv, env=env, files=files)

    def from_file(self, path: str, text: str) -> str:
        suffix = os.path.splitext(path)[1].lower()
        if suffix in DOCUMENT_SUFFIXES:
            with contextlib.suppress(UserError):
                content = parse_document(text.encode(errors="replace"), path, as_json=suffix == ".json")
                before = len(self.names)
                kept = self.from_mapping(content)
                return to_text(kept, suffix) if len(self.names) > before else text
        return text

    def from_mapping(self, mapping: Mapping[Any, Any], owner: str = "") -> dict[Any, Any]:
        """`owner` is the flag, variable or key whose text holds the mapping."""
        kept = {key: self._from_value(str(key), value, owner) for key, value in mapping.items()}
        return {key: value for key, value in kept.items() if value is not _GONE}

    def _from_words(self, argv: Sequence[str]) -> tuple[str, ...]:
        kept = list(argv[:1])
        for first, *rest in _by_flag(argv[1:]):
            if not re.fullmatch(_FLAG, first):
                kept += self._from_operands("the command", [first, *rest])
            elif rest and is_secret(first, rest[0]):
                self._leave_out(first, rest[0])
                kept += self._from_operands("the command", rest[1:])
            elif (values := self._from_operands(first, rest)) or not rest:
                kept += [first, *values]
            elif not self.names[-1].endswith(first):
                self.names.append(first)
        return tuple(kept)

    def _from_operands(self, owner: str, words: Sequence[str]) -> list[str]:
        kept = []
        for word in words:
            if pair := re.fullmatch(_ASSIGNMENT, word):
                value = self._from_value(pair[1], pair[2])
                kept.append(value if value is _GONE else f"{pair[1]}={value}")
            else:
                kept.append(self._from_text(owner, word))
        return [word for word in kept if word is not _GONE]

    def _from_value(self, name: str, value: Any, owner: str = "") -> Any:
        label = f"{name} in {owner}" if owner else name
        if isinstance(value, dict):
            return self.from_mapping(value, owner)
        if isinstance(value, (list, tuple)):
            items = [item for item in (self._from_value(name, item, owner) for item in value) if item is not _GONE]
            return items if items or not value else _GONE
        if is_secret(name, str(value)):
            return self._leave_out(label, str(value))
        return self._from_text(label, value) if isinstance(value, str) else value

    def _from_text(self, owner: str, text: str) -> Any:
        """A value whose name is harmless may have parts with names of their own."""
        before = len(self.names)
        if (structure := _structure_in(text)) is not None:
            kept = self._from_value("item", structure, owner)
            return text if len(self.names) == before else kept if kept is _GONE else to_json(kept)
        if re.match(f"{_FLAG}[ =]", text):
            with contextlib.suppress(ValueError):
                words = self._from_words(["", *shlex.split(text)])[1:]
                return text if len(self.names) == before else shlex.join(words) or _GONE
        text, removed = without_access(text)
        for part, value in removed:
            self._leave_out(f"{part} in {owner}", value)
        if re.fullmatch(_PAIRS, text):
            text = re.sub(r"([\w.-]+)=([^,; ]*)[,; ]*", lambda pair: self._from_pair(owner, pair), text)
            if not text:
                return _GONE
        if (header := re.fullmatch(_HEADER, text)) and is_secret(header[1], header[2]):
            return self._leave_out(f"{header[1]} in {owner}", header[2])
        if issued := re.search(_ISSUED_ALONE, text) or re.fullmatch(r"Bearer \S{8,}", text):
            return self._leave_out(owner, issued[0])
        if tokens := tokens_in_paths(text):  # without it, the URL leads elsewhere
            self.values.update(tokens)
            return self._leave_out(owner, tokens[0])
        if known := next((value for value in self._known if value in text), None):
            return self._leave_out(owner, known)
        return text

    def _from_pair(self, owner: str, pair: re.Match[str]) -> str:
        if not is_secret(pair[1], pair[2]):
            return pair[0]
        self._leave_out(f"{pair[1]} in {owner}", pair[2])
        return ""

    def _leave_out(self, name: str, value: str) -> Any:
        self.names.append(name)
        self.values.add(re.sub(f"^{_SCHEME}", "", value))
        return _GONE


def _by_flag(words: Sequence[str]) -> list[list[str]]:
    """Each flag with the words up to the next one."""
    groups: list[list[str]] = []
    for word in words:
        if not groups or (re.match(f"{_FLAG}(?:=|$)", word) and not _is_awaited(groups[-1], word)):
            groups.append([])
        groups[-1].append(word)
    return groups


def _is_awaited(group: list[str], word: str) -> bool:
    """A secret may begin with a dash."""
    return len(group) == 1 and not word.startswith("--") and len(word) > 2 and is_secret(group[0], word)


def _structure_in(text: str) -> dict[Any, Any] | list[Any] | None:
    """JSON, or its spelling in Python or YAML."""
    if re.match(r"\s*(?:\{|\[\s*\{)", text):
        import ast

        for parse in (json.loads, ast.literal_eval, lambda flow: parse_document(flow.encode(), "", as_json=False)):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, UserError):
                if isinstance(structure := parse(text.strip()), (dict, list)):
                    return structure
    return None
