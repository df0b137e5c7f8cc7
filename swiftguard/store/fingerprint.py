"""Whether two runs are the same: command, data, hardware, versions and what the user allows."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from swiftguard import __version__
from swiftguard.core import Job, Policy
from swiftguard.runtime.codec import encode

_MOST_FILES = 20_000  # of one folder
_OF_ONE_LAUNCH = ("MASTER_PORT", "CUDA_VISIBLE_DEVICES")  # the same kind of card under another number is the same
# Keys that earlier releases made must stay the same. The later knobs follow from the command anyway.
_LATER_DEFAULTS = (("step_guard", True), ("max_token_loss", None), ("asks_first", False))
_FIRST_KNOBS = 10


def fingerprint(job: Job, policy: Policy, hardware: object, state_dir: Path) -> str:
    ours = [os.path.abspath(path) for path in (state_dir, job.output_dir) if path]
    allowed = encode(replace(policy, train=True, rehearse=True, max_trials=0, asks_first=False))
    allowed = {name: value for name, value in allowed.items() if (name, value) not in _LATER_DEFAULTS}
    facts = [
        __version__,
        job.command.argv,
        job.command.cwd,
        {name: value for name, value in {**job.env, **job.command.env}.items() if name not in _OF_ONE_LAUNCH},
        dict(job.versions),
        dict(itertools.islice(encode(job.settings).items(), _FIRST_KNOBS)),
        allowed,
        hardware,
        [list(_stamps(path, ours)) for path in job.inputs],
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def _stamps(path: str, ours: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    for file in itertools.islice(_files(path, ours), _MOST_FILES) if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            yield file, status.st_size, status.st_mtime_ns


def _files(root: str, ours: Sequence[str]) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if name[0] not in "._" and os.path.join(folder, name) not in ours)
        yield from (os.path.join(folder, name) for name in sorted(files) if not name.startswith("cache-"))
