"""`swiftguard status`, and the state that `report --list` gives each run."""

import contextlib
import errno
import fcntl
import json
import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from swiftguard.cli.commands import report, status
from swiftguard.core import GIB, Mode, Outcome, Trial
from swiftguard.run.progress import Pace
from swiftguard.store.journal import Journal
from swiftguard.store.progress import FILE_NAME, Progress, boot_id, read_progress, write_progress
from swiftguard.store.runs import JOURNAL, StateFolder
from tests.compatibility import surface
from tests.fakes.machine import wait_until
from tests.report import samples

SFT = "swift sft --model m --per_device_train_batch_size 4 --gradient_accumulation_steps 2"
TOKEN = "s3cret-t0ken-value"


def printed(command, state, *words):
    return CliRunner().invoke(command, ["--state-dir", str(state), *words], catch_exceptions=False).stdout


def runs(state):
    return json.loads(printed(status, state, "--json"))


def run_at(state, step):
    return wait_until(lambda: next((run for run in runs(state) if run["step"] == step), None))


def training(**values):
    now = time.time()
    usual = Progress("training", 100, 1100, now, 4.0, {}, 17 * GIB, 18 * GIB, 22 * GIB, "gpu7", 1, boot_id(), now)
    return replace(usual, **values)


@pytest.mark.slow
def test_a_run_is_live_then_killed_then_finished(machine):
    state = machine.folder / ".swiftguard"
    machine.workload(row=2500, heavy_step=3, steps=40, step_seconds=0.05, fault="pause", fault_step=9)
    line = f"--no-rehearse {SFT} --save_steps 2 --hub_token {TOKEN}"
    with machine.start(line) as supervisor:
        try:
            live = run_at(state, 8)
            said = printed(status, state)
            listed = printed(report, state, "--list")
        finally:
            supervisor.kill()
    surface.assert_has(live, surface.STATUS)
    assert (live["state"], live["activity"], live["pid"]) == ("live", "training", supervisor.pid)
    assert (live["total_steps"], live["rescues"], live["restarts"]) == (40, 1, 1)
    assert 2000 << 20 <= live["memory_bytes"] <= live["peak_bytes"] <= live["limit_bytes"]
    assert 30 * live["seconds_per_step"] - 1 <= live["seconds_left"] <= 32 * live["seconds_per_step"] + 1
    assert "step 8 of 40" in said
    assert f"live, training on {os.uname().nodename}" in listed
    assert TOKEN not in json.dumps(live) + said + Path(live["run"], FILE_NAME).read_text()

    (killed,) = runs(state)
    assert (killed["state"], killed["step"], killed["exit_code"]) == ("stopped", 8, None)
    assert (killed["pid"], killed["seconds_left"], killed["memory_bytes"]) == (None, None, None)

    wait_until(lambda: not machine.processes())
    machine.workload(row=2500, steps=10)
    assert machine.guard(line).returncode == 0
    assert runs(state) == []
    assert "UTC  finished" in printed(report, state, "--list")


@pytest.mark.slow
def test_a_run_that_a_signal_ended_is_stopped(machine):
    machine.workload(fault="pause", fault_step=3)
    with machine.start(f"--no-rehearse {SFT}") as supervisor:
        machine.wait_for_pause()
        supervisor.terminate()
        supervisor.communicate()
    (run,) = runs(machine.folder / ".swiftguard")
    assert (run["state"], run["exit_code"], run["step"]) == ("stopped", 128 + signal.SIGTERM, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoil", [os.mkfifo, os.mkdir, lambda path: os.symlink("/dev/full", path)], ids=["hangs", "refuses", "is full"]
)
def test_the_training_finishes_whatever_the_disk_does_to_its_status(machine, spoil):
    state = machine.folder / ".swiftguard"
    machine.workload(fault="pause", fault_step=3)

    def is_spoilt():
        with contextlib.suppress(FileExistsError):  # it is being written just now
            spoil(Path(runs(state)[0]["run"], f".{FILE_NAME}.tmp"))
            return True

    with machine.start(f"--no-rehearse {SFT}") as supervisor:
        try:
            machine.wait_for_pause()
            wait_until(is_spoilt)
            assert runs(state)[0]["state"] == "live"
            machine.unpause()
            said = supervisor.communicate(timeout=60)[1]
        finally:
            supervisor.kill()
    assert supervisor.returncode == 0
    assert b"Traceback" not in said
    assert machine.trained_steps() == [1, 2, 3, 4, 5, 6]
    assert read_progress(next(state.glob("runs/*"))).step != 6


