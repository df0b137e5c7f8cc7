"""Whether two runs are the same: command, data, hardware, versions and what the user allows."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from swiftguard.core import Job, Policy
from swiftguard.runtime.shared.codec import encode
from swiftguard.store import migrate

_MOST_FILES = 20_000  # of one folder
_OF_ONE_LAUNCH = ("MASTER_PORT", "CUDA_VISIBLE_DEVICES")  # the same kind of card under another number is the same
_MEETING_PLACE = re.compile(r"--(master.(addr|port)|rdzv.(endpoint|id)|main.process.(ip|port))(=.*)?")
_OF_ONE_ALLOCATION = re.compile(r"\w+_VISIBLE_DEVICES|MASTER_(ADDR|PORT)")
# Journals' keys must stay the same in later releases. The later knobs follow from the command anyway.
_FIRST_KNOBS = 10


def keys_of(job: Job, policy: Policy, hardware: object, state_dir: Path, member: str = "") -> tuple[str, str]:
    """The run's key, and the one that the first release gave it. `member` names this node, if there are several."""
    ours = _ours(job, state_dir)
    command = [
        job.command.argv,
        job.command.cwd,
        {name: value for name, value in {**job.env, **job.command.env}.items() if name not in _OF_ONE_LAUNCH},
        dict(job.versions),
        dict(itertools.islice(encode(job.settings).items(), _FIRST_KNOBS)),
    ]
    place = [hardware, [list(_stamps(path, ours)) for path in job.inputs]]

    def key(*facts: object) -> str:
        return _digest([*facts, *place]) + member

    chosen = _chosen(policy)
    return key(*command, chosen), key(*migrate.facts_of_a_key(command, chosen))


def identity_of(job: Job, state_dir: Path, member: str = "") -> str:
    """Of the training alone: a job that is queued again may get other machines, and be given other options."""
    argv, ours = job.command.argv, _ours(job, state_dir)
    flags = {place: found for place, word in enumerate(argv) if (found := _MEETING_PLACE.fullmatch(word))}
    left_out = {*flags, *(place + 1 for place, found in flags.items() if "=" not in found[0])}
    variables = {**job.env, **job.command.env}
    facts = [
        [word for place, word in enumerate(argv) if place not in left_out],
        job.command.cwd,
        {name: value for name, value in variables.items() if not _OF_ONE_ALLOCATION.fullmatch(name)},
        job.world_size,
        job.data_parallel,
        [list(_stamps(path, ours)) for path in job.inputs],
    ]
    return _digest(facts) + member


def _ours(job: Job, state_dir: Path) -> list[str]:
    return [os.path.abspath(path) for path in (state_dir, job.output_dir) if path]


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def _chosen(policy: Policy) -> dict[str, object]:
    """Only what differs from the defaults, so that a new option or a new default leaves a key as it is."""
    usual = Policy()
    of_one_run = {name: getattr(usual, name) for name in ("train", "rehearse", "max_trials", "asks_first")}
    values = encode(replace(policy, **of_one_run))
    defaults = encode(usual)
    return {name: value for name, value in values.items() if value != defaults[name]}


def _stamps(path: str, ours: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    for file in itertools.islice(_files(path, ours), _MOST_FILES) if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            yield file, status.st_size, status.st_mtime_ns


def _files(root: str, ours: Sequence[str]) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if name[0] not in "._" and os.path.join(folder, name) not in ours)
        yield from (os.path.join(folder, name) for name in sorted(files) if not name.startswith("cache-"))
