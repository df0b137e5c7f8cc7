"""The state folder: one folder for each run, with its journal, and what is remembered between runs."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swiftguard import __version__
from swiftguard.core import Job, Outcome, Policy, UserError, Verdict
from swiftguard.runtime.shared.codec import decode, encode
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.store.files import write_atomically, writing
from swiftguard.store.journal import FORMAT, Busy, Journal, Record, read_journal
from swiftguard.store.migrate import with_todays_check

JOURNAL = "journal.jsonl"
_PARTS = ("runs", "remembered")
_PRIVATE = 0o700
_LOOK_SECONDS = 2  # that `is_locked` may hold a lock, on a machine that is very busy


@dataclass(frozen=True)
class RunFolder:
    """Where a run keeps what."""

    path: Path

    def log(self, launch: int) -> Path:
        return self.path / f"launch-{launch}.log"

    def scratch(self, launch: int) -> Path:
        return self.path / f"scratch-{launch}"

    def saved(self, launch: int) -> Path:
        """For the guard's checkpoint of the last good step."""
        return self.path / f"saved-{launch}"

    @property
    def carried(self) -> Path:
        """For what a run has counted that its checkpoints leave out."""
        return self.path / "carried"

    def unused_output(self, launch: int) -> Path:
        return self.path / f"unused-output-{launch}"

    @property
    def side_files(self) -> Path:
        return self.path / "files"

    def tokenised_index(self, settings: Settings) -> Path:
        """Where trials note the data that they tokenised. Other limits give other data."""
        return self.path / f"tokenised-{'-'.join(map(str, settings.data_limits))}.jsonl"

    def leftovers(self) -> list[Path]:
        """What is of use only while it runs: trials' output, and copies of configs that may hold secrets."""
        return [path for pattern in ("scratch-*", "files", "tokenised-*") for path in self.path.glob(pattern)]

    def tidy(self) -> None:
        for path in self.leftovers():
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()


@dataclass(frozen=True)
class RealLaunch:
    """Written before a real run starts, so that its checkpoints can be told from any others.

    It is written again whenever a script's Trainer says where it saves.
    """

    launch: int
    settings: Settings
    started: float
    existing: tuple[str, ...] = ()  # what the output folder held
    output_dir: str | None = None  # as the Trainer reported it; None: the job's
    training: int = 1  # which of the script's calls of Trainer.train it had reached
    shares_output: bool = False  # an earlier one saved to the same folder, so whose a checkpoint is cannot be told
    rehearses: bool = False  # it has not been told to train, though it will if the probe does not attach


@dataclass(frozen=True)
class End:
    """How a run ended."""

    exit_code: int
    checkpoint: str | None = None  # the newest complete one, if the training did not finish
    retry: int | None = None  # a launch that the same command is to try again


@dataclass(frozen=True)
class Run:
    """What a journal holds."""

    folder: Path
    job: Job
    policy: Policy
    started: str
    hardware: list[Record]
    outcomes: list[Outcome]
    real_launches: list[RealLaunch]
    verdict: Verdict | None  # the latest
    recipe: Record | None  # as last written
    exit_code: int | None  # None until the run has ended


