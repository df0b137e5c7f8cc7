"""Sockets between supervisors: where node 0 listens, and the proof that both ends have the job's key."""

from __future__ import annotations

import contextlib
import hashlib
import socket
import struct
from collections.abc import Mapping
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from swiftguard.core import Meeting

KEY_VARIABLE = "SWIFTGUARD_PEER_KEY"
HANDSHAKE_SECONDS = 10


def key_of(meeting: Meeting, environ: Mapping[str, str]) -> bytes:
    """Without the variable it is no secret: nodes must meet even where their commands differ, to say so."""
    chosen = environ.get(KEY_VARIABLE) or f"swiftguard {meeting.port} {meeting.count}"
    return hashlib.sha256(chosen.encode(errors="surrogateescape")).digest()


def own_address(host: str) -> tuple[socket.AddressFamily, str] | None:
    """None if the name is not this machine's. IPv4 comes first, since every node can reach that."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, *_, address in sorted(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)):
            with contextlib.suppress(OSError), socket.create_server((address[0], 0), family=family):
                return family, str(address[0])
    return None


def authenticated(link: socket.socket, key: bytes, *, is_the_server: bool) -> Connection:
    """Raises AuthenticationError for another key, and OSError or EOFError for whatever is no swiftguard.

    multiprocessing's own Listener and Client would wait for ever on a stranger who says nothing.
    """
    steps = (deliver_challenge, answer_challenge) if is_the_server else (answer_challenge, deliver_challenge)
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _limit_reading(link, HANDSHAKE_SECONDS)
    with contextlib.ExitStack() as unproven:
        connection = unproven.enter_context(Connection(link.dup().detach()))
        try:
            for step in steps:
                step(connection, key)
        except (AssertionError, ValueError) as error:
            raise OSError("it speaks another protocol") from error
        _limit_reading(link, 0)
        unproven.pop_all()
    return connection


def hang_up(link: socket.socket) -> None:
    """Unlike closing alone, it wakes the thread that waits on it, and holds for a forked copy too."""
    with link, contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def _limit_reading(link: socket.socket, seconds: int) -> None:
    """A Connection reads the descriptor itself, where Python's own timeout does not apply."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
