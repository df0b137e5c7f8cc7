"""The supervisor's end of the folder through which it talks to the probe (see `runtime/attach/channel.py`)."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import TypeVar

from swiftguard.runtime.attach.waiting import MARK
from swiftguard.runtime.shared.protocol import Envelope, Message, Progress, Resolved, read, write
from swiftguard.store.files import write_atomically, writing

M = TypeVar("M", bound=Message)


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.requests = 0
        self.last_heard = time.monotonic()
        self.progress = ""
        self._received: list[Envelope] = []
        self._offsets: dict[Path, int] = {}
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def send(self, request: Message) -> None:
        self.requests += 1
        self.progress = ""  # that was of the last request
        self.last_heard = time.monotonic()
        write_atomically(self.folder / f"request-{self.requests}.json", write(Envelope(request)))

    def listen(self) -> None:
        for path in sorted(self.folder.glob("events-*")):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # gone once the launch is closed
                file.seek(self._offsets.get(path, 0))
                *lines, unfinished = file.read().split(b"\n")
                self._offsets[path] = file.tell() - len(unfinished)
                for envelope in filter(None, (read(line.decode()) for line in lines)):
                    self.last_heard = time.monotonic()
                    if isinstance(envelope.message, Progress):
                        self.progress = envelope.message.text
                    else:
                        self._received.append(envelope)

    @property
    def waiting_ranks(self) -> int:
        return len(list(self.folder.glob(f"{MARK}*")))

    def take(self, kind: type[M]) -> list[M]:
        taken = self.events(kind)
        self._received = [envelope for envelope in self._received if not isinstance(envelope.message, kind)]
        return taken

    def take_the_first_ranks(self, *kinds: type[M]) -> list[M]:
        """In the order of arrival. Those of other ranks are dropped."""
        first = self.first_rank
        taken = [own.message for own in self._received if isinstance(own.message, kinds) and own.rank == first]
        self._received = [own for own in self._received if not isinstance(own.message, kinds)]
        return taken

    def events(self, kind: type[M], *, request: int | None = None, rank: int | None = None) -> list[M]:
        """In the order of the ranks, and then of arrival."""
        wanted = (found for found in self._received if request in (None, found.request) and rank in (None, found.rank))
        return [e.message for e in sorted(wanted, key=lambda found: found.rank) if isinstance(e.message, kind)]

    def first_ranks(self, kind: type[M]) -> list[M]:
        return self.events(kind, rank=self.first_rank)

    @property
    def first_rank(self) -> int:
        """Known once there is a Trainer. Under Slurm, a script sets RANK itself, after its imports."""
        return min((found.rank for found in self._received if isinstance(found.message, Resolved)), default=0)
