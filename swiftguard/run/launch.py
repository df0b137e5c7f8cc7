"""A launch as a process: its log, its channel to the probe, and its outcome."""

from __future__ import annotations

import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from swiftguard.core import SHORT_TRIAL_STEPS, Kind, Outcome, Trial
from swiftguard.report.narration import Narrator
from swiftguard.run.channel import Channel
from swiftguard.run.guard_log import GuardLog
from swiftguard.run.hooks import hooked_launch
from swiftguard.run.progress import ProgressKeeper
from swiftguard.run.request import TimedOut
from swiftguard.run.spec import LaunchSpec, Purpose
from swiftguard.run.team import Team
from swiftguard.run.trainers import Trainers
from swiftguard.runtime.shared.protocol import Attached, Check, Fault, Reached, Resolved, Stopped, Unguarded
from swiftguard.search import is_searchable
from swiftguard.store.files import write_side_files
from swiftguard.store.logs import LaunchLog
from swiftguard.store.runs import RunFolder
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Capture, Interrupted, PassThrough, Signals
from swiftguard.supervise.devices import Monitor

_KILLED = 128 + signal.SIGKILL
_BEFORE_STEP_ONE = 0.05  # seconds between looks at the channel, while the probe may be waiting for an answer


class State(Enum):
    STARTING = auto()  # it is to rehearse, and the probe has not taken over
    REHEARSING = auto()
    TRAINING = auto()  # for real, or a short trial's steps
    ENDED = auto()


@dataclass(frozen=True)
class Supervision:
    """What all launches of a run share."""

    environ: Mapping[str, str]
    signals: Signals
    secrets: Secrets
    folder: RunFolder
    deadline: float
    narrator: Narrator
    team: Team
    progress: ProgressKeeper


@dataclass(frozen=True)
class Listener:
    """What must be noted while a launch trains, since swiftguard may be killed before it ends."""

    on_trainers: Callable[[Sequence[Resolved]], None]
    on_rescue: Callable[[Outcome], None]


