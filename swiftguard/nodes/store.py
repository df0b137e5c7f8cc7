"""The store in which the supervisors meet, reached through a process in the trainer's interpreter."""

from __future__ import annotations

import contextlib
import json
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from swiftguard import runtime
from swiftguard.nodes.messages import MOST_BYTES

_PROGRAM = str(Path(runtime.__file__).with_name("peer_store.py"))
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class NoStore(Exception):
    """This node cannot run torch's TCPStore at all."""


class Store(Protocol):
    def place(self, counter: str) -> int | None:
        """0 on the node that holds the store, and on another the next number of that key. None if out of reach."""

    def exchange(self, values: Mapping[str, str], keys: Sequence[str], will: Mapping[str, str]) -> Mapping[str, str]:
        """Sets `values`, and returns what it finds of `keys`. `will` is set if this process dies."""

    def close(self) -> None: ...


class TorchStore:
    """The process is started again if it dies. Nothing is lost by that, since every node keeps repeating itself."""

    def __init__(self, python: str, environ: Mapping[str, str], host: str, port: int, *, hosts: bool | None) -> None:
        # Node 0 may call itself 127.0.0.1 while the others come from afar, so the address does not say where to listen.
        on_loopback = any(environ.get(name, "").lstrip("=") == "lo" for name in _INTERFACE_VARIABLES)
        self._config = {"host": host, "port": port, "on_loopback": on_loopback, "most_bytes": MOST_BYTES}
        self._python, self._environ, self._hosts = python, {**environ, "CUDA_VISIBLE_DEVICES": ""}, hosts
        self._process: subprocess.Popen[bytes] | None = None
        self._has_worked = self._is_closed = False
        self._lock = threading.Lock()

    def place(self, counter: str) -> int | None:
        if self._ask({"will": {}}) is None:
            return None
        if self._hosts:
            return 0
        answer = self._ask({"count": [counter], "will": {}})
        return int(answer[counter]) if answer else None

    def exchange(self, values: Mapping[str, str], keys: Sequence[str], will: Mapping[str, str]) -> Mapping[str, str]:
        return self._ask({"set": values, "get": keys, "will": will}) or {}

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process is not None:
                self._process.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)

    def _ask(self, request: Mapping[str, object]) -> dict[str, str] | None:
        try:
            process = self._process or self._start()
            assert process.stdin is not None
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            answer: dict[str, str] | None = self._read(process)
            return answer
        except (OSError, EOFError):
            self._discard()
            if not self._has_worked:
                raise NoStore(f"{self._python} cannot run torch's TCPStore") from None
            return None

    def _start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise EOFError
            process = self._process = subprocess.Popen(
                [self._python, _PROGRAM, json.dumps({**self._config, "hosts": self._hosts})],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environ,
                start_new_session=True,  # it must outlast a Ctrl-C, to tell the others of it
            )
        self._hosts, self._has_worked = self._read(process)["hosts"], True
        return process

    @staticmethod
    def _read(process: subprocess.Popen[bytes]) -> Any:
        for line in process.stdout or ():
            if line.startswith((b"{", b"null")):
                with contextlib.suppress(ValueError):  # what the interpreter printed as it started
                    return json.loads(line)
        raise EOFError

    def _discard(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()
