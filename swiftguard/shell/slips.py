"""Slips in a shell script by which a flag or a variable never reaches its command."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

from swiftguard.frameworks.command.invocation import SHAPING_VARIABLE

# Enough of the shell's grammar to tell where a command ends. What may span lines is one token.
_TOKEN = re.compile(
    r"""(?P<joined>\\\n)
      | (?P<stray>\\[^\S\n]+(?=\#|$))
      | (?P<comment>(?<![^\s;])\#.*)
      | (?P<end>\n)
      | (?P<space>[^\S\n]+)
      | (?<!<)<<-?[ ]*['"\\]?(?P<tag>[A-Za-z_]\w*)['"]?(?s:.*?)(?:^\t*(?P=tag)$|\Z)  # a here-document
      | =\((?:\#.*|"[^"]*"|'[^']*'|\([^()]*\)|[^()"'\#])*\)?  # an array
      | '[^']*' | "(?:[^"\\]|\\(?s:.))*" | `[^`]*` | \\. | [\w./:,-]+ | .""",
    re.VERBOSE | re.MULTILINE,
)
_FLAG = re.compile(r"(--[A-Za-z][\w.-]*)(?:$|=[^)]*$)")  # and not a pattern of `case`
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=")

# What ends a command that was meant to go on, and the fix.
_SPACE = "a space after the backslash", "Make the backslash the line's last character"
_COMMENT = "a comment", "Move the comment out of the command"
_BLANK = "an empty line", "Remove that line"
_NO_BACKSLASH = "a missing backslash", "End the line with one"


@dataclass
class _Line:
    """A line, with those that backslashes join to it."""

    first: int
    last: int = 0
    words: list[str] = field(default_factory=list)
    cut: tuple[str, str] | None = None

    @property
    def leading_flag(self) -> str | None:
        found = _FLAG.match(self.words[0])
        return found[1] if found and self.words[1:2] not in (["|"], [")"]) else None


def find_slips(script: str, environ: Mapping[str, str]) -> list[str]:
    lines = [line for line in _lines(f"{script}\n") if line.words]
    slips = []
    for line, following in zip_longest(lines, lines[1:]):
        cause, fix = line.cut or _NO_BACKSLASH
        cut = f"line {line.last}: the command is cut short by {cause}"
        if following and (flag := following.leading_flag):
            slips.append(f"{cut}, so {flag} and the flags after it never reach it. {fix}.")
        elif names := _unexported(line, script, environ):
            how = f"{cut}, so" if line.cut else f"line {line.first}: without `export`,"
            slips.append(f"{how} {' and '.join(names)} cannot reach the trainer. {fix if line.cut else 'Add it'}.")
        elif line.cut is _SPACE:
            slips.append(f"{cut}. {fix}.")
    return slips


def _lines(script: str) -> Iterator[_Line]:
    number, line = 1, _Line(1)
    in_word = is_joined = False  # is_joined: nothing has followed the last backslash yet
    for token in _TOKEN.finditer(script):
        kind = token.lastgroup
        if kind == "end":
            line.last, line.cut = number, line.cut or (_BLANK if is_joined else None)
            yield line
            line, is_joined = _Line(number + 1), False
        elif kind == "stray":
            line.cut = _SPACE
        elif kind == "comment":
            line.cut = line.cut or (_COMMENT if is_joined or token[0].rstrip().endswith("\\") else None)
        elif kind == "joined":
            is_joined = True
        elif kind != "space":
            line.words.append((line.words.pop() if in_word else "") + token[0][:80])
            is_joined = False
        in_word = kind in (None, "tag") or (in_word and kind == "joined")
        number += token[0].count("\n")


def _unexported(line: _Line, script: str, environ: Mapping[str, str]) -> list[str]:
    """Of a line that only assigns: the trainer's variables that the script does nothing else with."""
    assignments = [_ASSIGNMENT.match(word) for word in line.words]
    if not all(assignments) or re.search(r"\bset +(?:-\w*a|-o +allexport)", script):
        return []
    names = (found[1] for found in assignments if found and SHAPING_VARIABLE.fullmatch(found[1]))
    return [
        name
        for name in names
        if name not in environ
        and not re.search(rf"(?m)(?:\$\{{?|\(\(.*|^[^#\n]*\b(?:export|declare)\b.*)\b{name}\b", script)
    ]
