"""A shell script: it runs once, and a swiftguard of its own takes over each training command in it (`takeover.py`)."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

import swiftguard
from swiftguard.core import MIB, Command, UserError
from swiftguard.guard import hooks
from swiftguard.guard.channel import Channel, Event
from swiftguard.guard.entry import tell_diagnosis
from swiftguard.guard.request import Request, Result, TimedOut
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.store.codec import encode
from swiftguard.supervise import Launch, PassThrough, Signals
from swiftguard.supervise.devices import Monitor

_SHIMMED = ("swift", "megatron", "torchrun", "accelerate", "deepspeed")
# As bash functions these put the hooks back after `source activate` or `PYTHONPATH=.` has pushed them aside.
_WRAPPED = (*_SHIMMED, "python", "python3", "nohup")
_START_SECONDS = 5  # for a background job to reach its training command after the script has ended
_ENTRY = """import sys
sys.path[:0] = {path!r}
from swiftguard.guard.takeover import main
main({folder!r}, sys.argv[1:])
"""


class Script:
    def __init__(
        self, command: Command, request: Request, environ: Mapping[str, str], signals: Signals, console: Console
    ) -> None:
        self._command, self._request, self._environ = command, request, environ
        self._signals, self._console = signals, console
        candidates = (Path(command.cwd, word) for word in command.argv if len(word) < 4096)
        self._path = next((path for path in candidates if _is_script_file(path)), None)
        self._lines_shown = 0
        self._ended_at: float | None = None
        self._announced = False
        self._wanted: list[psutil.Process] = []

    def run(self) -> Result:
        launch, channel = self._supervise("run" if self._request.policy.train else "search")
        results = channel.events("result")
        for result in results:
            self._show_edits(result["edits"])
        if not channel.events("started") and self._signals.stop is None:
            tell_diagnosis(launch, self._console, "")
            self._console.say(
                "the script reached no training command that swiftguard could take over, so nothing was searched"
            )
        # A search stops the script at its training command.
        own = 0 if results and not self._request.policy.train else launch.tree.exit_code or 0
        trainings = [result["exit_code"] for result in results]
        if len(results) < len(channel.events("started")):
            trainings.append(128 + (self._signals.stop or 9))
        exit_code = own or next(filter(None, trainings), 0)
        last = results[-1] if results else {}
        return Result(
            exit_code, folder=last.get("folder"), recipe_path=last.get("recipe_path"), recipe=last.get("recipe")
        )

    def explain(self) -> dict[str, Any]:
        launch, channel = self._supervise("explain")
        for result in channel.events("result"):
            if "explanation" not in result:
                raise UserError(
                    "the training command of the script cannot be explained; see above.", result["exit_code"]
                )
            return dict(result["explanation"])
        from swiftguard.report import explanation

        note = f"the script ended, with exit code {launch.tree.exit_code}, before any training command"
        return {**explanation.explain(None, self._request.policy), "warnings": [note]}

    def _supervise(self, action: str) -> tuple[Launch, Channel]:
        self._check_text()
        deadline = time.monotonic() + (self._request.timeout or float("inf"))
        with tempfile.TemporaryDirectory(prefix="swiftguard-") as folder:
            channel = Channel(Path(folder, "channel"))
            output = PassThrough(stdout=2 if action == "explain" else 1)  # standard output is for the explanation
            launch = Launch(
                self._hooked(Path(folder), action), self._environ, output, Monitor(), self._signals, ends_hangs=False
            )
            launch.is_held_open = lambda: self._has_background_training(launch, channel)
            try:
                while not launch.is_over:
                    launch.pump()
                    self._relay(launch, channel)
                    if action != "run" and channel.events("result"):
                        launch.kill()
                    if time.monotonic() > deadline:
                        raise TimedOut
            finally:
                launch.kill()
            self._relay(launch, channel)
        return launch, channel

    def _hooked(self, folder: Path, action: str) -> Command:
        request = self._request
        request = replace(
            request,
            state_dir=os.path.abspath(request.state_dir),
            recipe=request.recipe and os.path.abspath(request.recipe),
        )
        session = {"action": action, "request": encode(request), "path": self._environ.get("PATH")}
        folder.joinpath("session.json").write_text(json.dumps(session))
        entry = folder / "takeover.py"
        # Isolated, so that what the script does to PYTHONPATH cannot break swiftguard.
        path = [str(Path(swiftguard.__file__).parent.parent), *(os.path.abspath(entry) for entry in sys.path[1:])]
        entry.write_text(_ENTRY.format(path=path, folder=str(folder)))
        takeover = [sys.executable, "-I", "-S", str(entry)]
        shims = folder / hooks.SHIM_MARK
        shims.mkdir()
        for name in _SHIMMED:
            shims.joinpath(name).write_text(f'#!/bin/sh\nexec {shlex.join([*takeover, name])} "$@"\n')
            shims.joinpath(name).chmod(0o755)
        env = {
            **self._command.env,
            "PATH": os.pathsep.join((str(shims), {**self._environ, **self._command.env}.get("PATH", os.defpath))),
        }
        restore = f'PATH={shlex.quote(str(shims))}:"$PATH" PYTHONPATH={shlex.quote(hooks.BOOT_FOLDER)}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        for name in _WRAPPED:
            if f"BASH_FUNC_{name}%%" not in self._environ:
                env[f"BASH_FUNC_{name}%%"] = f'() {{ {restore} command {name} "$@"\n}}'
        return hooks.with_hooks(replace(self._command, env=env), self._environ, {"takeover": {"command": takeover}})

    def _relay(self, launch: Launch, channel: Channel) -> None:
        channel.listen()
        lines = sorted(channel.events("line"), key=lambda line: line["time"])
        for line in lines[self._lines_shown :]:
            self._console.say(line["text"], line["colour"])
        self._lines_shown = len(lines)
        active = self._active(channel)
        launch.also_signal = [event["pid"] for event in active]
        if any(event["ignores_hangup"] for event in active):
            self._signals.ignore_hangup()

    @staticmethod
    def _active(channel: Channel) -> list[Event]:
        ended = {result["source"] for result in channel.events("result")}
        return [
            event
            for event in channel.events("started")
            if event["source"] not in ended and psutil.pid_exists(event["pid"])
        ]

    def _has_background_training(self, launch: Launch, channel: Channel) -> bool:
        if self._signals.stop is not None:
            return False
        self._ended_at = self._ended_at or time.monotonic()
        tree = launch.tree.processes()
        for event in self._active(channel):
            if not self._announced:
                self._console.say("the script has ended, and its training goes on in the background: waiting for it")
            self._announced, self._ended_at = True, time.monotonic()
            with contextlib.suppress(psutil.Error):  # a subshell around the training may have more to run
                self._wanted += [
                    parent
                    for parent in psutil.Process(event["pid"]).parents()
                    if parent in tree and parent not in self._wanted
                ]
        return (
            any(process.is_running() for process in self._wanted) or time.monotonic() - self._ended_at < _START_SECONDS
        )

    def _check_text(self) -> None:
        if self._path is None:
            return
        data, name = self._path.read_bytes(), shlex.quote(wording.short_path(self._path))
        if re.search(rb"\A[^\n]*\r\n|\\\r\n", data):
            raise UserError(
                f"{name} has Windows line ends (CRLF), which the shell misreads. Convert it: sed -i 's/\\r$//' {name}"
            )
        if data.startswith(b"\xef\xbb\xbf"):
            problem = f"{name} begins with a byte order mark (BOM), so the shell misreads its first line. Save it as UTF-8 without one."
            if data[3:4] not in (b"#", b"\n"):
                raise UserError(problem)
            self._console.warn(problem)

    def _show_edits(self, edits: Mapping[str, str]) -> None:
        if not edits:
            return
        where = wording.short_path(self._path) if self._path else "the script"
        self._console.say(f"to get this without swiftguard, change {where}:")
        for name, text in edits.items():
            found = list(self._lines_with(name))
            for number, line in found:
                self._console.say(f"  line {number}: {line}  →  {text}")
            if not found:
                self._console.say(f"  add{'' if name.startswith('--') else ', before the command: export'} {text}")

    def _lines_with(self, name: str) -> Iterator[tuple[int, str]]:
        pattern = re.compile(
            rf"""(?<![\w$-]){re.escape(name)}(?:[= ]+(?:\$\(+[^)]*\)+|"[^"]*"|'[^']*'|[^\s\\-][^\s\\]*))?(?![\w-])"""
        )
        with contextlib.suppress(OSError):
            for number, line in enumerate(
                self._path.read_text(errors="replace").splitlines() if self._path else (), start=1
            ):
                if not line.lstrip().startswith("#") and (match := pattern.search(line)):
                    yield number, match[0]


def _is_script_file(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size < 16 * MIB and b"\0" not in path.read_bytes()[:1024]
    except OSError:
        return False
