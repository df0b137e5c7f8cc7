"""Starting launches. The controller sees only these protocols, and so also runs on a simulated device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from swiftguard.core import Job, Outcome, Trial
from swiftguard.probe.protocol import Resolved
from swiftguard.run.launch import Supervision
from swiftguard.run.rehearsal import ProbedLaunch
from swiftguard.run.spec import LaunchSpec, Purpose
from swiftguard.supervise import Machine
from swiftguard.supervise.devices import Monitor


class LiveLaunch(Protocol):
    spec: LaunchSpec

    def survey(self) -> list[Outcome]:
        """A rehearsal's first answer."""

    def measure(self, trial: Trial) -> Outcome: ...

    def finish(self, on_trainers: Callable[[Sequence[Resolved]], None]) -> Outcome:
        """Waits for its end. `on_trainers` hears of each Trainer that begins."""

    def close(self) -> None: ...


class Executor(Protocol):
    def start(self, spec: LaunchSpec) -> LiveLaunch: ...


class ProcessExecutor:
    def __init__(self, machine: Machine, memory_limit: int | None, shared: Supervision) -> None:
        self._machine, self._memory_limit, self._shared = machine, memory_limit, shared
        self.last: ProbedLaunch | None = None

    def monitor(self, job: Job, *, is_trial: bool = False) -> Monitor:
        devices, limit = job.env.get("CUDA_VISIBLE_DEVICES"), self._memory_limit
        return self._machine.monitor(devices, limit, on_cpu=job.on_cpu, ranks=job.world_size, is_trial=is_trial)

    def start(self, spec: LaunchSpec) -> LiveLaunch:
        signals = self._shared.signals
        if self.last is not None:
            self.last.process.monitor.wait_for_release(lambda: signals.stop)
        signals.raise_if_stopped()
        monitor = self.monitor(spec.resolved.job, is_trial=spec.purpose is not Purpose.TRAIN)
        self.last = ProbedLaunch(spec, monitor, self._shared)
        return self.last
