"""Ports on loopback, for ranks and nodes to meet at."""

import contextlib
import os
import socket

_claims = []  # kept until this process ends


def free_ports():
    """The first of two in a row, from below those that the kernel gives to outgoing connections."""
    for port in range(20_000 + os.getpid() % 1000 * 10, 32_000, 2):
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            claim = socket.socket(socket.AF_UNIX)  # the job binds them later, and another test must not come between
            claim.bind(f"\0swiftguard-test-port-{port}")
            _claims.append(claim)
            return port
    raise OSError("no free ports")
