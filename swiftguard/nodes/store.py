"""The store in which the supervisors meet: node 0's own, which the others reach over a socket."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Mapping, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any, Protocol

from swiftguard.nodes import links
from swiftguard.nodes.server import Server


class NoStore(Exception):
    """This node cannot take part at all."""


class Store(Protocol):
    def place(self, counter: str) -> int | None:
        """0 on the node that holds the store, and on another the next number of that key. None if out of reach."""

    def exchange(self, values: Mapping[str, str], keys: Sequence[str], will: Mapping[str, str]) -> Mapping[str, str]:
        """Sets `values`, and returns what it finds of `keys`. `will` is set if this process dies."""

    def close(self) -> None: ...


class SocketStore:
    """A broken connection is made again. Nothing is lost by that, since every node keeps repeating itself."""

    def __init__(self, host: str, port: int, key: bytes, *, hosts: bool | None) -> None:
        """With `hosts` unknown, node 0 is the one that has the address and gets the port, as for c10d."""
        self.listens_on: str | None = None
        self._host = host
        self._port = port
        self._key = key
        self._hosts = hosts
        self._server: Server | None = None
        self._link: socket.socket | None = None
        self._connection: Connection | None = None
        self._hosts_will: Mapping[str, str] = {}
        self._is_closed = False

    def place(self, counter: str) -> int | None:
        found = self._ask({"set": {}, "get": (), "count": [counter], "will": {}})
        if self._server is not None:
            return 0
        return int(found[counter]) if counter in found else None

    def exchange(self, values: Mapping[str, str], keys: Sequence[str], will: Mapping[str, str]) -> Mapping[str, str]:
        return self._ask({"set": values, "get": keys, "count": (), "will": will})

    def close(self) -> None:
        self._is_closed = True
        if self._server is not None:
            self._server.close()
        if link := self._link:
            links.hang_up(link)

    def _ask(self, request: Mapping[str, Any]) -> Mapping[str, str]:
        if self._is_closed:
            return {}
        if self._hosts is not False and self._server is None:
            self._listen()
        if self._server is not None:  # it has its place, and takes no number
            return dict(self._server.answer({**request, "count": ()}, is_own=True)["found"])
        return {} if self._hosts else self._ask_node_0(request)

    def _listen(self) -> None:
        address = links.own_address(self._host)
        if address is not None:
            family, own = address
            with contextlib.suppress(OSError):  # an earlier run may be about to give up the port
                self._server = Server(socket.create_server((own, self._port), family=family), self._key)
                self.listens_on = own
        elif self._hosts:
            raise NoStore(f"node 0 cannot listen on {self._host}. Give it an address of its own as the master's")
        if self._hosts is None:
            self._hosts = self._server is not None

    def _ask_node_0(self, request: Mapping[str, Any]) -> Mapping[str, str]:
        """It waits for as long as the connection stands: to hang up on a slow store would be taken for a death."""
        try:
            connection = self._connection or self._connect()
            connection.send_bytes(json.dumps(request).encode())
            answer = json.loads(connection.recv_bytes())
        except AuthenticationError:
            self._disconnect()
            raise NoStore(
                f"what listens on {self._host}:{self._port} has another key. "
                f"Give all nodes the same {links.KEY_VARIABLE}, and each job its own --peer-port"
            ) from None
        except (OSError, EOFError, UnicodeError) as error:
            self._disconnect()
            is_gone = isinstance(error, ConnectionRefusedError)  # its machine answers, and its supervisor does not
            return self._hosts_will if is_gone else {}
        self._hosts_will = answer["will"]
        return dict(answer["found"])

    def _connect(self) -> Connection:
        self._link = socket.create_connection((self._host, self._port), links.HANDSHAKE_SECONDS)
        self._connection = links.authenticated(self._link, self._key, is_the_server=False)
        return self._connection

    def _disconnect(self) -> None:
        if self._link is not None:
            links.hang_up(self._link)
        if self._connection is not None:
            self._connection.close()
        self._link = None
        self._connection = None
