import json
import os
import sys

import psutil
import pytest

from swiftguard.core import Command, Kind
from swiftguard.emulator.cards import GPU_IS_LOST, NO_PERMISSION, NOT_SUPPORTED
from swiftguard.runtime.shared import cgroups
from swiftguard.supervise import Capture, Launch, Signals
from swiftguard.supervise.devices import Monitor
from tests.fakes.machine import MIB, Card, wait_until

TRAIN = "--no-rehearse --recipe r.yaml swift sft --model m --gradient_checkpointing false"
SIZES = """
import json, sys
from swiftguard.supervise import Machine
print(json.dumps([[gpu.memory()[0] >> 20 for gpu in Machine().gpus(selection)] for selection in json.load(sys.stdin)]))
"""


def test_devices_are_selected_by_cudas_rules(machine):
    split = Card(4000, memory_error=NO_PERMISSION)
    machine.install(Card(1000), Card(2000), split, Card(300, parent=2), Card(400, parent=2))
    expected = {
        None: [1000, 2000, 300],
        "": [],
        "1,0": [2000, 1000],
        "0,7,1": [1000],
        "0,0": [],
        "-1": [],
        "GPU-0001": [2000],
        "GPU-000": [],
        "MIG-0004beef-0000": [400],
    }
    result = machine.plain(sys.executable, "-c", SIZES, input=json.dumps(list(expected)))
    assert json.loads(result.stdout) == list(expected.values())


@pytest.mark.parametrize("error", [NO_PERMISSION, GPU_IS_LOST])
def test_a_card_that_nvml_refuses_is_left_out_as_cuda_leaves_it_out(machine, error):
    machine.install(Card(1000, handle_error=error), Card(2000), Card(3000))
    result = machine.plain(sys.executable, "-c", SIZES, input='[null, "1"]')
    assert json.loads(result.stdout) == [[2000, 3000], [3000]]


def test_unified_memory_is_the_hosts(machine):
    machine.install(Card(memory_error=NOT_SUPPORTED))
    result = machine.plain(sys.executable, "-c", SIZES, input="[null]")
    assert json.loads(result.stdout) == [[psutil.virtual_memory().total // MIB]]


@pytest.mark.slow
def test_without_nvml_it_says_so_once_and_enforces_the_limit_on_the_host(machine):
    machine.remove_driver()
    machine.workload(weights=100, row=100)
    result = machine.guard(f"--memory-limit 450MiB {TRAIN} --use_cpu true --per_device_train_batch_size 4")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("NVML is not available") == 1
    assert machine.recipe()["settings"]["batch_size"] == 2


def test_the_recipes_peak_is_what_nvml_read_on_the_selected_device(machine):
    machine.install(Card(), Card(neighbour_mib=1024))
    machine.workload(weights=2048, row=512, waits_to_be_seen=True)
    assert machine.guard(f"{TRAIN} --per_device_train_batch_size 3", env={"CUDA_VISIBLE_DEVICES": "1"}).returncode == 0
    assert machine.recipe()["memory"] == {"peak_gib": 3.5, "limit_gib": 7.0}


@pytest.mark.parametrize("pid_offset", [0, 5_000_000], ids=["host", "container"])
@pytest.mark.slow
def test_the_memory_limit_is_enforced_on_a_gpu(machine, pid_offset):
    machine.install(Card(pid_offset=pid_offset))
    machine.workload(waits_to_be_seen=True)
    result = machine.guard(f"--memory-limit 3500MiB {TRAIN} --per_device_train_batch_size 4")
    assert result.returncode == 0, result.stderr
    assert machine.recipe()["settings"]["batch_size"] == 2


@pytest.mark.slow
def test_a_launch_waits_for_memory_that_is_released_late(machine):
    machine.install(Card(3500, release_seconds=1))
    result = machine.guard(f"{TRAIN} --per_device_train_batch_size 4")
    assert result.returncode == 0, result.stderr
    assert [oom["phase"] for oom in machine.events("oom")] == ["forward"]


def test_a_neighbour_is_named_and_no_knob_is_tried(machine):
    machine.install(Card(neighbour_mib=5000))
    result = machine.guard(f"{TRAIN} --per_device_train_batch_size 4")
    assert (result.returncode, len(machine.events("launch"))) == (1, 1)
    assert "Other processes hold 4.9 GiB" in result.stderr


def test_a_sigkill_that_the_cgroup_counted_is_a_host_oom(tmp_path, monkeypatch):
    def counters(*names):
        return iter([[f"oom 0\noom_kill {len(list(tmp_path.iterdir()))}\n"]])

    monkeypatch.setattr(cgroups, "_cgroup_files", counters)
    output = Capture()
    launch = Launch(
        Command(("sh", "-c", "touch kill; kill -9 $$"), cwd=str(tmp_path)), os.environ, output, Monitor(), Signals()
    )
    launch.wait()
    assert (launch.failure().kind, launch.failure().killed) == (Kind.HOST_OOM, True)


@pytest.mark.parametrize(("limit", "kind"), [(None, Kind.OTHER_ERROR), (1 << 40, Kind.HOST_OOM)])
def test_a_kernel_that_onednn_cannot_make_is_an_oom_only_under_a_limit(tmp_path, limit, kind):
    argv = (sys.executable, "-c", "raise RuntimeError('could not create a primitive')")
    launch = Launch(Command(argv, cwd=str(tmp_path)), os.environ, Capture(), Monitor(limit, limit), Signals())
    launch.wait()
    assert launch.failure().kind is kind


@pytest.mark.slow
@pytest.mark.parametrize("pid_offset", [0, 5_000_000], ids=["host", "container"])
def test_a_neighbour_that_was_there_and_grows_is_not_held_against_the_limit(machine, pid_offset):
    machine.install(Card(16384, neighbour_mib=100, pid_offset=pid_offset))
    machine.workload(weights=2048, row=512, waits_to_be_seen=True, fault="pause")
    process = machine.start(f"--memory-limit 4GiB {TRAIN} --per_device_train_batch_size 2")
    machine.wait_for_pause()
    machine.install(Card(16384, neighbour_mib=8192, pid_offset=pid_offset))
    seen = machine.nvml_readings()
    wait_until(lambda: machine.nvml_readings() > seen + 3)
    machine.unpause()
    assert process.wait(60) == 0
    assert len(machine.events("launch")) == 1
    assert machine.recipe()["memory"]["peak_gib"] == 3.0
