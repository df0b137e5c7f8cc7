"""Keeping tokens, keys and passwords out of everything that is stored or shown."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from swiftguard.core import Command, UserError
from swiftguard.documents import DOCUMENT_SUFFIXES, read_document
from swiftguard.store.omission import Omission
from swiftguard.store.secret_names import ISSUED, is_secret
from swiftguard.store.urls import tokens_in_paths, without_access

MASK = "[secret]"

_NAME = r"[\w-]{0,40}(?i:token|key|secret|pass|pwd|pat\b|cred|webhook|auth|cookie)[\w-]{0,30}"
_PAIR = (
    rf"""(?<![\w-])(?P<lead>(?P<name>--{_NAME}(?= )|{_NAME}(?=\\?["']? ?[:=]))(?:\\?["']? ?[:=] ?| )"""
    r"""(?P<quote>\\?["'])?(?:(?:Bearer|Basic) )?)"""
    r"""(?P<value>(?(quote)(?:(?!(?P=quote))(?:\\.|[^\\\r\n])){4,2000}"""
    r"""|(?!--|\[secret)[^\s"',;&{}\])]{4,}))"""
)
_SHORTEST = 6  # a shorter value would be found all over a log
_DISTINCTIVE = 12  # a shorter one may also be the name of a user or a folder
_LARGEST_CONFIG = 256 << 10  # a larger file is data


class Secrets:
    """Of one command, its config files and its environment."""

    def __init__(self, command: Command, environ: Mapping[str, str]) -> None:
        self._command, self._environ = command, environ

    def strip(self, command: Command) -> tuple[Command, list[str]]:
        """For what is to run again: the command, and the names of what was left out of it."""
        omission = Omission(self._values)
        return omission.from_command(command), list(dict.fromkeys(omission.names))

    def hide(self, text: str) -> str:
        """For what is only read, such as a log: it has no structure, so patterns mask whatever may be a secret."""
        text = without_access(text)[0]
        for token in tokens_in_paths(text):
            text = text.replace(token, MASK)
        for value in self._spellings:
            if value in text:
                alone = rf"(?<![\w/.-]){re.escape(value)}(?![\w/-]|\.\w)"
                text = text.replace(value, MASK) if len(value) >= _DISTINCTIVE else re.sub(alone, MASK, text)
        return re.sub(_PAIR, _masked, re.sub(rf"(?<![\w-]){ISSUED}", MASK, text))

    @functools.cached_property
    def _spellings(self) -> list[str]:
        """Escaped up to twice, as in JSON that holds a command line. Longest first, since one may hold another."""
        found = {twice for value in self._values for once in _escaped(value) for twice in _escaped(once)}
        return sorted((text for text in found if len(text) >= _SHORTEST), key=len, reverse=True)

    @functools.cached_property
    def _values(self) -> list[str]:
        omission = Omission()
        omission.from_mapping(self._environ)
        omission.from_command(self._command)
        for word in self._command.argv:
            path = Path(self._command.cwd, os.path.expanduser(word.rpartition("=")[2]))
            with contextlib.suppress(OSError, UserError):
                if (
                    path.suffix.lower() in DOCUMENT_SUFFIXES
                    and path.is_file()
                    and path.stat().st_size < _LARGEST_CONFIG
                ):
                    omission.from_mapping(read_document(path, "the config"))
        return sorted(value for value in omission.values if len(value) >= _SHORTEST)


def _escaped(value: str) -> set[str]:
    """As it is, and as Python, JSON, a shell and a URL write it."""
    return {
        value,
        repr(value)[1:-1],
        repr(value + '"')[1:-2],  # beside a double quote, Python escapes the single ones
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        value.replace("'", "'\"'\"'"),
        value.replace("'", "'\\''"),
        quote(value, safe="", errors="replace"),
        *re.split(r"[^\S ]", value),  # a tab or a line break has too many spellings to list
    }


def _masked(pair: re.Match[str]) -> str:
    return pair["lead"] + MASK if is_secret(pair["name"], pair["value"]) else pair[0]
