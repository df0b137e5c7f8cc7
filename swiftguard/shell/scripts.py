"""A shell script: it runs once, and a swiftguard of its own takes over each training command in it (`takeover.py`)."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

import psutil

from swiftguard.core import Command, UserError
from swiftguard.frameworks.command.invocation import PLACING_VARIABLE
from swiftguard.report.console import Console
from swiftguard.run.channel import Channel
from swiftguard.run.request import Request, Result, TimedOut
from swiftguard.runtime.shared.codec import decode, encode
from swiftguard.runtime.shared.protocol import Ended, Line, TookOver
from swiftguard.shell.background import is_being_taken_over, seconds_to_start
from swiftguard.shell.interception import ENTRY, SESSION, intercepted
from swiftguard.shell.passing import tell_diagnosis
from swiftguard.shell.script_text import ScriptText
from swiftguard.store.files import writing
from swiftguard.supervise import Launch, PassThrough, Signals
from swiftguard.supervise.devices import Monitor
from swiftguard.supervise.scratch import temporary_folder

_HANDING_BACK_SECONDS = 0.2  # for a command that was already on its way through the shims
_RELAY_SECONDS = 0.02


class Script:
    def __init__(
        self, command: Command, request: Request, environ: Mapping[str, str], signals: Signals, console: Console
    ) -> None:
        self._command, self._request, self._environ = command, request, environ
        self._signals, self._console = signals, console
        self._text = ScriptText.of(command)
        self._warnings = self._text.check({**environ, **command.env})
        self._last_wanted: float | None = None
        self._announced = False
        self._subshells: set[psutil.Process] = set()

    def run(self) -> Result:
        for warning in self._warnings:
            self._console.warn(warning)
        launch, channel = self._supervise("run" if self._request.policy.train else "search")
        started, results = channel.events(TookOver), [decode(Result, end.result) for end in channel.events(Ended)]
        for result in results:
            self._text.show_edits(result.edits, self._console)
        if not started and self._signals.stop is None:
            tell_diagnosis(launch, self._console, "")
            missed = "nothing was searched" + " or limited" * bool(self._request.policy.memory_limit)
            self._console.say(f"the script reached no training command that swiftguard could take over, so {missed}")
        # A search stops the script at its training command.
        codes = [0 if results and not self._request.policy.train else launch.tree.exit_code]
        codes += [result.exit_code for result in results]
        if len(results) < len(started):
            codes.append(128 + (self._signals.stop or signal.SIGKILL))
        return replace(results[-1] if results else Result(0), exit_code=next(filter(None, codes), 0))

    def explain(self) -> dict[str, Any]:
        launch, channel = self._supervise("explain")
        if answer := self._answer(channel, "explained"):
            return answer
        from swiftguard.report import explanation

        note = f"the script ended, with exit code {launch.tree.exit_code}, before any training command"
        return {**explanation.explain(None, self._request.policy), "warnings": [*self._warnings, note]}

    def size(self) -> dict[str, Any]:
        launch, channel = self._supervise("size")
        if answer := self._answer(channel, "sized"):
            return answer
        raise UserError(f"the script ended, with exit code {launch.tree.exit_code}, before any training command.")

    def _answer(self, channel: Channel, done: str) -> dict[str, Any] | None:
        """About its first training command."""
        for end in channel.events(Ended):
            if end.explanation is None:
                raise UserError(f"the script's training command cannot be {done}; see above.", end.result["exit_code"])
            return {**end.explanation, "warnings": [*self._warnings, *end.explanation["warnings"]]}
        return None

    def _supervise(self, action: str) -> tuple[Launch, Channel]:
        deadline = time.monotonic() + (self._request.timeout or inf)
        only_reads = action in ("explain", "size")
        with temporary_folder() as folder:
            channel = Channel(folder / "channel")
            with writing(folder):
                self._write_session(folder, action)
                command = intercepted(self._command, self._environ, folder, only_reads=only_reads)
            output = PassThrough(stdout=2 if only_reads else 1)  # standard output is for the answer
            launch = Launch(command, self._environ, output, Monitor(), self._signals, ends_hangs=False)
            launch.is_held_open = lambda: self._has_background_training(launch, channel, folder)
            launch.is_saving = lambda: bool(_active(channel))  # each of those has its own deadline
            try:
                relayed = 0.0
                while not launch.is_over:
                    launch.pump()
                    if time.monotonic() - relayed > _RELAY_SECONDS:
                        relayed = time.monotonic()
                        self._relay(launch, channel)
                        if action != "run" and channel.events(Ended):
                            break
                    if time.monotonic() > deadline:
                        raise TimedOut
            finally:
                launch.kill()
            self._relay(launch, channel)
            if launch.has_spared_jobs:
                folder.joinpath(SESSION).unlink(missing_ok=True)
                time.sleep(_HANDING_BACK_SECONDS)
        return launch, channel

    def _write_session(self, folder: Path, action: str) -> None:
        """Paths are made absolute, since the script may change its folder."""
        state_dir, recipe = self._request.state_dir, self._request.recipe
        request = replace(
            self._request, state_dir=os.path.abspath(state_dir), recipe=recipe and os.path.abspath(recipe)
        )
        session = {"action": action, "request": encode(request), "path": self._environ.get("PATH"), "cwd": os.getcwd()}
        session["placing"] = {name: value for name, value in self._environ.items() if PLACING_VARIABLE.fullmatch(name)}
        folder.joinpath(SESSION).write_text(json.dumps(session))

    def _relay(self, launch: Launch, channel: Channel) -> None:
        channel.listen()
        for line in sorted(channel.take(Line), key=lambda line: line.time):
            if not launch.output.ends_a_line:
                self._console.end_line()
                launch.output.ends_a_line = True
            self._console.say_exactly(line.text, line.colour)
        active = _active(channel)
        launch.is_watched = not channel.events(TookOver)
        launch.also_signal = [event.pid for event in active]
        if any(event.ignores_hangup for event in active):
            self._signals.ignore_hangup()

    def _has_background_training(self, launch: Launch, channel: Channel, folder: Path) -> bool:
        if self._signals.stop is not None:
            return False
        left, active = launch.tree.processes(), _active(channel)
        if active and not self._announced:
            self._announced = True
            self._console.say("the script has ended, and its training goes on in the background: waiting for it")
        for event in active:
            with contextlib.suppress(psutil.Error):  # a subshell around the training may have more to run
                self._subshells |= set(psutil.Process(event.pid).parents()) & set(left)
        now = time.monotonic()
        if active or self._last_wanted is None or any(process.is_running() for process in self._subshells):
            self._last_wanted = now
        has_time = now - self._last_wanted < seconds_to_start(left, has_trained=bool(channel.events(TookOver)))
        return has_time or any(is_being_taken_over(process, str(folder / ENTRY)) for process in left)


def _active(channel: Channel) -> list[TookOver]:
    ended = {end.pid for end in channel.events(Ended)}
    return [event for event in channel.events(TookOver) if event.pid not in ended and psutil.pid_exists(event.pid)]