def test_a_live_run_in_words(tmp_path):
    rescue = Outcome(Trial(Mode.RESCUE, samples.TYPED), 1, replace(samples.OOM, step=7), remedy="in pieces")
    run = samples.write_run(tmp_path, [rescue, rescue, replace(rescue, failure=replace(samples.OOM, step=9))])
    with contextlib.closing(Journal(run / JOURNAL)):
        write_progress(run, training())
        assert printed(status, tmp_path).splitlines()[2] == (
            "  step 100 of 1,100, 1 h 6 min left, 4 s/step, memory 17.00 GiB, peak 18.00 GiB of 22.00 GiB, 2 rescues"
        )
        write_progress(run, training(stepped_at=time.time() - 7230))
        assert "no step for 2 h 0 min" in printed(status, tmp_path)


@pytest.mark.parametrize(
    ("progress", "age", "has_locks", "state"),
    [
        ({"pid": os.getpid()}, 0, True, "stopped"),  # its process id has gone to another
        ({"boot": "another host's"}, 0, True, "live"),
        ({"boot": "another host's"}, 600, True, "stopped"),
        ({}, 0, False, "live"),
        ({}, 600, False, "stopped"),
    ],
)
def test_a_run_whose_lock_is_not_seen(tmp_path, monkeypatch, progress, age, has_locks, state):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    write_progress(samples.unfinished(tmp_path), training(**progress, written_at=time.time() - age))
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    assert runs(tmp_path)[0]["state"] == state


@pytest.mark.parametrize("text", [None, "", "[]", '{"format": 1, "step": "x"}', '{"format": 1, "written_at": null}'])
def test_a_run_with_no_readable_progress_is_still_told(tmp_path, text):
    run = samples.unfinished(tmp_path)
    if text is not None:
        (run / FILE_NAME).write_text(text)
    with contextlib.closing(Journal(run / JOURNAL)):
        assert [(found["state"], found["step"]) for found in runs(tmp_path)] == [("live", None)]
    assert "UTC  stopped\n" in printed(status, tmp_path)


def test_live_runs_come_first_and_finished_ones_not_at_all(tmp_path):
    assert runs(tmp_path / "none") == []
    assert "No run in" in printed(status, tmp_path / "none")
    for number, sample in enumerate((samples.unfinished, samples.failed, samples.bisected)):
        sample(tmp_path).rename(tmp_path / f"runs/{number}")
    with contextlib.closing(Journal(tmp_path / "runs/0" / JOURNAL)):
        assert [(run["state"], run["exit_code"]) for run in runs(tmp_path)] == [("live", None), ("stopped", 1)]


def test_looking_at_a_killed_run_does_not_make_it_start_anew(tmp_path):
    run = samples.unfinished(tmp_path)
    with (run / JOURNAL).open() as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        threading.Timer(0.03, looking.close).start()
        with contextlib.closing(StateFolder(tmp_path).latest(["key"])) as journal:
            assert journal.path.parent == run
            assert StateFolder(tmp_path).latest(["key"]) is None


def test_the_speed_is_that_of_recent_steps_of_this_trainer():
    pace = Pace()
    pace.add(501, 900)
    assert pace.seconds_per_step is None
    for step in range(502, 600):
        pace.add(step, 900 + step - 501)
    for step in range(600, 640, 2):
        pace.add(step, 1000 + 20 * (step - 600))
    assert pace.seconds_per_step == 20
    pace.add(1, 2000)
    pace.add(2, 2003)
    assert pace.seconds_per_step == 3
