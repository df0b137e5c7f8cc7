"""Inside a user's shell script: hand a Python process that looks like training over to swiftguard, before it starts."""

from __future__ import annotations

import os
import re
import sys

from ..shared.protocol import Takeover

DECLINED_VARIABLE = "SWIFTGUARD_DECLINED"  # holds the id of a process that swiftguard has looked at and handed back

_TRAINING = re.compile(
    rb"per.device.train.batch.size|TrainingArguments|HfArgumentParser|TrlParser|transformers.*Trainer|\btrl\b"
)
_IMPORT = re.compile(rb"(?m)(?:^|;)[ \t]*(?:from|import) +(\w+)")
_MOST_SOURCE = 1 << 20


def take_over_if_training(takeover: Takeover) -> None:
    if os.environ.pop(DECLINED_VARIABLE, None) == str(os.getpid()):
        return
    if "LOCAL_RANK" in os.environ or not os.path.exists(takeover.command[-1]):
        return  # one rank of a launcher that is already running, or a process on another node
    with open("/proc/self/cmdline", "rb") as file:
        argv = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    if _may_be_training(argv[1:], takeover.launchers):
        command = [*takeover.command, sys.executable, *argv[1:]]
        os.execve(command[0], command, {**os.environ, DECLINED_VARIABLE: str(os.getpid())})


def _may_be_training(arguments: list[str], launchers: str) -> bool:
    """Generous, since swiftguard hands back what it does not recognise."""
    program = next((word for word in arguments if not word.startswith("-")), "")
    if "-c" in arguments[:2] or os.path.basename(program) == "swiftguard":
        return False
    is_launched = any(re.search(launchers, word) for word in arguments[:4])
    if is_launched or _TRAINING.search(os.fsencode(" ".join(arguments))):
        return True
    script = next((word for word in arguments if word.endswith(".py")), program)
    if "-m" in arguments[: arguments.index(program) if program else 0]:
        return program.partition(".")[0] not in ("pip", *getattr(sys, "stdlib_module_names", ()))
    if not os.path.isfile(script):
        return False
    try:
        with open(script, "rb") as file:
            source = file.read(_MOST_SOURCE)
    except OSError:
        return False
    imported = {os.fsdecode(name) for name in _IMPORT.findall(source)}
    folder = os.path.dirname(os.path.realpath(script))
    return bool(_TRAINING.search(source)) or any(_is_the_users(name, folder) for name in imported)


def _is_the_users(module: str, folder: str) -> bool:
    """Whether it lies outside the interpreter's own folders, and so may be where the Trainer is built."""
    from importlib.machinery import PathFinder

    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    own = [path for path in sys.path if path and not path.startswith(installed)]
    return PathFinder.find_spec(module, [folder, os.curdir, *own]) is not None
