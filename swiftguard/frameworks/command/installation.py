"""The package versions beside the interpreter that would run a program, found without importing any of them."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from swiftguard.frameworks.command.files import absolute, head_of
from swiftguard.frameworks.command.launchers import PYTHON
from swiftguard.frameworks.command.wrappers import CommandEnvironment

Version = tuple[int, ...]

PACKAGES = (
    *("ms-swift", "transformers", "torch", "accelerate", "deepspeed", "peft", "trl", "vllm"),
    *("qwen-vl-utils", "flash-attn", "bitsandbytes", "liger-kernel", "llamafactory", "axolotl"),
)
QUERY_SECONDS = 2
_MARK = "swiftguard-paths"
_QUERY = f"import sys; print('\\n'.join(['', '{_MARK}', sys.version.split()[0]] + sys.path))"


def parse_version(text: str | None) -> Version | None:
    match = re.match(r"\d{1,6}(\.\d{1,6}){0,2}", text or "")
    return (*map(int, match[0].split(".")), 0, 0)[:3] if match else None


def installed_versions(program: str, environment: CommandEnvironment) -> dict[str, str]:
    """Empty when the environment could not be inspected."""
    executable = environment.which(program)
    if executable is None and not program.endswith(".py"):
        return {}
    interpreter = interpreter_of(program, environment)
    python, folders = _ask(interpreter, environment) if interpreter else (None, [])
    extra = environment.variables().get("PYTHONPATH", "").split(os.pathsep)
    versions = _list_packages([*(absolute(folder, environment.cwd) for folder in extra if folder), *folders])
    if not versions.keys() & {"ms-swift", "transformers"}:
        for site in _sites_beside(executable, interpreter):
            versions = _list_packages([str(site)]) | versions
            python = python or site.parent.name.removeprefix("python")
    return {"python": python, **versions} if python else versions


def sites_of(program: str, environment: CommandEnvironment) -> list[Path]:
    """Found without starting the interpreter."""
    return _sites_beside(interpreter_of(program, environment))


def shebang(path: str) -> list[str]:
    """The interpreter that a script names and its arguments, past any `env`."""
    line = head_of(path, 512).removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0]
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") and b"\0" not in line else []
    if words and os.path.basename(words[0]) == "env":
        return [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    return words


def interpreter_of(program: str, environment: CommandEnvironment) -> str | None:
    executable = environment.which(program)
    if executable is None:
        return environment.which("python")
    if PYTHON.fullmatch(os.path.basename(executable)):
        return executable
    named = [word for word in shebang(executable)[:1] if PYTHON.fullmatch(os.path.basename(word))]
    folders = (os.path.dirname(executable), os.path.dirname(os.path.realpath(executable)))
    beside = [os.path.join(folder, name) for folder in folders for name in ("python", "python3")]
    return next(filter(None, map(environment.which, named + beside)), None)


def _ask(interpreter: str, environment: CommandEnvironment) -> tuple[str | None, list[str]]:
    # A script that is merely called python may do anything when run. A version manager's shim is safe.
    if shebang(interpreter) and os.path.basename(os.path.dirname(interpreter)) != "shims":
        return None, []
    import subprocess

    # Without PYTHONPATH, so that no sitecustomize on it runs.
    variables = {name: value for name, value in environment.variables().items() if name != "PYTHONPATH"}
    try:
        answer = subprocess.run(
            [interpreter, "-c", _QUERY],
            cwd=environment.cwd,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=QUERY_SECONDS,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None, []
    lines = os.fsdecode(answer.stdout).partition(f"{_MARK}\n")[2].splitlines()
    return (lines[0], [line for line in lines[1:] if line]) if lines else (None, [])


def _sites_beside(*executables: str | None) -> list[Path]:
    prefixes = dict.fromkeys(Path(executable).parent.parent for executable in executables if executable)
    return [site for prefix in prefixes for site in sorted(prefix.glob("lib/python*/site-packages"))]


def _list_packages(folders: list[str]) -> dict[str, str]:
    from importlib.metadata import distributions

    versions = {}
    for name in sorted(PACKAGES):
        with contextlib.suppress(Exception):  # missing, or half installed: no reason to refuse the command
            versions[name] = next(filter(None, (found.version for found in distributions(name=name, path=folders))))
    return versions
