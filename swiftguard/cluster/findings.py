"""What one search of a night is asked, and what it finds. A finding is stored by the node that made it."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from swiftguard.cluster.plan import Pair
from swiftguard.core import Meeting
from swiftguard.runtime.shared.codec import encode
from swiftguard.store.files import write_atomically

FORMAT = 1
FINDING, SIDE_FOLDER = "finding.json", "recipe.files"  # in a search's folder


@dataclass(frozen=True)
class Finding:
    status: str
    message: str = ""
    recipe: dict[str, Any] | None = None
    peak: int | None = None
    limit: int | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    run: str | None = None  # the folder that `swiftguard report` takes
    log_tail: str = ""
    seconds: float = 0.0
    seconds_per_step: float | None = None  # between the steps of a trial
    tokens_per_second: float | None = None  # of the heaviest batches of a rehearsal, on one rank
    node: str | None = None  # the names of its hosts
    devices: str | None = None
    left_out: list[str] = field(default_factory=list)  # of the job's command, since the target has no GPU


@dataclass(frozen=True)
class Part:
    """One node's, of a search on several."""

    meeting: Meeting
    peer_port: int
    peer_key: str = field(repr=False)


@dataclass(frozen=True)
class Search:
    pair: Pair
    timeout: float
    folder: str

    @property
    def side_folder(self) -> Path:
        return Path(self.folder, SIDE_FOLDER)

    def store(self, finding: Finding) -> None:
        stored = {"format": FORMAT, "search": self._digest(), "finding": asdict(finding)}
        write_atomically(Path(self.folder, FINDING), json.dumps(stored))

    def stored(self) -> Finding | None:
        """None too if the plan has been edited since, or the file cannot be read: it is measured again."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(Path(self.folder, FINDING).read_bytes())
            if stored["format"] == FORMAT and stored["search"] == self._digest():
                return Finding(**stored["finding"])
        return None

    def _digest(self) -> str:
        return hashlib.sha256(json.dumps(encode(self), sort_keys=True).encode()).hexdigest()[:16]
