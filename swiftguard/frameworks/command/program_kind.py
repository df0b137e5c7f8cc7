"""Telling a shell script from a Python program. `programs` are the frameworks' own, which are in Python."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence

from swiftguard.core import Command
from swiftguard.frameworks.command.installation import shebang
from swiftguard.frameworks.command.launchers import is_launcher, split_launcher
from swiftguard.frameworks.command.wrappers import unwrap

SHELLS = frozenset({"bash", "sh", "dash", "zsh"})


def is_shell_script(
    argv: Sequence[str], cwd: str | os.PathLike[str], environ: Mapping[str, str], programs: Collection[str]
) -> bool:
    environment, words = unwrap(argv, os.fspath(cwd), environ, {})
    if not words or is_launcher(words[0], programs):
        return False
    if os.path.basename(words[0]) in SHELLS:
        return _has_operand(words[1:])
    executable = environment.which(words[0])
    if executable is None:
        return False
    interpreter = shebang(executable)
    return os.path.basename(interpreter[0]) in SHELLS if interpreter else executable.endswith(".sh")


def starts_a_python_program(command: Command, environ: Mapping[str, str], programs: Collection[str]) -> bool:
    """Itself, as `trl` does, or through another, as `srun python train.py` does. Only then may it be a training."""
    environment, words = unwrap(command.argv, command.cwd, environ, command.env)
    for start, word in enumerate(words):
        executable = environment.which(word)
        interpreter = shebang(executable)[:1] if executable else []
        if split_launcher(words[start:], programs) or any(is_launcher(name, programs) for name in interpreter):
            return True
    return False


def _has_operand(arguments: list[str]) -> bool:
    words = iter(arguments)
    for word in words:
        if not word.startswith(("-", "+")):
            return True
        if re.fullmatch(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file", word):
            next(words, None)
    return False
