"""Keeping a run's progress for `swiftguard status`. A thread writes it, so the run never waits for the disk."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from swiftguard.store.progress import SEARCHING, STARTING, TRAINING, boot_id, read_progress, write_progress
from swiftguard.supervise.launch import Launch

_WRITE_SECONDS = 1
_PARTING_SECONDS = 0.5  # that the last write may take
_RECENT_SECONDS = 300
_RECENT_STEPS = 10


class Pace:
    """The time for a step of late, evaluations and saves included. The wait for the first one is left out."""

    def __init__(self) -> None:
        self._marks: deque[tuple[int, float]] = deque()

    @property
    def step(self) -> int | None:
        return self._marks[-1][0] if self._marks else None

    @property
    def seconds_per_step(self) -> float | None:
        if len(self._marks) < 2:
            return None
        (first, began), (last, ended) = self._marks[0], self._marks[-1]
        return (ended - began) / (last - first)

    def add(self, step: int, now: float) -> None:
        if step <= (self.step or 0):  # another Trainer has begun
            self._marks.clear()
        self._marks.append((step, now))
        while len(self._marks) > _RECENT_STEPS and now - self._marks[0][1] > _RECENT_SECONDS:
            self._marks.popleft()


class ProgressKeeper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        earlier = read_progress(folder)  # of the killed run that this one goes on from
        self._progress = replace(
            earlier, activity=STARTING, memory=None, host=os.uname().nodename, pid=os.getpid(), boot=boot_id()
        )
        self._launch: int | None = None
        self._pace = Pace()
        self._is_closed = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        # It inherits the mask. A signal that it took would not wake the main thread, which must pass that on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(RuntimeError):  # the host allows no more threads
            self._writer.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def note(self, number: int, launch: Launch, *, trains: bool) -> None:
        """Called for each piece of output, so it does next to nothing unless something has changed."""
        step, monitor = launch.scanner.step, launch.monitor
        if number != self._launch:
            self._launch = number
            self._pace = Pace()
            self._progress = replace(self._progress, activity=STARTING if trains else SEARCHING)
        if step and step != self._pace.step:
            self._pace.add(step, time.monotonic())
            self._note_a_step(number, launch, trains)
        if (monitor.used, monitor.peak) != (self._progress.memory, self._progress.peak):
            self._progress = replace(self._progress, memory=monitor.used, peak=monitor.peak, limit=monitor.limit)

    def _note_a_step(self, number: int, launch: Launch, trains: bool) -> None:
        speed = self._pace.seconds_per_step
        if trains:
            self._progress = replace(
                self._progress,
                activity=TRAINING,
                step=launch.scanner.step,
                steps=launch.scanner.total_steps,
                stepped_at=time.time(),
                seconds_per_step=speed,
            )
        elif speed:
            self._progress = replace(self._progress, trial_speeds={**self._progress.trial_speeds, number: speed})

    def close(self) -> None:
        self._is_closed.set()
        if self._writer.is_alive():
            self._writer.join(_PARTING_SECONDS)

    def _keep_writing(self) -> None:
        """Also when nothing has changed: on another host, that is the sign of life."""
        while True:
            is_last = self._is_closed.is_set()
            write_progress(self._folder, replace(self._progress, written_at=time.time()))
            if is_last:
                return
            self._is_closed.wait(_WRITE_SECONDS)