def run_of(folder: Path, records: list[Record]) -> Run:
    try:
        latest = {record["record"]: record for record in records}
        start = latest["start"]
        launches = [decode(RealLaunch, record["launch"]) for record in records if record["record"] == "real"]
        outcomes = (with_todays_check(record["outcome"]) for record in records if record["record"] == "outcome")
        return Run(
            folder,
            decode(Job, start["job"]),
            decode(Policy, start["policy"]),
            start["date"],
            start["hardware"],
            [decode(Outcome, outcome) for outcome in outcomes],
            list({launch.launch: launch for launch in launches}.values()),
            decode(Verdict, with_todays_check(latest["verdict"]["verdict"])) if "verdict" in latest else None,
            latest.get("verdict", {}).get("recipe"),
            end.exit_code if (end := end_of(records)) else None,
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{folder / JOURNAL} is not the journal of a search, or is damaged. Check the path.") from None


def end_of(records: list[Record]) -> End | None:
    """None too if a launch has followed it."""
    last = next((record for record in reversed(records) if record["record"] in ("end", "real")), None)
    return decode(End, last) if last and last["record"] == "end" else None


def read_run(folder: Path) -> Run:
    return run_of(folder, read_journal(folder / JOURNAL)[0])


def is_locked(folder: Path) -> bool | None:
    """Whether a swiftguard holds this run's journal. None on a file system without locks."""
    try:
        with (folder / JOURNAL).open("rb") as journal:
            fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    return False


def _take_journal(folder: Path) -> Journal | None:
    """None if it is being written. One that is only being looked at is waited for, or its run would start anew."""
    deadline = time.monotonic() + _LOOK_SECONDS
    while True:
        with contextlib.suppress(Busy):
            return Journal(folder / JOURNAL)
        if is_locked(folder) or time.monotonic() > deadline:
            return None
        time.sleep(0.01)


def runs_under(folder: Path) -> list[Path]:
    """Those of a state folder, or of the nights in an output folder. Oldest first."""
    states = [folder, *folder.glob("nights/*/*--*")]
    return sorted((run for state in states for run in StateFolder(state).runs()), key=lambda run: run.name)


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def make_private(self) -> None:
        """Logs may quote the data, or a secret that was not known for one. A folder with other uses keeps its mode."""
        with writing(self.path):
            if not self.path.exists():
                write_atomically(self.path / ".gitignore", "*\n")
            names = set(os.listdir(self.path))
        folders = [self.path / name for name in _PARTS]
        if names.difference(_PARTS) == {".gitignore"}:
            folders.append(self.path)
        for folder in folders:
            with contextlib.suppress(OSError):  # not every file system has permissions
                folder.mkdir(_PRIVATE, exist_ok=True)
                folder.chmod(_PRIVATE)

    def runs(self, key: str = "") -> list[Path]:
        """Oldest first."""
        return sorted(journal.parent for journal in self.path.glob(f"runs/*{key}*/{JOURNAL}"))

    def tidy(self) -> None:
        """Removes what killed runs left."""
        for folder in filter(RunFolder.leftovers, map(RunFolder, self.runs())):
            with contextlib.suppress(OSError), (folder.path / JOURNAL).open("r+b") as journal:
                fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a living run holds it
                folder.tidy()

    def latest(self, keys: Sequence[str]) -> Journal | None:
        """The newest journal of the same command that no swiftguard is writing."""
        for folder in sorted((run for key in keys for run in self.runs(key)), reverse=True):
            if (journal := _take_journal(folder)) is None:
                continue
            if any(record["record"] == "start" for record in journal.records):
                return journal
            journal.close()
        return None

    def new_journal(self, key: str) -> Journal:
        while True:
            now = time.time()
            name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}.{int(now % 1 * 1000):03}-{key}-{os.getpid()}"
            with contextlib.suppress(Busy):  # another swiftguard was just looking whether it is unfinished
                return Journal(self.path / "runs" / name / JOURNAL)

    def remember(self, key: str, verdict: Verdict, original: Settings, trials: list[Record]) -> None:
        entry = {"format": FORMAT, "verdict": encode(verdict), "typed": encode(original), "trials": trials}
        write_atomically(self._memory(key), json.dumps({**entry, "version": __version__}))

    def recall(self, key: str) -> tuple[Verdict, Settings, list[Record]] | None:
        """What cannot be read, or another version of swiftguard has found, is simply measured again."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            entry = json.loads(self._memory(key).read_bytes())
            if entry["format"] == FORMAT and entry.get("version", __version__) == __version__:
                return decode(Verdict, entry["verdict"]), decode(Settings, entry["typed"]), list(entry["trials"])
        return None

    def forget(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self._memory(key).unlink()

    def _memory(self, key: str) -> Path:
        return self.path / "remembered" / f"{key}.json"
