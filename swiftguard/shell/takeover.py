"""Inside a shell script, in the place of one command: guard it if it trains, and otherwise become it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import signal
import stat
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from swiftguard import frameworks
from swiftguard.core import EXIT_NOT_FOUND, Command, UserError
from swiftguard.frameworks.command.installation import shebang
from swiftguard.frameworks.command.invocation import PLACING_VARIABLE
from swiftguard.report import wording
from swiftguard.report.console import Console, drop_unwritten
from swiftguard.run import hooks
from swiftguard.run.request import Request, Result
from swiftguard.runtime.attach.channel import Channel
from swiftguard.runtime.attach.takeover import DECLINED_VARIABLE
from swiftguard.runtime.shared.codec import decode, encode
from swiftguard.runtime.shared.protocol import Ended, Line, TookOver
from swiftguard.shell import entry, servers
from swiftguard.shell.interception import SESSION
from swiftguard.store.files import is_stream
from swiftguard.store.recipe import check_replaceable


class _Relay(Console):
    """Speaks through the outer swiftguard, since the script may have sent this command's output to a file."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.send = Channel(str(folder / "channel")).try_to_send
        self._is_terminal = self._has_colour = False
        self._has_log = False
        with contextlib.suppress(OSError):
            self._has_log = stat.S_ISREG(os.fstat(2).st_mode)

    def end_line(self) -> None:
        if self._has_log:
            super().end_line()

    def say_exactly(self, text: str, colour: str | None = None) -> None:
        self._last_line = time.monotonic()
        self.send(Line(self._last_line, text, colour))
        if self._has_log:
            super().say_exactly(text)


def main(session_folder: str, argv: list[str]) -> NoReturn:
    folder = Path(session_folder)
    environ = hooks.own_environment()
    try:
        session = json.loads(folder.joinpath(SESSION).read_text())
    except FileNotFoundError:  # a background job, whose script has just ended
        _become(argv, environ)
    # The devices and ports that the script chose count as typed, so that the recipe keeps them.
    placing = {name: value for name, value in environ.items() if PLACING_VARIABLE.fullmatch(name)}
    chosen = {name: value for name, value in placing.items() if value != session["placing"].get(name)}
    try:
        command = Command(_as_typed(argv, environ, session["path"]), chosen, os.getcwd())
    except FileNotFoundError:  # the script stands in a deleted folder, where nothing can be searched
        _become(argv, environ)
    servers.note_server(argv, environ, folder)
    training = None
    with contextlib.suppress(UserError):  # a broken config file is reported below
        if "LOCAL_RANK" in environ or (training := frameworks.read(command, environ, None, versions={})) is None:
            _become(argv, environ)
    console, request = _Relay(folder), decode(Request, session["request"])
    wording.show_paths_from(session["cwd"])
    console.send(TookOver(os.getpid(), signal.getsignal(signal.SIGHUP) is signal.SIG_IGN))
    result, explanation = Result(0), None

    def clashes() -> list[str]:
        """Asked as late as can be, since a server in the background may have only just started."""
        return servers.shared_devices(training.job, folder) if training else []

    try:
        if session["action"] in ("explain", "size"):
            os.environ.clear()
            os.environ.update(environ)
        if session["action"] == "explain":
            explanation = entry.explain(command, request.policy, console)
            explanation["warnings"] += clashes()
        elif session["action"] == "size":
            explanation = entry.size(command, console)
        else:
            for warning in clashes():
                console.warn(warning)
            result = entry.guard(command, _numbered(replace(request, timeout=None), folder), console, environ)
    except UserError as error:
        console.say(f"error: {error}", "red")
        result = Result(error.exit_code, error=console.hide(str(error)))
    console.send(Ended(os.getpid(), encode(replace(result, verdict=None)), explanation))
    while session["action"] != "run":  # the script must not go on as if it had trained
        time.sleep(60)
    if result.exit_code == 128 + signal.SIGINT:  # a shell stops at Ctrl-C only if its command died of it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    drop_unwritten()
    sys.exit(result.exit_code)


def _as_typed(argv: list[str], environ: dict[str, str], outer_path: str | None) -> tuple[str, ...]:
    """A program's bare name, unless the script's own PATH is needed to find it: the recipe has to run without that."""
    if len(argv) > 1 and os.path.basename(argv[1]) in frameworks.PROGRAMS and _is_run_by(argv[1], argv[0]):
        argv = argv[1:]
    found = shutil.which(argv[0], path=environ.get("PATH")) or argv[0]
    name = os.path.basename(found)
    is_on_both_paths = shutil.which(name, path=outer_path) == found == shutil.which(name, path=environ.get("PATH"))
    return name if is_on_both_paths else found, *argv[1:]


def _is_run_by(program: str, interpreter: str) -> bool:
    """Whether running `program` by itself starts the same Python."""
    named = shebang(program)[:1] if os.access(program, os.X_OK) and "/" in program else []
    return any(os.path.dirname(word) in ("", "/bin", os.path.dirname(interpreter)) for word in named)


def _numbered(request: Request, folder: Path) -> Request:
    """A second training command gets a recipe of its own."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            folder.joinpath(f"training-{number}").mkdir()
            break
    if request.recipe is None or number == 1 or is_stream(first := Path(request.recipe)):
        return request
    path = first.with_name(f"{first.stem}-{number}{first.suffix}")
    check_replaceable(path)
    return replace(request, recipe=str(path))


def _become(argv: list[str], environ: dict[str, str]) -> NoReturn:
    """With the hooks still in place, since what it starts may train."""
    program = shutil.which(argv[0], path=environ.get("PATH"))
    if program is None:
        sys.stderr.write(f"{argv[0]}: command not found\n")
        sys.exit(EXIT_NOT_FOUND)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, [program, *argv[1:]], {**os.environ, DECLINED_VARIABLE: str(os.getpid())})
