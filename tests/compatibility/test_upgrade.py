"""A run that was killed goes on under a later version of swiftguard."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from swiftguard.core import Command, Job, Policy, Status, Verdict
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.store import fingerprint, runs
from tests.fakes.machine import Card
from tests.run.test_resume import GUARD, SWIFT, kill_at_the_pause, steps

JOB = Job(Command(("swift", "sft"), cwd="/project"), "ms-swift", Settings(batch_size=8))
HARDWARE = [{"name": "a card", "memory": 1 << 30}]


def keys(policy):
    return fingerprint.keys_of(JOB, policy, HARDWARE, Path("/project/.swiftguard"))


def test_a_key_stays_the_same_in_every_release():
    assert keys(Policy())[0] == "3e6a30379f2e"


def test_what_another_version_remembered_is_measured_again(tmp_path, monkeypatch):
    state = runs.StateFolder(tmp_path)
    state.remember("key", Verdict(Status.FITS, JOB.settings), JOB.settings, [])
    assert state.recall("key") is not None
    monkeypatch.setattr(runs, "__version__", "99.0")
    assert state.recall("key") is None


@pytest.mark.parametrize(
    ("policy", "released_key"),
    [
        (Policy(), "2508fe821bca"),
        (Policy(max_data_loss=0.05), "2508fe821bca"),
        (Policy(max_data_loss=0.2, keep=("offload",), memory_limit=1 << 30), "3762c9a1b4ac"),
        (Policy(step_guard=False, max_token_loss=0.1, max_trials=3), "47f9f7f66366"),
    ],
)
def test_the_key_that_the_first_release_computed_is_looked_for(policy, released_key):
    assert released_key in keys(policy)


def test_a_run_with_other_options_is_another_run():
    assert set(keys(Policy())).isdisjoint(keys(replace(Policy(), headroom=0.2)))


@pytest.fixture(params=["12c68dc", "60751de"])
def first_release(request, tmp_path):
    root = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", request.param, "swiftguard"], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the project's history")
    (folder := tmp_path / "released").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.mark.slow
def test_a_run_that_the_first_release_began_goes_on(machine, first_release):
    machine.install(Card(4000))
    machine.workload(steps=12, fault="pause", fault_step=7)
    machine.env["PYTHONPATH"] = str(first_release)
    assert machine.plain(sys.executable, "-c", "import swiftguard.probe").returncode == 0, "the old code runs"
    kill_at_the_pause(machine, f"{GUARD} {SWIFT}")
    del machine.env["PYTHONPATH"]
    result = machine.guard(f"{GUARD} {SWIFT}")
    assert result.returncode == 0, result.stderr
    assert machine.trained_steps() == steps((5, 12))
    assert len(machine.events("launch")) == 1
