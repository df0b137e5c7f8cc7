"""Telling a shell script from a command that can be read."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from swiftguard.frameworks.installation import shebang
from swiftguard.frameworks.launchers import is_launcher
from swiftguard.frameworks.wrappers import unwrap

SHELLS = frozenset({"bash", "sh", "dash", "zsh"})


def is_shell_script(argv: Sequence[str], cwd: str | os.PathLike[str], environ: Mapping[str, str]) -> bool:
    surroundings, words = unwrap(argv, os.fspath(cwd), environ, {})
    if not words or is_launcher(words[0]):
        return False
    if os.path.basename(words[0]) in SHELLS:
        return _has_operand(words[1:])
    executable = surroundings.which(words[0])
    if executable is None:
        return False
    interpreter = shebang(executable)
    return os.path.basename(interpreter[0]) in SHELLS if interpreter else executable.endswith(".sh")


def _has_operand(arguments: list[str]) -> bool:
    words = iter(arguments)
    for word in words:
        if not word.startswith(("-", "+")):
            return True
        if re.fullmatch(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file", word):
            next(words, None)
    return False
