"""The process in which a Ray worker's searches run, one after another.

A worker that loses its node or its driver sends SIGKILL to its own children. Were the keeper one of them, it could not
end the trainer's ranks. So this process is the child that is killed, and the keeper then sees its socket close.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import swiftguard
from swiftguard.cluster.findings import Finding, Part, Search
from swiftguard.report.results import ERROR, TIMED_OUT
from swiftguard.store.secrets import Secrets

_PR_SET_PDEATHSIG = 1
_OVERTIME_SECONDS = 90  # the search keeps its own time; this is for one that is stuck in a system call


class Lost(Exception):
    """The runner died in mid-search."""


def run(search: Search, environ: Mapping[str, str], part: Part | None) -> Finding:
    process, link = _runner()
    try:
        link.send((search, environ, part))
        if link.poll(min(search.timeout, 20 * 86_400) + _OVERTIME_SECONDS):  # poll takes under 2**31 ms
            finding: Finding = link.recv()
            return finding
    except BaseException as error:
        _end(process, link)
        if isinstance(error, (EOFError, OSError)):
            raise Lost(f"its process ended with code {process.returncode}") from None
        raise
    _end(process, link)
    return Finding(TIMED_OUT, f"it did not answer within {search.timeout:g} s, the plan's timeout")


@functools.cache
def _runner() -> tuple[subprocess.Popen[bytes], Connection]:
    link, theirs = Pipe()
    path = (str(Path(swiftguard.__file__).parent.parent), os.environ.get("PYTHONPATH"))
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd="/",
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))},
        )
    return process, link


def _end(process: subprocess.Popen[bytes], link: Connection) -> None:
    _runner.cache_clear()
    link.close()
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)


def _serve(link: Connection, worker: int) -> None:
    from swiftguard.cluster.measuring import Stopped, measure

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.set_inheritable(link.fileno(), False)
    with contextlib.suppress(EOFError):
        while os.getppid() == worker:
            search, environ, part = link.recv()
            try:
                finding = measure(search, environ, part)
            except Stopped:
                return
            except Exception as error:
                hide = Secrets(search.pair.job.command, environ).hide
                finding = Finding(ERROR, hide(f"swiftguard failed: {error}"), log_tail=hide(traceback.format_exc()))
            link.send(finding)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
