"""The supervisor's end of the folder through which it talks to the probe (see `probe/channel.py`)."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any

from swiftguard import probe
from swiftguard.store.files import write_atomically, writing

Event = dict[str, Any]


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.requests = 0
        self.last_heard = time.monotonic()
        self.progress = ""
        self._events: list[Event] = []
        self._offsets: dict[str, int] = {}
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def send(self, request: Event) -> None:
        self.requests += 1
        self.last_heard = time.monotonic()
        write_atomically(self.folder / f"request-{self.requests}.json", json.dumps({"format": probe.FORMAT, **request}))

    def listen(self) -> None:
        for path in self._grown_files():
            with path.open("rb") as file:
                file.seek(self._offsets.get(str(path), 0))
                whole_lines = file.read().rpartition(b"\n")[0]
            if not whole_lines:
                continue
            self._offsets[str(path)] = self._offsets.get(str(path), 0) + len(whole_lines) + 1
            self.last_heard = time.monotonic()
            for event in map(json.loads, whole_lines.split(b"\n")):
                if event["event"] == "progress":
                    self.progress = event["text"]
                else:
                    self._events.append({**event, "source": path.name})

    def _grown_files(self) -> list[Path]:
        try:
            with os.scandir(self.folder) as entries:
                sizes = {entry.path: entry.stat().st_size for entry in entries if entry.name.startswith("events-")}
        except FileNotFoundError:  # the launch has been closed
            return []
        return [Path(path) for path, size in sizes.items() if size > self._offsets.get(path, 0)]

    def take(self, kind: str) -> list[Event]:
        taken = self.events(kind)
        self._events = [event for event in self._events if event["event"] != kind]
        return taken

    def events(self, kind: str, request: int | None = None) -> list[Event]:
        """In the order of the ranks."""
        found = (event for event in self._events if event["event"] == kind and request in (None, event["request"]))
        return sorted(found, key=lambda event: (len(event["source"]), event["source"]))
