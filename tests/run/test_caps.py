"""Caps on images, on simulated GPUs: when they are allowed, and where they are recorded."""

import json

import pytest

pytestmark = pytest.mark.slow
PICTURED = "swift sft --model Qwen2.5-VL-7B-Instruct --gradient_accumulation_steps 2"


def recorded(machine):
    return [json.loads(path.read_text()) for path in sorted(machine.folder.glob("output/*/swiftguard-caps.json"))]


def test_a_cap_is_recorded_beside_the_checkpoints_of_the_run_and_of_its_replay(machine):
    machine.workload(image=3000)
    result = machine.guard(f"--no-rehearse --recipe r.yaml MAX_PIXELS=4000000 {PICTURED}")
    cap = machine.recipe()["settings"]["max_pixels"]
    assert machine.events("launch")[-1]["flags"]["max_pixels"] == str(cap)
    assert f"serve the model with the same limits, MAX_PIXELS={cap}" in result.stderr
    replayed = machine.guard("replay r.yaml")
    assert "warning" not in replayed.stderr
    assert [caps["max_pixels"] for caps in recorded(machine)] == [cap, cap]


def test_a_typed_cap_leaves_no_file(machine):
    assert machine.guard(f"MAX_PIXELS=4000000 {PICTURED}").returncode == 0
    assert not recorded(machine)


def test_a_budget_of_nothing_forbids_scaling(machine):
    machine.workload(image=3000)
    result = machine.guard(f"--no-rehearse --max-data-loss 0 MAX_PIXELS=4000000 {PICTURED}")
    assert result.returncode == 123
    assert {launch["pixels"] for launch in machine.events("launch")} == {"4000000"}
    assert "max_pixels was left alone: --max-data-loss 0" in result.stderr
