"""Whether a run is live, stopped or finished, and how far it has come: as JSON, and in words."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from swiftguard.core import Mode, Phase, Status
from swiftguard.report import wording
from swiftguard.store.progress import TRAINING, Progress, boot_id, read_progress
from swiftguard.store.runs import Run, is_locked
from swiftguard.units import format_size

LIVE, STOPPED, FINISHED = "live", "stopped", "finished"
_SILENT_SECONDS = 90  # NFS may show a file as it was a minute ago
_OVERDUE_SECONDS = 60


@dataclass(frozen=True)
class RunStatus:
    """Its fields are the keys of `status --json`."""

    run: str
    state: str
    activity: str | None
    command: tuple[str, ...]
    started: str
    host: str | None
    pid: int | None
    exit_code: int | None
    step: int | None
    total_steps: int | None
    last_step_at: str | None
    seconds_per_step: float | None
    seconds_left: int | None
    memory_bytes: int | None
    peak_bytes: int | None
    limit_bytes: int | None
    rescues: int
    steps_redone: int
    restarts: int


def is_live(folder: Path) -> bool:
    """Ask before reading the journal, or a run that ends in between would seem to have been killed.

    Its lock goes with the process, so no process id is trusted. Where that cannot be seen, fresh progress counts.
    """
    locked, progress = is_locked(folder), read_progress(folder)
    if locked or (locked is False and progress.boot == boot_id()):
        return locked
    return time.time() - progress.written_at < _SILENT_SECONDS


def status_of(run: Run, *, was_live: bool) -> RunStatus:
    progress = read_progress(run.folder)
    live = was_live and run.exit_code is None
    has_trained = run.verdict is not None and run.verdict.status is Status.FINISHED
    # A trainer may save on SIGTERM, and exit with 0.
    is_finished = has_trained or (run.exit_code == 0 and not run.policy.train)
    redone, restarts = _rescues(run)
    return RunStatus(
        run=str(run.folder.absolute()),
        state=LIVE if live else FINISHED if is_finished else STOPPED,
        activity=progress.activity if live and progress.written_at else None,
        command=run.job.command.argv,
        started=run.started,
        host=progress.host,
        pid=progress.pid if live else None,
        exit_code=run.exit_code,
        step=progress.step,
        total_steps=progress.steps or run.job.max_steps,
        last_step_at=_date(progress.stepped_at) if progress.stepped_at else None,
        seconds_per_step=progress.seconds_per_step and float(f"{progress.seconds_per_step:.4g}"),
        seconds_left=_seconds_left(progress, run.job.max_steps) if live else None,
        memory_bytes=progress.memory if live else None,
        peak_bytes=progress.peak,
        limit_bytes=progress.limit,
        rescues=redone + restarts,
        steps_redone=redone,
        restarts=restarts,
    )


def _rescues(run: Run) -> tuple[int, int]:
    """The steps that were redone, each once however many ranks and remedies it took, and the restarts."""
    ooms = [(outcome, outcome.failure) for outcome in run.outcomes if outcome.failure]
    redone = {(o.launch, oom.step, oom.phase is Phase.EVAL) for o, oom in ooms if o.trial.mode is Mode.RESCUE}
    last = max((real.launch for real in run.real_launches), default=0)
    return len(redone), sum(o.trial.mode is Mode.REAL and oom.is_oom and o.launch < last for o, oom in ooms)


def _seconds_left(progress: Progress, max_steps: int | None) -> int | None:
    total = progress.steps or max_steps
    if progress.activity != TRAINING or not (total and progress.step and progress.seconds_per_step):
        return None
    under_way = min(progress.written_at - (progress.stepped_at or 0), progress.seconds_per_step)
    return max(0, round((total - progress.step) * progress.seconds_per_step - under_way))


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def state_in_words(status: RunStatus) -> str:
    if status.state == LIVE:
        words = f"{LIVE}, {status.activity}" if status.activity else LIVE
        return f"{words} on {status.host}" if status.host else words
    return f"{status.state} (exit code {status.exit_code})" if status.exit_code else status.state


def figures(status: RunStatus) -> list[str]:
    """What is not known is left out."""
    of_limit = f" of {format_size(status.limit_bytes)}" if status.limit_bytes else ""
    restarts = f" ({status.restarts} by a restart)" if status.restarts else ""
    rescues = "1 rescue" if status.rescues == 1 else f"{status.rescues or 'no'} rescues"
    parts = (
        status.step and f"step {status.step:,}" + (f" of {status.total_steps:,}" if status.total_steps else ""),
        status.seconds_left is not None and f"{duration(status.seconds_left)} left",
        status.seconds_per_step and f"{wording.rounded(status.seconds_per_step)} s/step",
        _overdue(status),
        status.memory_bytes and f"memory {format_size(status.memory_bytes)}",
        status.peak_bytes and f"peak {format_size(status.peak_bytes)}{of_limit}",
        rescues + restarts,
    )
    return [str(part) for part in parts if part]


def _overdue(status: RunStatus) -> str | None:
    if status.activity != TRAINING or not status.last_step_at:
        return None
    waited = time.time() - datetime.fromisoformat(status.last_step_at).timestamp()
    is_overdue = waited > max(_OVERDUE_SECONDS, 3 * (status.seconds_per_step or 0))
    return f"no step for {duration(waited)}" if is_overdue else None


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s" if minutes else f"{rest} s"
