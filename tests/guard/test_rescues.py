"""No step is lost: heavy batches are split, and a step that runs out of memory is done again."""

import json
from statistics import median

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.guard.checks import FAST, assert_same_training, everywhere, on, rescues, result_of, starts, zero_flags
from tests.real.checks import NO_CHUNKS, OOM, changed, processes_in, two_ranks

NEIGHBOUR = "take_memory.py"


@everywhere
@pytest.mark.parametrize("options", [[], ["--no-rehearse"]], ids=str)
def test_the_late_oom(device, where, options):
    command = device.sft("late.jsonl", 12, 1, *FAST)
    unlimited = device.unlimited(command)
    result = succeeded(device.guarded(*options, *command))
    recipe = device.recipe()
    assert starts(result) == 1
    assert bool(rescues(result)) == bool(options)
    assert OOM not in result.stderr
    assert_same_training(device.folder, unlimited)
    assert recipe["guard"]["steps_split"] > 0
    assert recipe["guard"]["steps_redone"] == len(options)
    assert recipe["evidence"] == "worst-case"
    assert recipe["effective_batch"] == 12
    assert "files" not in recipe
    assert ("plan" in recipe) == (not options), "a rehearsal finds the fastest plan, and a rescue only a batch"
    assert recipe["checked"]["batch_size"] < 1e-4
    assert "the guard split" in result.stderr
    device.alone()
    assert_same_training(device.folder, unlimited)


@on("swift4", "swift3")
@pytest.mark.parametrize("kind", ["pt", "dpo", "padding-free", "lazy rows in workers"])
def test_other_kinds_of_training(device, where, kind):
    late = device.sft("late.jsonl", 12, 1, *FAST)
    joined = ["--num_train_epochs", "2", "--padding_free", "true", "--external_plugins", "no_flash.py"]
    command = {
        "pt": ["swift", "pt", *late[2:]],
        "dpo": device.rlhf("dpo", "pairs.jsonl", 5, 1, *FAST),
        "padding-free": device.sft("even.jsonl", 48, 1, *FAST, *joined),
        "lazy rows in workers": [*late, "--lazy_tokenize", "true", "--dataloader_num_workers", "2"],
    }[kind]
    assert starts(succeeded(device.guarded(*NO_CHUNKS, "--keep", "max_length", *command))) == 1
    assert device.recipe()["guard"]["steps_split"] > 0
    assert_same_training(device.folder, device.unlimited(command))
    device.alone()
    assert_same_training(device.folder, device.unlimited(command))


@on("swift4", "swift3")
def test_orpo_is_not_split(device, where):
    """Its loss is one mean over tokens plus another over rows, which no weighting of pieces gives."""
    result = device.guarded(*NO_CHUNKS, "--keep", "max_length", *device.rlhf("orpo", "pairs.jsonl", 5, 1, *FAST))
    assert result.returncode == 123
    assert "depends on which rows share a batch" in result.stderr


@on("swift4")
def test_two_ranks_whose_loss_gathers_a_value_for_each_row(device, where):
    command = device.rlhf("dpo", "pairs.jsonl", 4, 1, *FAST, "--ddp_backend", "gloo")
    assert starts(succeeded(device.guarded("--keep", "packing", *command, env=two_ranks()))) == 1
    assert device.recipe()["guard"]["steps_split"] > 0
    assert_same_training(device.folder, device.unlimited(command, two_ranks()))


@on("vision", extended=["vision"])
def test_images(device, where):
    model = ["--model", "./tiny-vl", "--model_type", "qwen2_vl", "--template", "qwen2_vl", "--freeze_vit", "false"]
    command = device.sft("images.jsonl", 4, 1, *FAST, *rig.IN_ORDER, *model, "--use_logits_to_keep", "false")
    env, device.room_mib = {"MAX_PIXELS": "50176"}, 550
    rig.lay_out(device.folder, "vision")
    assert starts(succeeded(device.guarded(*command, env=env))) == 1
    assert device.recipe()["guard"]["steps_split"] == 4, "every step"
    assert_same_training(device.folder, device.unlimited(command, env, lambda folder: rig.lay_out(folder, "vision")))


@on("swift4", "swift3", "vision")
def test_memory_is_taken_away_in_mid_run(device, where):
    command = device.sft("even.jsonl", 12, 2, *FAST, "--num_train_epochs", "4")
    env = {"TAKE": "3:forward", "TAKE_STEPS": "3"}
    result = succeeded(device.guarded(*command, "--external_plugins", NEIGHBOUR, env=env))
    redone = rescues(result)
    assert starts(result) == 1
    assert {"step 3"} <= redone <= {"step 3", "step 4", "step 5"}
    assert device.recipe()["guard"] == {"steps_split": 3, "steps_redone": len(redone)}, "it recovers with the memory"
    assert_same_training(device.folder, device.unlimited(command))
    succeeded(device.swiftguard("report", "--output", "page.html"))
    assert f"split 3 steps, and did {len(redone)} step" in (device.folder / "page.html").read_text()


def on_two_ranks_with_a_neighbour(device):
    flags = "--ddp_backend gloo --num_train_epochs 3 --val_dataset even.jsonl --per_device_eval_batch_size 24"
    command = device.sft("even.jsonl", 12, 1, *FAST, *flags.split(), "--eval_strategy", "steps", "--eval_steps", "5")
    return command, two_ranks() | {"TAKE": "2:forward 4:backward 5:eval", "TAKE_RANK": "1"}


