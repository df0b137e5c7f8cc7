"""A command that fits starts once, and nothing shows that it was rehearsed."""

import json

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.guard.checks import everywhere, logged, on, result_of, starts
from tests.real.checks import changed, two_ranks

RANDOM = ["--lora_dropout", "0.1", "--weight_decay", "0.1", "--warmup_steps", "2"]
RANDOM += ["--num_train_epochs", "2", "--learning_rate", "1e-2"]
WATCHED = "--report_to tensorboard --val_dataset short.jsonl --eval_strategy epoch --per_device_eval_batch_size 8"
TIMES = ("time", "speed", "second", "memory", "checkpoint", "log_history", "model_parameter_info")


def files_of(folder):
    (run,) = folder.glob("out/*")
    return run, sorted(str(path.relative_to(run)).partition("tfevents")[0] for path in run.rglob("*"))


def log_of(run):
    entries = map(json.loads, (run / "logging.jsonl").read_text().splitlines())
    return [{key: value for key, value in entry.items() if not any(word in key for word in TIMES)} for entry in entries]


def assert_bit_for_bit(device, command, env=None, prepare=lambda folder: None):
    prepare(device.folder)
    unguarded = device.unlimited(command, env, prepare)
    result = succeeded(device.guarded(*command, env=env))
    assert starts(result) == 1
    assert "confirmation" in result.stderr
    assert "swiftguard: warning" not in result.stderr
    assert changed(device.recipe()).keys() <= {"expandable_segments"}
    (mine, my_files), (theirs, their_files) = files_of(device.folder), files_of(unguarded)
    assert my_files == their_files
    assert log_of(mine) == log_of(theirs)
    assert len(logged(device.folder, "loss")) > 1
    saved = [name for name in my_files if name.endswith((".safetensors", "scheduler.pt"))]
    assert saved
    assert [name for name in saved if (mine / name).read_bytes() != (theirs / name).read_bytes()] == []
    assert len(result.stdout.splitlines()) == len((unguarded / "stdout").read_text().splitlines())


@everywhere
def test_lora_with_dropout_shuffling_decay_and_warm_up(device, where):
    assert_bit_for_bit(device, device.sft("short.jsonl", 6, 2, *RANDOM, *WATCHED.split()))


@on("swift4")
@pytest.mark.parametrize(
    "flags",
    [
        "--tuner_type full --gradient_checkpointing false --neftune_noise_alpha 5",
        "--lazy_tokenize true --dataloader_num_workers 2 --optim adafactor",
        "--torch_dtype bfloat16 --bf16 true --max_steps 3",
    ],
    ids=["full", "lazy rows in workers", "bfloat16"],
)
def test_other_ways_to_train(device, where, flags):
    assert_bit_for_bit(device, device.sft("short.jsonl", 6, 2, *RANDOM, *flags.split()))


@on("vision")
def test_float16_keeps_its_loss_scale(device, where):
    assert_bit_for_bit(device, device.sft("short.jsonl", 6, 2, *RANDOM, "--torch_dtype", "float16", "--fp16", "true"))


@on("swift4", "vision")
def test_two_ranks(device, where):
    assert_bit_for_bit(device, device.sft("short.jsonl", 3, 2, *RANDOM, "--ddp_backend", "gloo"), two_ranks())


@on("swift4")
def test_three_ranks(device, where):
    """Here the order in which the gradients are added shows."""
    env = two_ranks() | {"NPROC_PER_NODE": "3"}
    assert_bit_for_bit(device, device.sft("short.jsonl", 2, 2, *RANDOM, "--ddp_backend", "gloo"), env)


@on("swift4", "swift3")
def test_dpo(device, where):
    assert_bit_for_bit(device, device.rlhf("dpo", "pairs.jsonl", 1, 4, *RANDOM, "--max_steps", "3"))


@on("vision", extended=["vision"])
def test_images(device, where):
    model = ["--model", "./tiny-vl", "--model_type", "qwen2_vl", "--template", "qwen2_vl", "--freeze_vit", "false"]
    command = device.sft("images.jsonl", 2, 2, *RANDOM, *model, "--max_steps", "3")
    device.room_mib = 1100
    assert_bit_for_bit(device, command, {"MAX_PIXELS": "50176"}, lambda folder: rig.lay_out(folder, "vision"))


@everywhere
def test_a_scripts_own_generator_and_counter_are_put_back(device, where):
    command, env = device.script("short.jsonl", 6, 2, "--weight_decay", "0.1"), {"LOSS": "noisy"}
    result = succeeded(device.guarded(*command, env=env))
    assert starts(result) == 1
    assert "confirmation" in result.stderr
    assert result_of(result.stdout) == result_of((device.unlimited(command, env) / "stdout").read_text())


@on("swift4")
def test_an_evaluation_before_the_training_is_not_taken_for_its_steps(device, where):
    command = device.script("late.jsonl", 2, 1, "--per_device_eval_batch_size", "1", "--max_steps", "2")
    result = succeeded(device.guarded(*command, env={"BASELINE": "1"}))
    assert starts(result) == 1
    assert "confirmation" in result.stderr
    assert "cost a restart" not in result.stderr


@on("swift4", "vision")
@pytest.mark.parametrize(
    ("fault", "launches"),
    [
        ("check.before:Checker:_check", 1),
        ("plan.survey:Surveyor:survey", 1),
        ("plan.steps:StepRunner:_step_without_effect", 1),
        ("step.splitter:Splitter:cut", 1),
        ("attach.training:TrainingGuard:__init__", 1),
        ("attach.start:Start:prepare", 1),
        ("redo.snapshot:Snapshot:__init__", 2),
        ("redo.snapshot:Snapshot:restore", 3),
    ],
)
def test_a_fault_of_our_own_costs_one_warning(device, where, fault, launches):
    command = device.script("short.jsonl", 6, 2)
    result = succeeded(device.guarded(*command, env={"BREAK": fault}))
    assert result_of(result.stdout) == result_of((device.unlimited(command) / "stdout").read_text())
    assert result.stderr.count("swiftguard: warning") == 1
    assert "Traceback" not in result.stderr
    assert "ZeroDivisionError" in result.stderr
    assert starts(result) == launches
    assert device.recipe()["command"] == command
