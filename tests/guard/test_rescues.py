"""No step is lost: heavy batches are split, and a step that runs out of memory is done again."""

import json
import re
from statistics import median

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.emulator import Card
from tests.guard.checks import assert_same_training, everywhere, everywhere_and_in_ci, on, result_of, starts
from tests.real.checks import NO_CHUNKS, OOM, changed, processes_in, two_ranks

NEIGHBOUR = ["--external_plugins", "take_memory.py"]
FAST = ["--learning_rate", "1e-3"]  # so that a wrong gradient shows in the next loss; more would amplify rounding


def rescues(result):
    return re.findall(r"swiftguard: (.*) ran out of memory, and is done again", result.stderr)


@everywhere_and_in_ci
@pytest.mark.parametrize("options", [[], pytest.param(["--no-rehearse"], marks=pytest.mark.extended)], ids=str)
def test_the_late_oom(device, where, options):
    command = device.sft("late.jsonl", 12, 1, *FAST)
    unlimited = device.unlimited(command)
    result = succeeded(device.guarded(*options, *command))
    recipe = device.recipe()
    assert (starts(result), bool(rescues(result)), OOM in result.stderr) == (1, bool(options), False)
    assert_same_training(device.folder, unlimited)
    assert recipe["guard"] == {
        "steps_split": 1 if not options else recipe["guard"]["steps_split"],
        "steps_redone": len(options),
    }
    assert (recipe["evidence"], recipe["effective_batch"]) == ("worst-case", 12)
    assert recipe.keys().isdisjoint({"files", "plan"})
    assert recipe["checked"]["batch_size"] < 1e-4
    assert "the guard split" in result.stderr
    device.alone()
    assert_same_training(device.folder, unlimited)


@on("swift4", "swift3")
@pytest.mark.parametrize("kind", ["pt", "dpo", "orpo", "padding-free", "lazy rows in workers"])
def test_other_kinds_of_training(device, where, kind):
    command = device.sft("late.jsonl", 12, 1, *FAST)
    if kind in ("dpo", "orpo"):
        command = ["swift", "rlhf", "--rlhf_type", kind, *device.sft("pairs.jsonl", 5, 1, *FAST)[2:]]
    elif kind == "pt":
        command[1] = "pt"
    elif kind == "padding-free":
        command = device.sft("late.jsonl", 144, 1, *FAST, "--num_train_epochs", "2", "--padding_free", "true")
        command += ["--external_plugins", "no_flash.py"]
    else:
        command += ["--lazy_tokenize", "true", "--dataloader_num_workers", "2"]
    result = device.guarded(*NO_CHUNKS, "--keep", "max_length", *command)
    if kind == "orpo":  # its loss is one mean over tokens plus another over rows, which no weighting of pieces gives
        assert (result.returncode, "depends on which rows share a batch" in result.stderr) == (123, True)
        return
    assert (starts(succeeded(result)), device.recipe()["guard"]["steps_split"] > 0) == (1, True)
    assert_same_training(device.folder, device.unlimited(command))
    device.alone()
    assert_same_training(device.folder, device.unlimited(command))


@on("swift4")
def test_two_ranks_whose_loss_gathers_a_value_for_each_row(device, where):
    flags = device.sft("pairs.jsonl", 4, 1, *FAST, "--ddp_backend", "gloo")[2:]
    command = ["swift", "rlhf", "--rlhf_type", "dpo", *flags]
    result = succeeded(device.guarded(*command, env=two_ranks()))
    assert (starts(result), device.recipe()["guard"]["steps_split"]) == (1, 1)
    assert_same_training(device.folder, device.unlimited(command, two_ranks()))


@on("vision")
def test_images(device, where):
    model = ["--model", "./tiny-vl", "--model_type", "qwen2_vl", "--template", "qwen2_vl", "--freeze_vit", "false"]
    command, env = (
        device.sft("images.jsonl", 8, 1, *FAST, *model, "--use_logits_to_keep", "false"),
        {"MAX_PIXELS": "200704"},
    )
    rig.lay_out(device.folder, "vision")
    result = succeeded(device.guarded(*command, env=env))
    assert (starts(result), device.recipe()["guard"]["steps_split"]) == (1, 2)
    assert_same_training(device.folder, device.unlimited(command, env, lambda folder: rig.lay_out(folder, "vision")))


@everywhere
def test_a_gib_is_taken_away_in_mid_run(device, where):
    command, device.more_host_mib = device.sft("short.jsonl", 12, 2, *FAST, "--num_train_epochs", "4"), 150
    result = succeeded(device.guarded(*command, *NEIGHBOUR, env={"TAKE": "3:forward", "TAKE_STEPS": "3"}))
    redone = set(rescues(result))
    assert (starts(result), {"step 3"} <= redone <= {"step 3", "step 4", "step 5"}) == (1, True)
    assert device.recipe()["guard"] == {"steps_split": 3, "steps_redone": len(redone)}, "it recovers with the memory"
    assert_same_training(device.folder, device.unlimited(command))
    succeeded(device.swiftguard("report", "--output", "page.html"))
    assert f"split 3 steps, and did {len(redone)} step" in (device.folder / "page.html").read_text()