@everywhere
def test_it_is_taken_from_one_of_two_ranks_in_forward_backward_and_evaluation(device, where):
    command, env = on_two_ranks_with_a_neighbour(device)
    result = succeeded(device.guarded("--no-rehearse", *command, "--external_plugins", NEIGHBOUR, env=env))
    assert starts(result) == 1
    assert rescues(result) >= {"step 2", "step 4", "the evaluation after step 5"}
    assert_same_training(device.folder, device.unlimited(command, two_ranks()))
    assert processes_in(device.folder) == []


@on("swift4")
def test_the_library_rescues_one_of_two_ranks_likewise(device, where):
    command, env = on_two_ranks_with_a_neighbour(device)
    result = succeeded(device.under_the_library(command, NEIGHBOUR, env=env))
    assert rescues(result) >= {"step 2", "step 4", "an evaluation"}
    assert_same_training(device.folder, device.unlimited(command, two_ranks()))


@on("swift4")
def test_the_library_follows_the_fastest_plan_when_asked(device, where):
    command = device.sft("late.jsonl", 6, 2, *FAST)
    result = succeeded(device.under_the_library(command, env={"FASTEST": "1"}))
    assert rescues(result) == set()
    assert "0% of the positions were padding" in result.stderr
    assert_same_training(device.folder, device.unlimited(command))


@on("swift4")
def test_a_rank_of_three_is_checked_and_redone_alone_while_ddp_reduces_by_itself(device, where):
    """DDP builds its buckets anew in the second step's first forward pass."""
    flags = "--ddp_backend gloo --ddp_find_unused_parameters false --num_train_epochs 4"
    command = device.sft("even.jsonl", 8, 2, *FAST, *flags.split())  # DDP has noticed the last micro-batch
    three = {"NPROC_PER_NODE": "3"}
    env = two_ranks() | three | {"TAKE": "1:forward", "TAKE_STEPS": "3", "TAKE_RANK": "1"}
    result = succeeded(device.guarded("--no-rehearse", *command, "--external_plugins", NEIGHBOUR, env=env))
    assert starts(result) == 1
    assert "step 1" in rescues(result)
    assert_same_training(device.folder, device.unlimited(command, two_ranks() | three))


@on("swift4", "vision", extended=["swift4", "vision"])
def test_a_hundred_rescues_leak_nothing(device, where):
    env = {"TAKE": " ".join(f"{step}:{'forward' if step % 2 else 'backward'}" for step in range(3, 171))}
    command = device.sft("even.jsonl", 12, 1, "--max_steps", "170", "--external_plugins", NEIGHBOUR)
    result = succeeded(device.guarded("--no-rehearse", *command, env=env | {"TAKE_ALL_BUT_MIB": "10"}))
    assert starts(result) == 1
    assert len(rescues(result)) >= 100
    sizes = list(map(json.loads, (device.folder / "memory.jsonl").read_text().splitlines()))
    print("held after 10 rescues and after 100, in MiB:", median(sizes[8:20]) / 2**20, median(sizes[-12:]) / 2**20)
    assert median(sizes[-12:]) - median(sizes[8:20]) < 16 << 20


@on("swift4", "vision", extended=["vision"])
@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.extended)])
def test_under_zero_the_long_row_is_on_one_rank(device, where, stage):
    flags = [*zero_flags(stage), *["--external_plugins", "gloo.py"] * device.is_card]
    command, env = device.sft("late.jsonl", 8, 2, *FAST, *flags), device.with_deepspeed()
    device.room_mib += 60  # for DeepSpeed's own buffers and threads
    assert starts(succeeded(device.guarded(*command, env=env | two_ranks()))) == 1
    assert device.recipe()["guard"] == {"steps_split": 2, "steps_redone": 0}, "the fastest plan regroups both"
    assert changed(device.recipe()).keys() - {"expandable_segments"} == {"batch_size", "grad_accum"}
    assert_same_training(device.folder, device.unlimited(command, env | two_ranks()))


@on("swift4", "vision", extended=["vision"])
def test_one_row_that_is_too_much_gets_checkpointing_in_the_same_step(device, where):
    command = device.script("long-4000.jsonl", 1, 1, "--model_name_or_path", "layered")
    result = succeeded(device.guarded("--no-rehearse", *command))
    assert starts(result) == 1
    assert changed(device.recipe())["checkpointing"] is True
    assert len(result_of(result.stdout)["losses"]) == 8
    assert result_of(device.alone().stdout)["losses"] == pytest.approx(result_of(result.stdout)["losses"], abs=1e-4)


@on("swift4", "swift3")
def test_a_streams_step_is_redone_in_pieces(device, where):
    command = device.sft("late.jsonl", 12, 1, *FAST, *rig.IN_ORDER, "--streaming", "true", "--max_steps", "4")
    result = succeeded(device.guarded("--no-rehearse", *command))
    assert starts(result) == 1
    assert rescues(result) == {"step 3"}
    assert_same_training(device.folder, device.unlimited(command))
    device.alone()
    assert_same_training(device.folder, device.unlimited(command))
