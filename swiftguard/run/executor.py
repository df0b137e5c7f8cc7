"""Starting launches. The controller sees only these protocols, and so also runs on a simulated device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from swiftguard.core import Job, Outcome
from swiftguard.run.launch import Listener, Supervision
from swiftguard.run.rehearsal import ProbedLaunch
from swiftguard.run.spec import LaunchSpec, Purpose
from swiftguard.runtime.shared.search import Search
from swiftguard.supervise import Machine
from swiftguard.supervise.devices import Monitor


class LiveLaunch(Protocol):
    spec: LaunchSpec

    @property
    def can_train(self) -> bool:
        """Whether it has rehearsed, and the training can follow."""

    def survey(self, listener: Listener) -> list[Outcome]:
        """A rehearsal's first answer, or the end of a training that the probe did not attach to."""

    def plan(self, search: Search) -> Iterator[Outcome]: ...

    def short_trial(self) -> Outcome: ...

    def train(self, spec: LaunchSpec) -> None:
        """Ends the rehearsal. From here on `spec` describes the launch."""

    def finish(self, listener: Listener) -> Outcome | None:
        """Waits for its end. None if the probe could not undo its work, and so no step was taken."""

    def close(self) -> None: ...


class Executor(Protocol):
    def start(self, spec: LaunchSpec) -> LiveLaunch: ...


class ProcessExecutor:
    def __init__(self, machine: Machine, memory_limit: int | None, shared: Supervision) -> None:
        self._machine, self._memory_limit, self._shared = machine, memory_limit, shared
        self.last: ProbedLaunch | None = None

    def monitor(self, job: Job, *, is_trial: bool = False) -> Monitor:
        devices, limit = job.env.get("CUDA_VISIBLE_DEVICES"), self._memory_limit
        ranks, own = (job.meeting.ranks_on_the_node, job.meeting.device) if job.meeting else (job.world_size, None)
        if own is not None:  # the other devices are other supervisors' to watch
            listed = (devices or "").split(",")
            devices = str(own) if devices is None else listed[own % len(listed)]
        return self._machine.monitor(devices, limit, on_cpu=job.on_cpu, ranks=ranks, is_trial=is_trial)

    def start(self, spec: LaunchSpec) -> LiveLaunch:
        signals = self._shared.signals
        if self.last is not None:
            self.last.process.end_spared_jobs()
            self.last.process.monitor.wait_for_release(lambda: signals.stop)
        signals.raise_if_stopped()
        monitor = self.monitor(spec.resolved.job, is_trial=spec.purpose is not Purpose.TRAIN)
        self.last = ProbedLaunch(spec, monitor, self._shared)
        return self.last
