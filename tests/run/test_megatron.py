"""Megatron's stand-in on simulated GPUs, with the flags of ms-swift 4 and of 3.12."""

import pytest

from tests.fakes.machine import Card, SimulatedMachine, build_environment

pytestmark = pytest.mark.slow

GUARD = "--recipe r.yaml NPROC_PER_NODE=1 megatron sft --model m --micro_batch_size 4"
FLAGS = {
    "4.6.0": "--output_dir out --num_train_epochs 1 --save_steps 4",
    "3.12.6": "--save out --max_epochs 1 --save_interval 4",
}


@pytest.fixture(params=FLAGS)
def versioned(request, tmp_path):
    machine = SimulatedMachine(tmp_path, build_environment(tmp_path / "env", ms_swift=request.param))
    return machine, f"{GUARD} {FLAGS[request.param]}"


def rows_by_step(machine):
    return [(event["step"], event["rows"]) for event in machine.events("step") if not event["trial"]]


def test_short_trials_find_the_micro_batch_and_leave_nothing_in_the_output(versioned):
    machine, line = versioned
    machine.workload(row=2000)
    result = machine.guard(f"{line} --lr_warmup_iters 10 --tensorboard_dir board")
    assert result.returncode == 0, result.stderr
    recipe = machine.recipe()
    assert (recipe["settings"]["batch_size"], recipe["settings"]["grad_accum"], recipe["effective_batch"]) == (2, 8, 16)
    assert [(step, len(rows)) for step, rows in rows_by_step(machine)] == [(step, 16) for step in range(1, 13)]
    assert recipe["rows_reordered_by"] == ["batch_size"]
    assert "may shuffle the rows as another seed would" in result.stderr.partition("12/")[0]
    trials = [launch["flags"] for launch in machine.events("launch") if launch["trial"]]
    assert trials
    assert all("/.swiftguard/" in flags[name] for flags in trials for name in ("output_dir", "tensorboard_dir"))
    assert len(list(machine.folder.glob("out/*"))) == 2  # the typed launch, and the one that finished


def test_it_resumes_from_its_newest_whole_checkpoint_with_the_rows_in_their_order(versioned):
    machine, line = versioned
    machine.workload(row=1000, heavy_step=10, torn_checkpoint=8)
    result = machine.guard(line + " --train_type lora" * ("max_epochs" in line))
    assert result.returncode == 0, result.stderr
    rows = rows_by_step(machine)
    assert [step for step, _ in rows] == [*range(1, 10), *range(5, 13)]
    assert rows[4:9] == rows[9:14]
    recipe = machine.recipe()
    assert (recipe["settings"]["batch_size"], recipe["settings"]["recompute"]) == (4, "full")
    assert "--finetune" not in recipe["command"]
    assert "shuffle" not in result.stderr


def test_without_the_optimizer_in_its_checkpoints_it_starts_again_and_says_why(machine):
    machine.workload(row=1000, heavy_step=6)
    result = machine.guard(f"{GUARD} {FLAGS['4.6.0']} --no_save_optim true")
    assert result.returncode == 0, result.stderr
    assert machine.trained_steps() == [*range(1, 6), *range(1, 13)]
    assert "no_save_optim" in result.stderr.partition("starts again")[0]


def test_weights_are_split_and_the_optimizer_is_offloaded(machine):
    machine.install(Card(), Card())
    machine.workload(weights=9000, optimizer=9000, row=100)
    result = machine.guard(f"{GUARD} {FLAGS['4.6.0']}".replace("NODE=1", "NODE=2"))
    assert result.returncode == 0, result.stderr
    settings = machine.recipe()["settings"]
    found = [settings[knob] for knob in ("tensor_parallel", "offload", "batch_size", "grad_accum")]
    assert found == [2, True, 4, 4]
    assert {len(rows) for _, rows in rows_by_step(machine)} == {16}
