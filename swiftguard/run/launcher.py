"""Turning a trial into a launch, and a launch into an outcome."""

from __future__ import annotations

import shutil
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swiftguard.core import SHORT_TRIAL_STEPS, Command, Job, Kind, Outcome, Policy, Trial
from swiftguard.frameworks import TrainingCommand, TrialRun
from swiftguard.knobs import Settings
from swiftguard.report.console import Console
from swiftguard.run import hooks
from swiftguard.run.channel import Channel, Event
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.passing import tell_leftovers
from swiftguard.run.request import TimedOut
from swiftguard.search import is_searchable
from swiftguard.store.files import write_side_files
from swiftguard.store.logs import LaunchLog
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Capture, Launch, Machine, Output, PassThrough, Signals
from swiftguard.supervise.devices import Monitor

_KILLED = 128 + signal.SIGKILL
_ANOTHER_TRAINER = (
    "a further Trainer of the script, with another batch, ran out of memory. Lower its batch size in the code"
)


@dataclass
class Running:
    """A launch with its log and its channel to the probe."""

    number: int
    launch: Launch
    log: LaunchLog
    channel: Channel
    scratch: Path
    has_probe: bool

    def reports(self) -> list[Event]:
        """One for each call of Trainer.train so far, from the first rank."""
        events = self.channel.events("resolved")
        return [event for event in events if event["source"] == events[0]["source"]]

    def resolved(self, asked: Settings) -> tuple[Settings | None, Event]:
        """What the first Trainer reported, if it has."""
        report = next(iter(self.reports()), {})
        return _settings_in(report, asked), report


def _settings_in(report: Event, asked: Settings) -> Settings | None:
    return replace(asked, **report["settings"]) if report else None


