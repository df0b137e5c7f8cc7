"""Joining a Ray cluster, or starting one that connects to nothing beyond this machine."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import re
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from swiftguard.core import MIB, UserError
from swiftguard.store.files import write_atomically
from swiftguard.supervise.scratch import SHORT_PARENT, temporary_folder

_CONNECT_SECONDS = 10
_LONGEST_TEMPORARY_FOLDER = 15  # Ray's sockets lie below it, and the path of a socket holds 107 bytes


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UserError("`swiftguard nightly` needs Ray. Install it with: pip install 'swiftguard[cluster]'")


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if address:
            _check_reachable(address)
            options: dict[str, object] = {"address": address}
        else:
            options = stack.enter_context(_private_cluster())
        import ray

        stack.callback(ray.shutdown)
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:  # Ray has no one class for a wrong token, version or address
            action = f"join the Ray cluster at {address}" if address else "start a local Ray"
            raise UserError(f"cannot {action}: {error}") from None
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ray's own handler exits with 15
        yield


def _check_reachable(address: str) -> None:
    """Ray would keep trying for many minutes."""
    if address == "auto":
        return
    match = re.fullmatch(r"(?:ray://)?\[?([^/\s]+?)\]?:(\d{1,5})", address)
    if match is None or int(match[2]) > 65_535:
        raise UserError(f"{address!r} is not the address of a Ray head. Write HOST:PORT, such as head:6379, or auto.")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"no Ray cluster answers at {address} ({error}). Check --address and RAY_ADDRESS, "
            "or leave both out to search on this machine."
        ) from None


@contextlib.contextmanager
def _private_cluster() -> Iterator[dict[str, object]]:
    """The options for `ray.init`. Ray reads some of these variables when it is imported."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else SHORT_PARENT
    with temporary_folder(parent) as folder:
        home = str(folder)
        # Without this file in its home, Ray asks three clouds' metadata services where it is, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, ".ray").mkdir(0o700)
        write_atomically(Path(home, ".ray", "auth_token"), os.urandom(32).hex(), 0o600)  # or Ray announces its own
        before = dict(os.environ)
        os.environ.update(
            HOME=home,
            PYTHONUSERBASE=site.getuserbase(),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_worker_niceness="0",  # trainers would inherit 15, and time out beside any other work
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too: or 127.0.0.1 becomes the machine's own address
        )
        try:
            yield {
                "address": "local",
                "include_dashboard": False,
                "object_store_memory": 100 * MIB,
                "resources": {"TPU": 0},  # a TPU that Ray finds is looked up in Google's metadata service
                "_node_ip_address": "127.0.0.1",
                "_temp_dir": home,
            }
        finally:
            os.environ.clear()
            os.environ.update(before)
