"""The probe's end of the folder through which it talks to the supervisor.

Requests are the files `request-N.json`, which every rank reads. Each rank appends its events to `events-RANK.jsonl`.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any

from . import FORMAT


class Channel:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._answered = 0
        self._last_sent = 0.0

    def send(self, event: str, **values: Any) -> None:
        line = json.dumps({"format": FORMAT, "event": event, "request": self._answered, **values})
        with open(os.path.join(self._folder, f"events-{os.environ.get('RANK', '0')}.jsonl"), "a") as file:
            file.write(line + "\n")
        self._last_sent = time.monotonic()

    def progress(self, text: str) -> None:
        """Also the sign of life that keeps the supervisor from calling a stall."""
        if time.monotonic() - self._last_sent > 0.5:
            self.send("progress", text=text)

    def receive(self) -> dict[str, Any]:
        path = os.path.join(self._folder, f"request-{self._answered + 1}.json")
        while not os.path.exists(path):
            time.sleep(0.005)
        self._answered += 1
        with open(path) as file:
            return dict(json.load(file))