@everywhere_and_in_ci
def test_it_is_taken_from_one_of_two_ranks_in_forward_backward_and_evaluation(device, where):
    flags = "--ddp_backend gloo --num_train_epochs 3 --val_dataset short.jsonl --per_device_eval_batch_size 24"
    command = device.sft("short.jsonl", 12, 1, *FAST, *flags.split(), "--eval_strategy", "steps", "--eval_steps", "5")
    env = two_ranks() | {"TAKE": "2:forward 4:backward 5:eval", "TAKE_RANK": "1", "TAKE_ALL_BUT_MIB": "80"}
    env |= rig.NO_HEAP  # or what an earlier rescue left free there may be enough for the backward pass
    result = succeeded(device.guarded("--no-rehearse", *command, *NEIGHBOUR, env=env))
    assert starts(result) == 1
    assert set(rescues(result)) >= {"step 2", "step 4", "the evaluation after step 5"}
    assert_same_training(device.folder, device.unlimited(command, two_ranks()))
    assert processes_in(device.folder) == []


@on("swift4")
def test_a_rank_of_three_is_checked_and_redone_alone_while_ddp_reduces_by_itself(device, where):
    """DDP builds its buckets anew in the second step's first forward pass."""
    flags = "--ddp_backend gloo --ddp_find_unused_parameters false --num_train_epochs 4"
    command = device.sft("short.jsonl", 8, 2, *FAST, *flags.split())  # DDP has noticed the last micro-batch
    three = {"NPROC_PER_NODE": "3"}
    env = two_ranks() | three | {"TAKE": "1:forward", "TAKE_STEPS": "3", "TAKE_RANK": "1", "TAKE_ALL_BUT_MIB": "80"}
    result = succeeded(device.guarded("--no-rehearse", *command, *NEIGHBOUR, env=env))
    assert starts(result) == 1
    assert "step 1" in rescues(result)
    assert_same_training(device.folder, device.unlimited(command, two_ranks() | three))


@on("swift4", "vision")
def test_a_hundred_rescues_leak_nothing(device, where):
    device.more_host_mib = 150
    env = {"TAKE": " ".join(f"{step}:{'forward' if step % 2 else 'backward'}" for step in range(3, 111))}
    command = device.sft("short.jsonl", 12, 1, "--max_steps", "110", *NEIGHBOUR)
    result = succeeded(device.guarded("--no-rehearse", *command, env=env))
    assert (starts(result), len(set(rescues(result))) >= 100) == (1, True)
    sizes = list(map(json.loads, (device.folder / "memory.jsonl").read_text().splitlines()))
    print("held after 10 rescues and after 100, in MiB:", median(sizes[8:20]) / 2**20, median(sizes[-12:]) / 2**20)
    assert median(sizes[-12:]) - median(sizes[8:20]) < 16 << 20


def zero_flags(stage):
    buckets = {"reduce_bucket_size": 500_000, "allgather_bucket_size": 500_000}
    batches = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
    )
    config = json.dumps({"zero_optimization": {"stage": stage, **buckets}, "gradient_clipping": "auto", **batches})
    return ["--ddp_backend", "gloo", "--deepspeed", config, "--bf16", "false", "--save_strategy", "no"]


@on("swift4", "vision")
@pytest.mark.parametrize("stage", [2, 3])
def test_under_zero_the_long_row_is_on_one_rank(device, where, stage):
    flags, prepare = zero_flags(stage), device.patch_deepspeed
    command = device.sft("late.jsonl", 6, 2, *FAST, *flags, *["--external_plugins", "gloo.py"] * device.is_card)
    env = device.with_deepspeed()
    prepare(device.folder)
    result = succeeded(device.guarded(*command, env=env | two_ranks()))
    assert (starts(result), device.recipe()["guard"]) == (2, {"steps_split": 1, "steps_redone": 0})
    assert changed(device.recipe()).keys() - {"expandable_segments"} == {"batch_size", "grad_accum"}
    assert_same_training(device.folder, device.unlimited(command, env | two_ranks(), prepare))


@on("swift4", "vision")
def test_one_row_that_is_too_much_gets_checkpointing_in_the_same_step(device, where):
    rig.lay_out(device.folder, "deep")
    device.card = Card(1400)
    flags = ["--model_name_or_path", "deep", "--max_steps", "49"]
    result = succeeded(device.guarded("--no-rehearse", *device.script("outlier.jsonl", 1, 1, *flags)))
    assert (starts(result), changed(device.recipe())["checkpointing"]) == (1, True)
    assert len(result_of(result.stdout)["losses"]) == 49
    assert result_of(device.alone().stdout)["losses"] == pytest.approx(result_of(result.stdout)["losses"], abs=1e-4)


@on("swift4", "swift3")
def test_a_streams_step_is_redone_in_pieces(device, where):
    command = device.sft("late.jsonl", 12, 1, *FAST, *rig.IN_ORDER, "--streaming", "true", "--max_steps", "12")
    result = succeeded(device.guarded("--no-rehearse", *command))
    assert starts(result) == 1
    assert set(rescues(result)) == {"step 10"}
    assert_same_training(device.folder, device.unlimited(command))
    device.alone()
    assert_same_training(device.folder, device.unlimited(command))
