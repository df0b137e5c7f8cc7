"""One run of a command, from its start until nothing of it is left but the user's own background jobs."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from pathlib import Path

from swiftguard.core import EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, MIB, Command, Failure, Kind, UserError
from swiftguard.diagnose import Scanner, advise
from swiftguard.runtime.shared import cgroups
from swiftguard.runtime.shared.oom_messages import UNDER_A_LIMIT, says
from swiftguard.supervise.devices import Monitor
from swiftguard.supervise.output import Output, PassThrough, give_up_stalled_streams
from swiftguard.supervise.signals import Signals
from swiftguard.supervise.tree import Tree

HANG_SECONDS = 25  # of silence after an OOM message, or three steps' time if that is longer
_IDLE_SHARE = 0.1  # of a core
_GRACE_SECONDS = 35  # after a signal to stop: torchrun gives its ranks 30
_SAVING_SECONDS = 600  # after that, for ranks that say that they are saving, though they may write nothing
_LEFTOVER_SECONDS = 3  # for what is still there when the command has ended
_WINDING_UP_SECONDS = 0.5  # before that: a `tee` or a tracker that is only flushing ends by itself
_NEWS_SECONDS = 5  # that a step may take to become known on another node
_DRAIN_SECONDS = 2
_DRAIN_READS = 64  # after that time: enough for what a slow reader has left in the pipe


def check_runnable(command: Command, environ: Mapping[str, str]) -> None:
    program = command.argv[0]
    if not os.path.isdir(command.cwd):
        raise UserError(f"the folder {command.cwd} does not exist. Create it, or correct the workdir.")
    folders = [""] if "/" in program else {**environ, **command.env}.get("PATH", os.defpath).split(os.pathsep)
    present = [path for folder in folders if os.path.exists(path := os.path.join(command.cwd, folder, program))]
    if "/" not in program:
        present = [path for path in present if not os.path.isdir(path)]
    if not any(map(shutil.which, present)):
        raise _cannot_run(program, errno.EACCES if present else errno.ENOENT)


def _cannot_run(program: str, number: int) -> UserError:
    if number == errno.ENOENT:
        return UserError(f"{program}: command not found. Check its name, its #! line and PATH.", EXIT_NOT_FOUND)
    return UserError(
        f"{program}: not executable ({os.strerror(number)}). Check it, or use chmod +x.", EXIT_NOT_EXECUTABLE
    )


class Launch:
    def __init__(
        self,
        command: Command,
        environ: Mapping[str, str],
        output: Output,
        monitor: Monitor,
        signals: Signals,
        *,
        ends_hangs: bool = True,
    ) -> None:
        self.output = output
        self.monitor = monitor
        self.scanner = Scanner(replace(command, env={**environ, **command.env}))
        self.is_held_open: Callable[[], bool] = lambda: False  # what the command left running is still wanted
        self.leaves_ranks: Callable[[Failure], bool] = lambda _: False  # whether what outlasts it may be ranks
        self.enforces_limit: Callable[[], bool] = lambda: True
        self.has_one_rank: Callable[[], bool] = lambda: False
        self.is_saving: Callable[[], bool] = lambda: False
        self.notice: Path | None = None  # made at a SIGTERM, which tells the probe to save
        self.also_signal: list[int] = []
        self.is_watched = True  # False: another swiftguard inside it scans the output and samples the memory
        self.leftovers: list[str] = []  # the names of what the command left running, and was ended
        self.has_spared_jobs = False  # the command has ended by itself, and they run on
        self._command = command
        self._signals = signals
        self._ends_hangs = ends_hangs
        self._oom_kills = cgroups.oom_kills()
        self._excess: Failure | None = None
        self._hung = self._terminating = self._is_killed = False
        self._started = self._last_output = self._step_began = self._next_sample = time.monotonic()
        self._alarm_since = self._kill_at = self._exited_at = inf
        self._step: int | None = None
        self._step_seconds = 0.0
        self._written = 0
        self._cpu_seconds = 0.0  # at the OOM message
        stdin = None if isinstance(output, PassThrough) else subprocess.DEVNULL
        env = {**environ, **command.env}
        self.tree = Tree(command.argv, env, command.cwd, (stdin, *output.writers), monitor.data_limit)
        output.close_writers()
        signals.listener = self._on_signal
        if signals.stop is not None:
            self._on_signal(signals.stop)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_over(self) -> bool:
        return self.tree.is_gone or self.has_spared_jobs

    def pump(self, timeout: float = inf) -> None:
        """Pass on the output that is ready, and check memory, hangs and leftover processes."""
        waiting = select.poll()
        for descriptor in (self.tree.link.fileno(), *self.output.readers):
            waiting.register(descriptor, select.POLLIN)
        ready = dict(waiting.poll(1000 * max(0, min(timeout, self._next_sample - time.monotonic()))))
        for reader in ready.keys() & self.output.readers.keys():
            self._read(reader)
        if self.tree.link.fileno() in ready:
            self.tree.read_reports()
            self._next_sample = 0
        if not self.is_over and time.monotonic() >= self._next_sample:
            self._check()
        if self.is_over:
            self._finish()

    def wait(self) -> None:
        while not self.is_over:
            self.pump()

    def kill(self) -> None:
        if not self.is_over:
            self._kill()
            self.wait()

    def end_spared_jobs(self) -> None:
        """Before the command is started again: its workers cannot be told from them."""
        if self.has_spared_jobs:
            self.tree.order("kill")
        while self.has_spared_jobs and not self.tree.is_gone:
            self.tree.read_reports()

    def end_soon(self, *, gently: bool) -> None:
        """It may first finish a checkpoint. `gently`: it is asked to stop, and gets the time to save a new one."""
        if self._signals.stop is not None:  # it has been asked already
            self._kill_after(self._grace)
        elif gently:
            self._terminate(self._grace)
        else:
            self._kill_after(_WINDING_UP_SECONDS)

    def note_step_elsewhere(self, seconds: float) -> None:
        """Another node has shown one. If it began after the last output here, whatever that reported was survived."""
        self._step_seconds = max(seconds, self._step_seconds * 0.9)
        if time.monotonic() - seconds > self._last_output + _NEWS_SECONDS:
            self.scanner.note_progress()

    def failure(self) -> Failure | None:
        """Once the launch is over. None if it succeeded."""
        if self.tree.exit_code == 0 and not self._hung and self._excess is None:
            return None
        return self.explained(self._unexplained_failure())

    def _unexplained_failure(self) -> Failure:
        failure = replace(self._excess, step=self.scanner.step) if self._excess else self.scanner.failure
        if failure.kind is Kind.NONE:
            killed = self.tree.exit_code in (128 + signal.SIGKILL, 256 - signal.SIGKILL)  # DeepSpeed exits with -9
            kind = Kind.KILLED if killed else Kind.OTHER_ERROR
            failure = replace(failure, kind=kind, killed=killed, message=f"exit code {self.tree.exit_code}")
        if failure.kind is Kind.KILLED and cgroups.oom_kills() > self._oom_kills:
            failure = replace(failure, kind=Kind.HOST_OOM, message="the kernel's OOM killer ended it")
        if failure.kind is Kind.OTHER_ERROR and self.monitor.data_limit and says(failure.message, UNDER_A_LIMIT):
            failure = replace(failure, kind=Kind.HOST_OOM)
        return failure

    def explained(self, failure: Failure) -> Failure:
        if failure.kind is Kind.GPU_OOM:
            self.monitor.wait_for_release(lambda: self._signals.stop)
            failure = self.monitor.blame_neighbour(failure)
        return replace(failure, advice=advise(failure))

    def _read(self, reader: int) -> None:
        stream = self.output.readers[reader]
        data = self.output.read(reader)
        if self.is_watched:
            self.scanner.feed(data, stream)
        self._last_output = time.monotonic()

    def _check(self) -> None:
        now = time.monotonic()
        self._next_sample = now + min(0.25, 0.02 + self.seconds / 100)
        processes = self.tree.processes() if self.is_watched else []
        self.monitor.sample(processes, self.seconds)
        if self.scanner.step != self._step:
            self._step_seconds = max(now - self._step_began, self._step_seconds * 0.9) if self._step else 0
            self._step, self._step_began = self.scanner.step, now
        if self.tree.exit_code is not None:
            self._settle_leftovers(now)
        elif self._excess is None and (excess := self.monitor.excess()) and self.enforces_limit():
            self._excess = excess
            self._kill()
        elif self._ends_hangs and self._hangs(now):
            self._hung = True
            self._terminate(_LEFTOVER_SECONDS)
        is_spared = self._kill_at <= now < self._kill_at + _SAVING_SECONDS and self.is_saving()
        if now >= self._kill_at and not is_spared and not self._is_writing():
            self.tree.order("kill")

    def _settle_leftovers(self, now: float) -> None:
        self._exited_at = min(self._exited_at, now)
        if self._terminating or self.is_held_open():
            return
        if self._signals.stop is not None:
            self._terminate(_GRACE_SECONDS)
        elif now - self._exited_at > _WINDING_UP_SECONDS:
            self.has_spared_jobs = self._has_ended_by_itself()
            if self.has_spared_jobs:
                self.tree.order("spare")
            else:
                self.leftovers = self.tree.names(anew=True)
                self._terminate(_LEFTOVER_SECONDS)

    def _has_ended_by_itself(self) -> bool:
        """And for good, as far as can be told yet. A trial's end is always swiftguard's doing."""
        if not isinstance(self.output, PassThrough) or self._is_killed or self._kill_at < inf:
            return False
        return self.tree.exit_code == 0 or not self.leaves_ranks(self._unexplained_failure())

    def _hangs(self, now: float) -> bool:
        """A program may catch an OOM and go on. If it shows no steps, only idle silence says that it has not."""
        if not self.scanner.alarm:
            self._alarm_since = inf
        elif self._alarm_since == inf:
            self._alarm_since = now
            self._cpu_seconds = self.tree.cpu_seconds()
        timeout = max(HANG_SECONDS, 3 * self._step_seconds)
        is_silent = now - max(self._alarm_since, self._last_output) > timeout
        is_overdue = is_silent or (self._step is not None and now - self._alarm_since > 2 * timeout)
        if is_overdue and self.has_one_rank():  # one of several may only spin, while it waits for another
            worked = self.tree.cpu_seconds() - self._cpu_seconds
            if worked > _IDLE_SHARE * (now - self._alarm_since):
                self._alarm_since = inf
                return False
        return is_overdue

    @property
    def _grace(self) -> float:
        """A trainer that is told to stop finishes its step before it saves."""
        return max(_GRACE_SECONDS, 3 * self._step_seconds)

    def _kill(self) -> None:
        self._is_killed = True
        self.tree.order("kill")

    def _terminate(self, grace: float) -> None:
        if not self._terminating:
            self._terminating = True
            self.tree.order("term")
            self._kill_after(grace)

    def _kill_after(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        self._written = self.tree.bytes_written()

    def _is_writing(self) -> bool:
        """A checkpoint that is being saved on the way out gets the time it needs."""
        if self.tree.bytes_written() - self._written < 16 * MIB:
            return False
        self._kill_at = inf
        self._kill_after(10)
        return True

    def _drops_stalled_output(self) -> bool:
        """A command may outlive one Ctrl-C, as under a pager, and its output is then still wanted."""
        is_first_ctrl_c = self._signals.stop == signal.SIGINT and self._signals.stops == 1
        return not is_first_ctrl_c or self.tree.has_exited()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self.output.resize()
        elif not isinstance(self.output, PassThrough):
            if self._signals.stop is not None:  # a trial has nothing worth saving
                self.tree.order("kill")
                give_up_stalled_streams()
        else:
            if number == signal.SIGTERM and self.notice is not None:
                self.output.outlasts_its_reader = True
                with contextlib.suppress(OSError):
                    self.notice.touch()
            self.tree.order("signal", int(number), *self.also_signal)
            if self._signals.stop is not None:
                self.output.drops_if_stalled = self._drops_stalled_output
            if number == signal.SIGTERM:
                self._kill_after(self._grace)

    def _finish(self) -> None:
        self._signals.listener = None
        deadline = time.monotonic() + (0 if self.has_spared_jobs else _DRAIN_SECONDS)
        for reader in list(self.output.readers):
            # A process outside the tree can hold a pipe open, so the end of the output may never come.
            waiting, drained = select.poll(), 0
            waiting.register(reader, select.POLLIN)
            while reader in self.output.readers and waiting.poll(1000 * max(0, deadline - time.monotonic())):
                self._read(reader)
                if time.monotonic() > deadline and (drained := drained + 1) > _DRAIN_READS:
                    break
            if reader in self.output.readers and self.has_spared_jobs:
                self.output.hand_over(reader)
            elif reader in self.output.readers:
                self.output.close_reader(reader)
        self.scanner.finish()
        if self.tree.exec_errno is not None:
            raise _cannot_run(self._command.argv[0], self.tree.exec_errno)
