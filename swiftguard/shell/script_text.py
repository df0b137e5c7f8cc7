"""A shell script's text. It is only checked for what a shell misreads, and searched for lines to change."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from swiftguard.core import MIB, Command, UserError
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.shell.slips import find_slips

_BOM = b"\xef\xbb\xbf"
_VALUE = r"""(?:\$\(+[^)]*\)+|"[^"]*"|'[^']*'|[^\s\\)"';&|>-][^\s\\)"';&|>]*)"""


@dataclass(frozen=True)
class ScriptText:
    name: str = "the script"
    data: bytes = b""

    @classmethod
    def of(cls, command: Command) -> ScriptText:
        for word in command.argv:
            path = Path(command.cwd, word)
            try:
                if path.is_file() and path.stat().st_size < 16 * MIB and b"\0" not in (data := path.read_bytes()):
                    return cls(wording.short_path(path), data)
            except OSError:
                continue
        return cls()

    def check(self, environ: Mapping[str, str]) -> list[str]:
        """Warnings. What cannot work at all is an error."""
        name = shlex.quote(self.name)
        warnings = [f"{name}, {slip}" for slip in find_slips(self.data.decode(errors="replace"), environ)]
        if re.search(rb"\A[^\n]*\r\n|\\\r\n", self.data):
            raise UserError(
                f"{name} has Windows line ends (CRLF), which the shell misreads. Convert it: sed -i 's/\\r$//' {name}"
            )
        if b"\r\n" in self.data:
            warnings.append(
                f"some lines of {name} end in CRLF, and the shell takes the CR for a part of their last word"
            )
        if b"\r" in self.data and b"\n" not in self.data:
            raise UserError(
                f"{name} ends its lines with CR alone, which the shell misreads. Save it with LF line ends."
            )
        if self.data.startswith(_BOM):
            problem = (
                f"{name} begins with a byte order mark (BOM), so the shell misreads its first line. "
                "Save it as UTF-8 without one."
            )
            if self.data[3:4] not in (b"#", b"\n"):
                raise UserError(problem)
            warnings.append(problem)
        return warnings

    def show_edits(self, edits: Mapping[str, str], console: Console) -> None:
        if edits:
            console.say(f"to get this without swiftguard, change {self.name}:")
        for name, text in edits.items():
            found = list(self._lines_with(name))
            for number, line in found:
                console.say(f"  line {number}: {line}  →  {text}")
            if not found:
                console.say(f"  add{'' if name.startswith('--') else ', before the command: export'} {text}")

    def _lines_with(self, name: str) -> Iterator[tuple[int, str]]:
        pattern = re.compile(rf"(?<![\w${{-]){re.escape(name)}(?![\w-])(?:[= ]+{_VALUE})?")
        for number, line in enumerate(self.data.decode(errors="replace").split("\n"), start=1):
            if not line.lstrip().startswith("#") and (match := pattern.search(line)):
                yield number, match[0]