@dataclass
class Launcher:
    reading: TrainingCommand
    job: Job
    policy: Policy
    environ: Mapping[str, str]
    machine: Machine
    signals: Signals
    console: Console
    secrets: Secrets
    folder: Path
    deadline: float
    original: Settings  # what the trainer made of the typed command
    training: int | None = None  # the call of Trainer.train that reported `typed`, once one has
    last_capture: Capture | None = None
    _last: Running | None = None
    _born: int = field(default_factory=time.time_ns)

    def command(
        self, settings: Settings, side_dir: Path, *, trial: TrialRun | None = None, resume: Path | None = None
    ) -> Command:
        return self.reading.render(settings, side_dir, original=self.original, trial=trial, resume=resume)

    def _splits_by_flags(self, settings: Settings) -> bool:
        return self.reading.splits_by_flags(settings, self.original)

    def log_path(self, number: int) -> Path:
        return self.folder / f"launch-{number}.log"

    def real(
        self, number: int, trial: Trial, resume: Checkpoint | None, on_reports: Callable[[list[Event]], None]
    ) -> Outcome:
        flag = resume.path if resume and resume.owner is None else None
        command = self.command(trial.settings, self.folder / "files", resume=flag)
        # A script may ignore a flag, so what its Trainer really got is checked before any step is taken.
        versions = self.job.versions
        is_checked = self.reading.framework.is_script and (not versions or "transformers" in versions)
        wanted: dict[str, Any] = {"channel": True} if is_checked else {}
        if is_checked and resume is not None:
            wanted["resume"] = {"path": str(resume.path), "owner": resume.owner, "typed": self.job.resume_from}
        if (ledger := self._ledger(trial.settings)).exists():
            wanted["tokenised"] = str(ledger)
        running = self._start(number, command, PassThrough(), wanted)
        try:
            while not running.launch.is_over:
                self.pump(running)
                if reports := running.reports():
                    on_reports(reports)
                resolved = _settings_in(self._searched(reports, trial.settings), trial.settings)
                if trial.settings != self.job.settings and resolved not in (None, trial.settings):
                    running.launch.kill()
            if not running.launch.output.ends_a_line:
                self.console.end_line()
            tell_leftovers(running.launch, self.console)
            self._warn_of_a_mixed_split(running.reports(), trial.settings)
            return self.outcome(running, trial)
        finally:
            self.close(running)

    def short(self, number: int, trial: Trial) -> Outcome:
        running = self.start_trial(number, trial.settings, evaluate=trial.evaluate)
        try:
            self.wait_for_trial(running, "running the first steps", lambda: False)
            return self.outcome(running, trial)
        finally:
            self.close(running)

    def start_trial(
        self, number: int, settings: Settings, *, evaluate: bool, rehearse: Mapping[str, Any] | None = None
    ) -> Running:
        output_dir = self.folder / f"scratch-{number}" / "output"
        command = self.command(settings, self.folder / "files", trial=TrialRun(output_dir, SHORT_TRIAL_STEPS, evaluate))
        wanted: dict[str, Any] = {"channel": True, **({"rehearse": rehearse} if rehearse else {})}
        if self.reading.framework.is_script:  # whatever the script sets in its code
            arguments = {
                "output_dir": str(output_dir),
                "logging_dir": str(output_dir),
                "report_to": [],
                "push_to_hub": False,
            }
            arguments |= {"save_strategy": "no", "load_best_model_at_end": False}
            wanted |= {
                "arguments": arguments if rehearse else {**arguments, "max_steps": SHORT_TRIAL_STEPS},
                "stop_after_training": True,
                "stop_if_only_evaluating": self.policy.train and number == 1,
            }
        else:
            wanted["tokenised"] = str(self._ledger(settings))
        if self.last_capture is not None:
            self.last_capture.discard()
        self.last_capture = Capture()
        return self._start(number, command, self.last_capture, wanted)

    def wait_for_trial(self, running: Running, activity: str, is_done: Callable[[], object]) -> None:
        shown = 0.0
        while not running.launch.is_over and not is_done():
            self.pump(running, 0.01)
            if self.has_overrun(running):
                running.launch.kill()
            if time.monotonic() - shown > 0.5:
                shown = time.monotonic()
                self.console.progress(f"  {running.channel.progress or activity} ({running.launch.seconds:.0f} s)")
        self.signals.raise_if_stopped()

    @staticmethod
    def has_overrun(running: Running) -> bool:
        """A script that ignores max_steps has passed the trial all the same."""
        launch = running.launch
        return (launch.scanner.step or 0) > SHORT_TRIAL_STEPS + 1 and launch.tree.exit_code in (None, _KILLED)

    def pump(self, running: Running, timeout: float = 1) -> None:
        running.launch.pump(timeout)
        running.log.touch()
        if running.has_probe:
            running.channel.listen()
        if time.monotonic() > self.deadline:
            raise TimedOut

    def outcome(self, running: Running, trial: Trial) -> Outcome:
        """Of a launch that is over."""
        launch, monitor = running.launch, running.launch.monitor
        is_trial = isinstance(launch.output, Capture)
        failure = launch.failure()
        if is_trial and failure and failure.kind is Kind.KILLED and self.has_overrun(running):
            failure = None
        running.log.close()
        asked, reports = trial.work.launch if trial.work else trial.settings, running.reports()
        report = self._searched(reports, asked)
        if len(reports) > 1 and is_searchable(self.job, failure):
            if asked == self.job.settings and self.training is None:
                report = reports[-1]  # the search is for the Trainer that ran out of memory
            elif not self._has_the_split(reports[-1], asked):
                self.job = replace(self.job, unsearchable=_ANOTHER_TRAINER)
        return Outcome(
            trial,
            running.number,
            failure,
            launch.tree.exit_code if failure or not is_trial else 0,
            launch.seconds,
            monitor.peak,
            monitor.limit,
            launch.scanner.step,
            _settings_in(report, asked),
            report.get("ranks"),
            training=len(reports) or 1,
            timeline=tuple(monitor.timeline),
        )

    def close(self, running: Running) -> None:
        running.launch.kill()
        running.log.close()
        shutil.rmtree(running.scratch, ignore_errors=True)

    def tidy(self) -> None:
        """The side files of a launch are copies of the user's configs, with any secret that those hold."""
        shutil.rmtree(self.folder / "files", ignore_errors=True)
        for ledger in self.folder.glob("tokenised-*"):
            ledger.unlink(missing_ok=True)
        if self.last_capture is not None:
            self.last_capture.discard()

    def monitor(self, *, is_trial: bool) -> Monitor:
        job, selection = self.job, self.job.env.get("CUDA_VISIBLE_DEVICES")
        limit = self.policy.memory_limit
        return self.machine.monitor(selection, limit, on_cpu=job.on_cpu, ranks=job.world_size, is_trial=is_trial)

    def wait_for_memory(self) -> None:
        if self._last is not None:
            self._last.launch.monitor.wait_for_release(lambda: self.signals.stop)
        self.signals.raise_if_stopped()

    def _searched(self, reports: list[Event], asked: Settings) -> Event:
        """The report of the Trainer that the settings are meant for. A script may have others."""
        reports = reports[(self.training or 1) - 1 :]
        if self.training is None and not self.original.trains_like(self.job.settings):  # a remembered recipe
            reports = [report for report in reports if _settings_in(report, asked) == asked]
        elif self.training is not None and not self._splits_by_flags(asked):
            reports = [report for report in reports if self._has_the_split(report, asked)]
        return next(iter(reports), {})

    def _has_the_split(self, report: Event, asked: Settings) -> bool:
        return replace(asked, **report["settings"]).split in (asked.split, self.original.split)

    def _warn_of_a_mixed_split(self, reports: list[Event], asked: Settings) -> None:
        """Where a module that was not read derives a further Trainer from the flags. It may also be a coincidence."""
        if asked.split == self.original.split or not self._splits_by_flags(asked):
            return
        for other in (replace(asked, **report["settings"]) for report in reports[1:]):
            if (other.batch_size == asked.batch_size) != (other.grad_accum == asked.grad_accum):
                self.console.warn(
                    f"a further Trainer ran with batch {other.batch_size} × accumulation {other.grad_accum}. If it "
                    "takes one of them from the changed flags, its effective batch has changed: set both in the code"
                )
                return

    def _ledger(self, settings: Settings) -> Path:
        """Where trials note the data that they tokenised. Other caps give other data, and so may a later day."""
        return self.folder / f"tokenised-{self._born}-{settings.max_length}-{settings.max_pixels}.jsonl"

    def _start(self, number: int, command: Command, output: Output, wanted: dict[str, Any]) -> Running:
        self.wait_for_memory()
        job, scratch = self.job, self.folder / f"scratch-{number}"
        shutil.rmtree(scratch, ignore_errors=True)
        write_side_files(command.files, 0o600)
        channel, marker = Channel(scratch / "channel"), scratch / "capped"
        monitor = self.monitor(is_trial=isinstance(output, Capture))
        if "channel" in wanted:
            wanted["channel"] = str(channel.folder)
        wanted |= hooks.gpu_limit(None if job.on_cpu else self.policy.memory_limit, marker)
        hooked = hooks.with_hooks(
            command, self.environ, wanted and {**wanted, "gpus": monitor.share(scratch / "gpus.json")}
        )
        log = LaunchLog(self.log_path(number), self.secrets)
        output.copy_to = log.write
        launch = Launch(hooked, self.environ, output, monitor, self.signals)
        launch.enforces_limit = lambda: not marker.exists()
        self._last = Running(number, launch, log, channel, scratch, has_probe="channel" in wanted)
        return self._last
