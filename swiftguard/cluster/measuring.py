"""One job searched on one target, on the node that holds the devices."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from swiftguard.cluster.findings import Finding, Part, Search
from swiftguard.core import Mode, Status, UserError
from swiftguard.nodes.links import KEY_VARIABLE
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.report.excerpts import last_launch_log, log_tail
from swiftguard.report.results import DOES_NOT_FIT, ERROR, FITS, TIMED_OUT
from swiftguard.run.placement import DEVICES, OWNED
from swiftguard.run.request import Placement, Request, Result, TimedOut
from swiftguard.shell.entry import guard
from swiftguard.store.files import write_side_files, writing
from swiftguard.store.logs import LaunchLog
from swiftguard.store.progress import read_progress
from swiftguard.store.recipe import command_of
from swiftguard.store.runs import Run, StateFolder, read_run
from swiftguard.store.secrets import Secrets

_COPY_SECONDS = 10  # a process outside the search may hold the pipe open
_MEETING_SECONDS = 80  # within the runner's overtime
_OF_A_MEETING = ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


class Stopped(Exception):
    """A signal ended the search, so it found nothing."""


def measure(search: Search, environ: Mapping[str, str], part: Part | None = None) -> Finding:
    """`environ` selects the devices that were reserved."""
    if part:
        environ = {**environ, KEY_VARIABLE: part.peer_key}
    if part and part.meeting.place:
        search = replace(search, folder=os.path.join(search.folder, f"node-{part.meeting.place}"))
    started, secrets = time.monotonic(), Secrets(search.pair.job.command, environ)
    folder = Path(search.folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    log = LaunchLog(folder / "search.log", secrets)
    try:
        with _output_into(log):
            result = _search(search, environ, part)
            finding = replace(_conclude(search, result), left_out=list(result.left_out))
    except TimedOut:
        finding = Finding(TIMED_OUT, f"it was stopped after {search.timeout:g} s, the plan's timeout")
    except UserError as error:
        finding = Finding(ERROR, str(error))
    finally:
        shutil.rmtree(search.side_folder, ignore_errors=True)  # a copy of the user's config may hold a token
    if finding.recipe:
        write_side_files(command_of(finding.recipe, search.side_folder).files)
    run = next(reversed(StateFolder(folder).runs()), None)
    if run and finding.status == FITS:
        finding = _with_speed(finding, read_run(run))
    launch_log = last_launch_log(run) if run and finding.status != DOES_NOT_FIT else None
    return replace(
        finding,
        message=secrets.hide(finding.message),
        versions=finding.versions or (read_run(run).job.versions if run else {}),
        run=str(run) if run else None,
        log_tail="" if finding.status == FITS else log_tail(launch_log or log.path),
        seconds=round(time.monotonic() - started, 1),
        devices=environ[DEVICES],
    )


def _with_speed(finding: Finding, run: Run) -> Finding:
    """As it was timed with the recipe's settings and plan. A rehearsal runs no whole step, and so times none."""
    verdict = run.verdict
    for outcome in reversed(run.outcomes):
        trial = outcome.trial
        is_chosen = verdict and verdict.settings in (trial.settings, outcome.resolved) and verdict.plan == trial.plan
        if not (is_chosen and outcome.passed):
            continue
        if trial.mode is Mode.SHORT:
            seconds = read_progress(run.folder).trial_speeds.get(outcome.launch)
            return replace(finding, seconds_per_step=seconds and round(seconds, 4))
        batches = [measure for measure in outcome.measures if measure.seconds and not measure.evaluation]
        if trial.mode in (Mode.CONFIRM, Mode.FAST) and batches:
            tokens = sum(row.length * row.sequences for measure in batches for row in measure.batch)
            return replace(finding, tokens_per_second=round(tokens / sum(measure.seconds for measure in batches), 1))
    return finding


@contextlib.contextmanager
def _output_into(log: LaunchLog) -> Iterator[None]:
    """A shell script writes to this process's own streams, as the console does. The log bounds what is kept."""
    reader, writer = os.pipe()

    def copy() -> None:
        with open(reader, "rb", buffering=0) as pipe:
            while chunk := pipe.read(1 << 16):
                log.write(chunk)
        log.close()

    copying = threading.Thread(target=copy, daemon=True)
    copying.start()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    for stream in saved:
        os.dup2(writer, stream)
    os.close(writer)
    try:
        yield
    finally:
        for stream, original in saved.items():
            os.dup2(original, stream)
            os.close(original)
        copying.join(_COPY_SECONDS)


def _search(search: Search, environ: Mapping[str, str], part: Part | None) -> Result:
    job, target = search.pair.job, search.pair.target
    request = Request(
        replace(job.policy, memory_limit=target.memory_limit),
        state_dir=search.folder,
        recipe=os.path.join(search.folder, "recipe.yaml"),
        remembers=False,
        timeout=search.timeout,
        keeps_output=True,
        placement=Placement(
            environ[DEVICES], target.gpus, job.effective_batch, str(search.side_folder), part.meeting if part else None
        ),
        peer_port=part.peer_port if part else None,
        peer_wait=_MEETING_SECONDS,
    )
    return guard(job.command, request, Console(), environ)


def _conclude(search: Search, result: Result) -> Finding:
    verdict = result.verdict or (read_run(Path(result.folder)).verdict if result.folder else None)
    if verdict is None:
        if result.folder and result.exit_code > 128:
            raise Stopped
        ended = f"the script ended with exit code {result.exit_code}, and nothing was searched"
        return Finding(ERROR, result.error or ended)
    if verdict.status is Status.FITS and result.recipe:
        recipe = dict(result.recipe)
        _check_ranks_and_batch(search, recipe["world_size"], recipe["effective_batch"])
        # Ray's device numbers mean nothing elsewhere; that a CPU target sees none does.
        tonights = (*OWNED, *_OF_A_MEETING * (search.pair.target.nodes > 1))
        recipe["env"] = {name: text for name, text in recipe["env"].items() if name not in tonights or not text}
        return Finding(FITS, "", recipe, verdict.peak, verdict.limit, recipe["versions"])
    cause = wording.failure(verdict.failure) if verdict.failure else "no trial passed"
    if verdict.status is Status.NO_FIT:
        without = "".join(f" without {name}" for name in result.left_out)
        return Finding(DOES_NOT_FIT, f"nothing fits{without}: {cause}", limit=verdict.limit)
    if verdict.status is Status.OUT_OF_TRIALS:
        return Finding(ERROR, "it reached its most launches with settings left to try", limit=verdict.limit)
    return Finding(ERROR, cause, limit=verdict.limit)


def _check_ranks_and_batch(search: Search, ranks: int, effective_batch: int) -> None:
    job, wanted = search.pair.job, max(search.pair.target.gpus, 1) * search.pair.target.nodes
    if ranks != wanted or job.effective_batch not in (None, effective_batch):
        raise UserError(
            f"it ran {ranks} rank(s) with an effective batch of {effective_batch}, but the plan asks for {wanted}"
            + f" with {job.effective_batch}" * bool(job.effective_batch)
            + ". Let the trainer take its batch size and ranks from the command line."
        )