class ProcessLaunch:
    def __init__(self, spec: LaunchSpec, monitor: Monitor, shared: Supervision) -> None:
        self.spec, self.purpose, self._job, self._shared = spec, spec.purpose, spec.resolved.job, shared
        self.state = State.STARTING if spec.trial.work else State.TRAINING
        self._scratch = shared.folder.scratch(spec.number)
        shutil.rmtree(self._scratch, ignore_errors=True)
        write_side_files(spec.command.files, 0o600)
        self._channel = Channel(self._scratch / "channel")
        self._guard_log = GuardLog()
        self._log = LaunchLog(shared.folder.log(spec.number), shared.secrets)
        output = PassThrough() if self.purpose is Purpose.TRAIN else Capture()
        output.copy_to = self._log.write
        self.process = hooked_launch(spec.command, shared.environ, spec.hooks, output, monitor, shared.signals)
        self.process.has_one_rank = self._has_one_rank
        self.process.is_saving = lambda: self._has_reached("saving") and not self._channel.events(Stopped)
        # After an OOM the command is started again. A launcher that was killed has not ended its ranks.
        self.process.leaves_ranks = lambda failure: failure.killed or (failure.is_oom and not self._job.unsearchable)

    def short_trial(self) -> Outcome:
        self._wait("running the first steps", lambda: False)
        return self._pooled(self._outcome(self.spec.trial))

    def _to_its_end(self, listener: Listener) -> Outcome:
        self._watch(listener, lambda: False)
        if self._has_reached("no way back"):
            return Outcome(self.spec.trial, self.spec.number, unprobed="the probe could not undo its own steps")
        return self._ended(self.spec.trial)

    def _pooled(self, outcome: Outcome, *, is_probed: bool = False) -> Outcome:
        """Every node calls this once for each answer, and once for the end of a launch."""

        def wait() -> None:
            time.sleep(0.005) if self.process.is_over else self._pump(0.005)
            self._shared.signals.raise_if_stopped()

        return self._shared.team.pooled(outcome, self.process, wait, is_probed)

    def _watch(self, listener: Listener, is_done: Callable[[], object]) -> None:
        """A launch whose output is the user's to see."""
        spec, narrator = self.spec, self._shared.narrator
        while not self.process.is_over and not is_done():
            self._pump(_BEFORE_STEP_ONE if self.state is State.STARTING and self.process.scanner.step is None else 1)
            if (trainers := self._trainers()).reports:
                listener.on_trainers(trainers.reports)
            for refused in self._guard_log.refusals(self._channel):
                self._end_the_line()
                narrator.refused(refused)
            for rescued in self._guard_log.follow(self._channel):
                self._log.write(rescued.traceback.encode(errors="replace"))
                if rescued.remedy:
                    self._end_the_line()
                    listener.on_rescue(self._guard_log.outcome_of(rescued, spec, self.process.monitor.limit))
            self._tell_faults()
            for unguarded in self._channel.take(Unguarded):
                narrator.unguarded(unguarded.reason)
            if spec.trial.work and self.process.scanner.step and not self._has_reached("transformers"):
                narrator.unguarded("the probe has met no transformers.Trainer")
            taken = trainers.settings_of(trainers.searched()) or spec.settings
            if spec.settings.asks_like(self._job.settings):  # whose arguments may be only a guess
                taken = taken.with_arguments_of(spec.settings)
            is_ignored = taken != spec.settings
            if self._has_reached("no way back") or (is_ignored and not spec.settings.trains_like(self._job.settings)):
                self.process.kill()

    def _ended(self, trial: Trial) -> Outcome:
        narrator, stop = self._shared.narrator, self._shared.signals.stop
        narrator.ended(self.process.output.ends_a_line, self.process.leftovers)
        outcome = self._outcome(trial)
        if stops := self._channel.events(Stopped):  # the signal may have come to another node
            error = next((last_line(own.error) for own in stops if own.error), None)
            narrator.stopped(stops[0].step, error)
        if stop == signal.SIGTERM and (stops or (self._job.world_size > 1 and not outcome.passed)):
            raise Interrupted(128 + stop)  # torchrun exits with 1
        if stop is not None:  # a trainer that saves and exits with 0 has not finished either
            raise Interrupted(0 if outcome.passed else outcome.exit_code or 128 + stop)
        if outcome.resolved:  # what the probe turned, and the pieces that stand for a smaller batch
            turned = trial.settings.changes_from(self.spec.settings)
            outcome = replace(outcome, resolved=outcome.resolved.with_values_of(trial.settings, turned))
        outcome = self._guard_log.added_to(outcome, self.spec.resolved.training or 1)
        narrator.beyond_the_recipe(self._guard_log.other_trainings(self.spec.resolved.training or 1))
        return outcome

    def _tell_faults(self) -> None:
        for fault in self._channel.take(Fault):
            self._log.write(fault.traceback.encode(errors="replace"))
            self._end_the_line()
            self._shared.narrator.fault(fault.part, last_line(fault.traceback))

    def _end_the_line(self) -> None:
        if isinstance(self.process.output, PassThrough) and not self.process.output.ends_a_line:
            self._shared.narrator.console.end_line()

    def _has_reached(self, point: str) -> bool:
        return Reached(point) in self._channel.events(Reached)

    def _check(self, training: int) -> Check | None:
        return next((check for check in reversed(self._channel.events(Check)) if check.training == training), None)

    def close(self) -> None:
        self.state = State.ENDED
        self.process.kill()
        self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _has_one_rank(self) -> bool:
        """A script may start ranks of its own, which its command does not show."""
        if reports := self._channel.events(Resolved):
            return reports[-1].ranks == 1
        return self._job.world_size == 1 and len(self.process.tree.names(anew=True)) == 1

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
        if self.purpose is Purpose.TRAIN or self.state is State.REHEARSING:  # that was an earlier evaluation's count
            return False
        return (process.scanner.step or 0) > SHORT_TRIAL_STEPS + 1 and process.tree.exit_code in (None, _KILLED)

    def _pump(self, timeout: float) -> None:
        self.process.pump(timeout)
        self._log.touch()
        self._shared.progress.note(self.spec.number, self.process, trains=self.purpose is Purpose.TRAIN)
        if not self.process.is_over:
            self._shared.team.watch(self.process)
        if self.spec.hooks.channel:
            self._channel.listen()
        if self.state is State.STARTING and self._channel.events(Attached):
            self.state = State.REHEARSING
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
            check=self._check(len(trainers.reports)),
        )


def last_line(traceback: str) -> str:
    return traceback.strip().rpartition("\n")[2][:200]
