"""The values that the nodes share. Node 0 holds them, and serves them to those that have the job's key."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
from collections.abc import Mapping
from multiprocessing import AuthenticationError
from typing import Any

from swiftguard.nodes import links
from swiftguard.nodes.messages import MOST_BYTES

_MOST_REQUEST_BYTES = 8 * MOST_BYTES  # two rounds' words, escaped once more
_RETURN_SECONDS = 2  # in which a node whose connection has broken may make another


class Server:
    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self._listener = listener
        self._key = key
        self._values: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        self._own_will: Mapping[str, str] = {}
        self._links: set[socket.socket] = set()
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def answer(self, request: Mapping[str, Any], *, is_own: bool = False) -> dict[str, Any]:
        """Each answer carries node 0's will, since nobody could fetch that after its death."""
        with self._lock:
            self._values.update(request["set"])
            if is_own:
                self._own_will = request["will"]
            found = {key: self._values[key] for key in request["get"] if key in self._values}
            for key in request["count"]:
                self._counts[key] = self._counts.get(key, 0) + 1
                found[key] = str(self._counts[key])
            return {"found": found, "will": self._own_will}

    def close(self) -> None:
        links.hang_up(self._listener)
        for link in self._links.copy():
            links.hang_up(link)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                link = self._listener.accept()[0]
            except OSError:  # closed, or short of descriptors for now
                time.sleep(0.1)
                continue
            self._links.add(link)
            threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        will: Mapping[str, str] = {}
        with (
            contextlib.suppress(OSError, EOFError, AuthenticationError, ValueError, KeyError, TypeError),
            links.authenticated(link, self._key, is_the_server=True) as connection,
        ):
            while True:
                request = json.loads(connection.recv_bytes(_MOST_REQUEST_BYTES))
                will = dict(request["will"])
                connection.send_bytes(json.dumps(self.answer(request)).encode())
        self._links.discard(link)
        links.hang_up(link)
        if will:
            self._carry_out(will)

    def _carry_out(self, will: Mapping[str, str]) -> None:
        """Unless the node has written again, and so is alive."""
        before = {key: self._values.get(key) for key in will}
        time.sleep(_RETURN_SECONDS)
        with self._lock:
            self._values.update({key: text for key, text in will.items() if self._values.get(key) == before[key]})
