"""One job searched on one target, on the node that holds the devices."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from swiftguard import frameworks
from swiftguard.cluster.findings import DOES_NOT_FIT, ERROR, FITS, TIMED_OUT, Finding, Search
from swiftguard.core import MIB, Command, Policy, Status, UserError
from swiftguard.frameworks.files import head_of
from swiftguard.guard import Request, Result, TimedOut, guard
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.report.excerpts import last_launch_log, log_tail
from swiftguard.store.files import write_side_files, writing
from swiftguard.store.logs import LaunchLog
from swiftguard.store.runs import StateFolder, read_run
from swiftguard.store.secrets import Secrets

DEVICES = "CUDA_VISIBLE_DEVICES"
_DEVICE_ORDER = "CUDA_DEVICE_ORDER"
_OWNED = (DEVICES, _DEVICE_ORDER)


class Stopped(Exception):
    """A signal ended the search, so it found nothing."""


class _LogConsole(Console):
    def __init__(self, log: LaunchLog) -> None:
        super().__init__()
        self._log = log

    def _write(self, text: str) -> None:
        self._log.write(text.encode(errors="replace"))


def measure(search: Search, environ: Mapping[str, str]) -> Finding:
    """`environ` selects the devices that were reserved."""
    started, secrets = time.monotonic(), Secrets(search.pair.job.command, environ)
    folder = Path(search.folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    log = LaunchLog(folder / "search.log", secrets)
    try:
        with _output_into(log):
            finding = _conclude(search, _search(search, environ, _LogConsole(log)))
    except TimedOut:
        finding = Finding(TIMED_OUT, f"it was stopped after {search.timeout:g} s, the plan's timeout")
    except UserError as error:
        finding = Finding(ERROR, str(error))
    finally:
        shutil.rmtree(search.side_folder, ignore_errors=True)  # a copy of the user's config may hold a token
    if finding.recipe:
        write_side_files(finding.recipe.get("files", {}))
    run = next(reversed(StateFolder(folder).runs()), None)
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


@contextlib.contextmanager
def _output_into(log: LaunchLog) -> Iterator[None]:
    """A shell script writes to this process's own streams."""
    with tempfile.TemporaryFile() as file:
        saved = {stream: os.dup(stream) for stream in (1, 2)}
        for stream in saved:
            os.dup2(file.fileno(), stream)
        try:
            yield
        finally:
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
            file.seek(0)
            while chunk := file.read(1 << 16):
                log.write(chunk)
            log.close()


def _search(search: Search, environ: Mapping[str, str], console: Console) -> Result:
    job, target = search.pair.job, search.pair.target
    # Read apart from this node's devices, so that the command's own effective batch is the same on every target.
    reading = frameworks.read(job.command, {k: v for k, v in environ.items() if k not in _OWNED}, None)
    if reading is None:
        command = _script_on_target(search, environ)
    else:
        command = reading.retarget(
            gpus=target.gpus, port=_free_port(), effective_batch=job.effective_batch, side_dir=search.side_folder
        )
        write_side_files(command.files, 0o600)
    request = Request(
        Policy(train=False, memory_limit=target.memory_limit),
        state_dir=search.folder,
        recipe=os.path.join(search.folder, "recipe.yaml"),
        remembers=False,
        timeout=search.timeout,
        keeps_output=True,
    )
    return guard(command, request, console, {**environ, _DEVICE_ORDER: "PCI_BUS_ID"})  # Ray counts as NVML does


def _script_on_target(search: Search, environ: Mapping[str, str]) -> Command:
    """A script is never rewritten: it is told the target through its environment, and its recipe is checked."""
    command, gpus = search.pair.job.command, search.pair.target.gpus
    if frameworks.is_shell_script(command.argv, command.cwd, {**environ, **command.env}):
        files = (head_of(os.path.join(command.cwd, word), MIB).decode(errors="replace") for word in command.argv)
        texts = (*command.argv, *(text for text in files if "\0" not in text))
        if any(re.search(rf"(?m)^[^#\n]*\b{DEVICES}=(?![\"']?\$\{{?{DEVICES}|(\"\"|'')?\s)", text) for text in texts):
            raise UserError(
                f"the script sets {DEVICES}, so it could take a GPU that is reserved for another search. "
                "Remove that, or put its training command in the plan."
            )
    env = {name: value for name, value in command.env.items() if name not in _OWNED}
    if gpus > 1 or "NPROC_PER_NODE" in env:
        env["NPROC_PER_NODE"] = str(max(gpus, 1))
    return replace(command, env={**env, "MASTER_PORT": str(_free_port())})


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _conclude(search: Search, result: Result) -> Finding:
    verdict = result.verdict or (read_run(Path(result.folder)).verdict if result.folder else None)
    if verdict is None:
        if result.folder and result.exit_code > 128:
            raise Stopped
        return Finding(ERROR, f"the script ended with exit code {result.exit_code}, and nothing was searched")
    if verdict.status is Status.FITS and result.recipe:
        recipe = dict(result.recipe)
        _check_held(search, recipe["world_size"], recipe["effective_batch"])
        # Ray's device numbers mean nothing elsewhere; that a CPU target sees none does.
        recipe["env"] = {name: text for name, text in recipe["env"].items() if name not in _OWNED or not text}
        return Finding(FITS, "", recipe, verdict.peak, verdict.limit, recipe["versions"])
    cause = wording.failure(verdict.failure) if verdict.failure else "no trial passed"
    if verdict.status is Status.NO_FIT:
        return Finding(DOES_NOT_FIT, f"nothing fits: {cause}", limit=verdict.limit)
    if verdict.status is Status.OUT_OF_TRIALS:
        return Finding(ERROR, "its launches were spent with settings left to try", limit=verdict.limit)
    return Finding(ERROR, cause, limit=verdict.limit)


def _check_held(search: Search, ranks: int, effective_batch: int) -> None:
    job, wanted = search.pair.job, max(search.pair.target.gpus, 1)
    if ranks != wanted or job.effective_batch not in (None, effective_batch):
        raise UserError(
            f"it ran {ranks} rank(s) with an effective batch of {effective_batch}, but the plan asks for {wanted}"
            + f" with {job.effective_batch}" * bool(job.effective_batch)
            + ". A script is not rewritten: put its training command in the plan."
        )
