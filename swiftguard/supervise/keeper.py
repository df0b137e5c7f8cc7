"""The parent of a supervised command. It sees to it that no descendant outlives the supervisor unless told to.

torchrun puts each rank in a session of its own, so neither a process group nor a parent-death signal reaches them all.
The keeper is a child subreaper instead: every orphan becomes its child. It holds a socket to the supervisor, and when
that closes, for whatever reason, it kills them all. It runs as a script, with the standard library only.

Orders are marshalled tuples: the command first, then ("signal", number, *other pids), ("term",), ("kill",) or
("spare",), after which only a "kill" ends anything. Reports are lines: `failed ERRNO` or `exited CODE`. The socket
closes when the tree is gone. Every launch waits for this file's imports, which is why json, socket and typing are not
among them.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import marshal
import os
import resource
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_WATCH_SECONDS = 0.15
_KILL_SECONDS = 60  # a process that is stuck in a driver call cannot die


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _take_title(title: str) -> None:
    """Its own command line holds swiftguard's path, so `pkill -9 -f swiftguard` would leave nobody to clean up."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/cmdline", "rb") as file:
        room = len(file.read())
        start = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name")  # argv[0], where `ps` reads it
        ctypes.memmove(start, title.encode().ljust(room, b"\0"), room)


def _children() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    return children


def _descendants() -> list[int]:
    children, found = _children(), [os.getpid()]
    for pid in found:
        found += children.get(pid, ())
    return found[1:]


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


def _send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


class Keeper:
    def __init__(self, link: int) -> None:
        self._link = io.FileIO(link, "r+")
        self._orders = io.BufferedReader(self._link, 1)  # waits for the whole of an order, and reads no further
        self._group = os.getpgrp()
        self._terminated: set[int] = set()
        self._terminating = False
        self.spares = False
        self._command: int | None = None

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        os.setpgid(0, 0)  # so that a SIGKILL to the supervisor's group leaves someone to clean up
        argv, env, data_limit = marshal.load(self._orders)
        self._start_signal_watcher()
        self._start_command(argv, env, data_limit)
        _release_streams()
        woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        while self._reap():
            if self._terminating:
                self._terminate_children()
            ready = select.select([self._link.fileno(), woken], [], [], 0.2 if self._terminating else None)[0]
            if woken in ready:
                os.read(woken, 4096)
            if self._link.fileno() in ready and not self._handle_order(*marshal.load(self._orders)):
                return

    def kill_all(self) -> None:
        deadline = time.monotonic() + _KILL_SECONDS
        while time.monotonic() < deadline and (descendants := _descendants()):
            for pid in descendants:
                _send_signal(pid, signal.SIGKILL)
            time.sleep(0.005)
            self._collect()

    def _start_signal_watcher(self) -> None:
        """A process in the command's group that only reports which signals the whole group got, such as a Ctrl-C."""
        self._watch_pipe, writer = os.pipe()
        self._watcher = os.fork()
        if self._watcher == 0:
            try:
                self._join_group()
                self._link.close()
                _release_streams()
                while True:
                    os.write(writer, bytes([signal.sigwait(_PASSED_ON)]))
            finally:
                os._exit(0)
        os.close(writer)

    def _start_command(self, argv: list[str], env: dict[str, str], data_limit: int | None) -> None:
        self._command = os.fork()
        if self._command:
            return
        try:
            self._join_group()
            if data_limit is not None:
                resource.setrlimit(resource.RLIMIT_DATA, (data_limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            _execute(argv, env)
        except OSError as error:
            self._report("failed", error.errno)
        finally:
            os._exit(126)

    def _join_group(self) -> None:
        with contextlib.suppress(PermissionError):  # the group is gone if the supervisor has just died
            os.setpgid(0, self._group)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def _handle_order(self, order: str, *arguments: int) -> bool:
        if order == "signal":
            self._pass_on(*arguments)
        self._terminating |= order == "term"
        self.spares = order == "spare" or (self.spares and order != "kill")
        return order != "kill"

    def _terminate_children(self) -> None:
        for pid in set(_children().get(os.getpid(), ())) - self._terminated - {self._watcher}:
            _send_signal(pid, signal.SIGTERM)
            self._terminated.add(pid)

    def _pass_on(self, number: int, *others: int) -> None:
        """Once: not if the command got it by itself, as a member of the group."""
        group_got_it = self._group_got(number)
        descendants = _descendants()
        reached = {pid for pid in descendants if group_got_it and _group_of(pid) == self._group}
        for pid in {self._command, *others}.intersection(descendants) - reached:
            assert pid is not None
            _send_signal(pid, number)
            reached.add(pid)
        if number == signal.SIGTERM:
            self._terminated |= reached

    def _group_got(self, number: int) -> bool:
        """The watcher also names signals that the supervisor ignores, which are passed over."""
        while select.select([self._watch_pipe], [], [], _WATCH_SECONDS)[0] and (got := os.read(self._watch_pipe, 1)):
            if number in got:
                return True
        return False

    def _reap(self) -> bool:
        """Whether anything is left to keep."""
        self._collect()
        return self._command is not None or any(pid != self._watcher for pid in _children().get(os.getpid(), ()))

    def _collect(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._command:
                    self._command = None
                    self._report("exited", os.waitstatus_to_exitcode(ended[1]))

    def _report(self, report: str, value: int | None) -> None:
        with contextlib.suppress(OSError):
            self._link.write(f"{report} {value or 0}\n".encode())


def _execute(argv: list[str], env: dict[str, str]) -> None:
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    import shutil

    path = shutil.which(argv[0], path=env.get("PATH")) or argv[0]
    with open(path, "rb") as file:
        if b"\0" in file.read(256):
            raise OSError(errno.ENOEXEC, "not a program")
    # A script with no `#!` line, which a shell would run itself.
    shell = shutil.which("bash", path=env.get("PATH")) or "/bin/sh"
    os.execve(shell, [shell, path, *argv[1:]], env)


def _release_streams() -> None:
    """So that a reader sees the end of the command's output when the command's tree ends it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _take_title(sys.argv[2])
    keeper = Keeper(int(sys.argv[1]))
    try:
        with contextlib.suppress(EOFError, ConnectionError):  # the supervisor has died
            keeper.run()
    finally:
        if not keeper.spares:
            keeper.kill_all()
    os._exit(0)
