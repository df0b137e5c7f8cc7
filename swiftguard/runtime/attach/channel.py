"""The probe's end of the folder through which it talks to the supervisor.

Requests are the files `request-N.json`, which every rank reads. Each process appends to an `events-` file of its own.
"""

from __future__ import annotations

import contextlib
import os
import time

from ..shared.protocol import Attached, Envelope, Message, Progress, Train, read, write
from .waiting import Watcher


class Channel:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._born = time.time_ns()
        self._received = 0
        self._last_sent = 0.0
        self._watcher: Watcher | None = None  # during a rehearsal on several ranks

    def send(self, message: Message) -> None:
        places = (os.environ.get(name, "") for name in ("GROUP_RANK", "RANK"))
        node, rank = (int(place) if place.isdecimal() else 0 for place in places)
        with open(os.path.join(self._folder, f"events-{self._born}-{os.getpid()}.jsonl"), "a") as file:
            file.write(write(Envelope(message, node, rank, self._received)) + "\n")
        self._last_sent = time.monotonic()
        if isinstance(message, Attached) and message.ranks > 1:
            self._watcher = Watcher(self._folder)

    def try_to_send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the training
            self.send(message)

    def progress(self, text: str) -> None:
        """Also a sign of life."""
        if time.monotonic() - self._last_sent > 0.5:
            self.send(Progress(text))

    def receive(self) -> Message | None:
        path = os.path.join(self._folder, f"request-{self._received + 1}.json")
        self._set_idle(True)
        while not os.path.exists(path):
            time.sleep(0.005)
        self._set_idle(False)
        self._received += 1
        with open(path) as file:
            envelope = read(file.read())
        message = envelope.message if envelope else None
        if self._watcher and isinstance(message, Train):
            self._watcher.close()
        return message

    def _set_idle(self, is_idle: bool) -> None:
        if self._watcher:
            self._watcher.is_idle = is_idle
