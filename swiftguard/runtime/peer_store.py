"""A supervisor's way into torch's TCPStore. It runs as a program in the trainer's interpreter, since that has torch.

Each line of its input is a request, and gets one line in answer: null if the store cannot be reached. It ends with its
input, so that it never outlives the supervisor.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import sys
import threading
import time
from datetime import timedelta
from typing import Any

_TIMEOUT = timedelta(seconds=10)
_LAST_WORDS_SECONDS = 3  # for the others to read that the supervisor is gone


def _listener(host: str, port: int, hosts: bool | None, on_loopback: bool) -> socket.socket | None:
    """Where no node is named as the first, it is the one that has the address and gets the port, as for c10d."""
    while hosts is not False:
        try:
            if hosts is None:
                family, *_, address = socket.getaddrinfo(host, 0)[0]
                socket.create_server(address[:2], family=family).close()
            if on_loopback or not socket.has_dualstack_ipv6():
                return socket.create_server(("127.0.0.1" if on_loopback else "", port))
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        except OSError:
            if hosts is None:
                break
            time.sleep(0.2)  # an earlier run may be about to give it up
    return None


class _Connection:
    def __init__(self, host: str, port: int, listener: socket.socket | None, most_bytes: int) -> None:
        from torch.distributed import TCPStore

        self._kind, self._address, self._most_bytes = TCPStore, (host, port), most_bytes
        self._store = self._server = self._serve(listener, port) if listener else None

    def _serve(self, listener: socket.socket, port: int) -> Any:
        options = {"is_master": True, "timeout": _TIMEOUT, "wait_for_workers": False}
        try:
            store = self._kind("127.0.0.1", port, master_listen_fd=listener.fileno(), **options)
        except TypeError:  # an old torch binds the port itself
            listener.close()
            return self._kind("127.0.0.1", port, **options)
        listener.detach()
        return store

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        try:
            if self._store is None:
                socket.create_connection(self._address, 2).close()  # torch would take its whole timeout to give up
                self._store = self._kind(*self._address, is_master=False, timeout=_TIMEOUT)
            for key, value in request.get("set", {}).items():
                self._store.set(key, value)
            found = {key: self._store.get(key) for key in request.get("get", ()) if self._store.check([key])}
            texts = {key: value.decode("latin-1") for key, value in found.items() if len(value) <= self._most_bytes}
            return {**texts, **{key: str(self._store.add(key, 1)) for key in request.get("count", ())}}
        except (OSError, RuntimeError):
            if self._server is not None:
                raise
            self._store = None
            return None


def _read_requests(requests: queue.Queue[dict[str, Any]]) -> None:
    will = {}
    with contextlib.suppress(ValueError):
        for request in map(json.loads, sys.stdin):
            will = request["will"]
            requests.put(request)
    requests.put({"set": will})
    time.sleep(_LAST_WORDS_SECONDS)
    os._exit(0)


def main(host: str, port: int, hosts: bool | None, on_loopback: bool, most_bytes: int) -> None:
    requests: queue.Queue[dict[str, Any]] = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    answers = os.dup(1)
    os.dup2(2, 1)  # a library may print
    listener = _listener(host, port, hosts, on_loopback)
    connection = _Connection(host, port, listener, most_bytes)
    answer: dict[str, Any] | None = {"hosts": listener is not None}
    while True:
        line = memoryview(f"\n{json.dumps(answer)}\n".encode())
        with contextlib.suppress(BrokenPipeError):
            while line:
                line = line[os.write(answers, line) :]
        answer = connection.answer(requests.get())


if __name__ == "__main__":
    with contextlib.suppress(ValueError):  # this folder's modules must hide none that torch imports
        sys.path.remove(os.path.dirname(os.path.realpath(__file__)))
    main(**json.loads(sys.argv[1]))
