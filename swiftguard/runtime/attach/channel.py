"""The probe's end of the folder through which it talks to the supervisor.

Requests are the files `request-N.json`, which every rank reads. Each process appends to an `events-` file of its own.
"""

from __future__ import annotations

import contextlib
import os
import time

from ..protocol import Envelope, Message, Progress, read, write


class Channel:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._born = time.time_ns()
        self._received = 0
        self._last_sent = 0.0

    def send(self, message: Message) -> None:
        places = (os.environ.get(name, "") for name in ("GROUP_RANK", "RANK"))
        node, rank = (int(place) if place.isdecimal() else 0 for place in places)
        with open(os.path.join(self._folder, f"events-{self._born}-{os.getpid()}.jsonl"), "a") as file:
            file.write(write(Envelope(message, node, rank, self._received)) + "\n")
        self._last_sent = time.monotonic()

    def try_to_send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the training
            self.send(message)

    def progress(self, text: str) -> None:
        """Also the sign of life that keeps the supervisor from calling a stall."""
        if time.monotonic() - self._last_sent > 0.5:
            self.send(Progress(text))

    def receive(self) -> Message | None:
        path = os.path.join(self._folder, f"request-{self._received + 1}.json")
        while not os.path.exists(path):
            time.sleep(0.005)
        self._received += 1
        with open(path) as file:
            envelope = read(file.read())
        return envelope.message if envelope else None
