"""A launch as a process: its log, its channel to the probe, and its outcome."""

from __future__ import annotations

import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from swiftguard.core import SHORT_TRIAL_STEPS, Kind, Outcome, Trial
from swiftguard.probe.protocol import Resolved
from swiftguard.report.narration import Narrator
from swiftguard.run.channel import Channel
from swiftguard.run.hooks import hooked_launch
from swiftguard.run.request import TimedOut
from swiftguard.run.spec import LaunchSpec, Purpose
from swiftguard.run.trainers import Trainers
from swiftguard.search import is_searchable
from swiftguard.store.files import write_side_files
from swiftguard.store.logs import LaunchLog
from swiftguard.store.runs import RunFolder
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Capture, Interrupted, PassThrough, Signals
from swiftguard.supervise.devices import Monitor

_KILLED = 128 + signal.SIGKILL


@dataclass(frozen=True)
class Supervision:
    """What all launches of a run share."""

    environ: Mapping[str, str]
    signals: Signals
    secrets: Secrets
    folder: RunFolder
    deadline: float
    narrator: Narrator


class ProcessLaunch:
    def __init__(self, spec: LaunchSpec, monitor: Monitor, shared: Supervision) -> None:
        self.spec, self.purpose, self._job, self._shared = spec, spec.purpose, spec.resolved.job, shared
        self._scratch = shared.folder.scratch(spec.number)
        shutil.rmtree(self._scratch, ignore_errors=True)
        write_side_files(spec.command.files, 0o600)
        self._channel = Channel(self._scratch / "channel")
        self._log = LaunchLog(shared.folder.log(spec.number), shared.secrets)
        output = PassThrough() if self.purpose is Purpose.TRAIN else Capture()
        output.copy_to = self._log.write
        self.process = hooked_launch(spec.command, shared.environ, spec.hooks, output, monitor, shared.signals)

    def finish(self, on_trainers: Callable[[Sequence[Resolved]], None]) -> Outcome:
        spec, stop = self.spec, self._shared.signals
        if self.purpose is not Purpose.TRAIN:
            self._wait("running the first steps", lambda: False)
            return self._outcome(spec.trial)
        while not self.process.is_over:
            self._pump(1)
            if (trainers := self._trainers()).reports:
                on_trainers(trainers.reports)
            is_ignored = trainers.settings_of(trainers.searched()) not in (None, spec.settings)
            if is_ignored and spec.settings != self._job.settings:
                self.process.kill()
        self._shared.narrator.ended(self.process.output.ends_a_line, self.process.leftovers)
        self._shared.narrator.further_trainer(self._trainers().with_half_the_split())
        outcome = self._outcome(spec.trial)
        if stop.stop is not None:  # a trainer that saves and exits with 0 has not finished either
            raise Interrupted(0 if outcome.passed else outcome.exit_code or 128 + stop.stop)
        return outcome

    def close(self) -> None:
        self.process.kill()
        self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _trainers(self) -> Trainers:
        return Trainers(self.spec, self._channel.first_ranks(Resolved))

    def _wait(self, activity: str, is_done: Callable[[], object]) -> None:
        shown = 0.0
        while not self.process.is_over and not is_done():
            self._pump(0.01)
            if self._has_overrun():
                self.process.kill()
            if time.monotonic() - shown > 0.5:
                shown = time.monotonic()
                self._shared.narrator.progress(self._channel.progress or activity, self.process.seconds)
        self._shared.signals.raise_if_stopped()

    def _has_overrun(self) -> bool:
        """A script that ignores max_steps has passed the trial all the same."""
        process = self.process
        return (process.scanner.step or 0) > SHORT_TRIAL_STEPS + 1 and process.tree.exit_code in (None, _KILLED)

    def _pump(self, timeout: float) -> None:
        self.process.pump(timeout)
        self._log.touch()
        if self.spec.hooks.channel:
            self._channel.listen()
        if time.monotonic() > self._shared.deadline:
            raise TimedOut

    def _outcome(self, trial: Trial) -> Outcome:
        """Of a launch that is over."""
        process, monitor, trainers = self.process, self.process.monitor, self._trainers()
        failure, is_trial = process.failure(), self.purpose is not Purpose.TRAIN
        if is_trial and failure and failure.kind is Kind.KILLED and self._has_overrun():
            failure = None
        self._log.close()
        ran_out = is_searchable(self._job, failure)
        report = trainers.searched(ran_out=ran_out)
        return Outcome(
            trial,
            self.spec.number,
            failure,
            process.tree.exit_code if failure or not is_trial else 0,
            process.seconds,
            monitor.peak,
            monitor.limit,
            process.scanner.step,
            trainers.settings_of(report),
            report.ranks if report else None,
            training=len(trainers.reports) or 1,
            in_another_trainer=ran_out and trainers.last_is_another(),
            timeline=tuple(monitor.timeline),
        )
