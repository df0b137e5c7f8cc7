"""No row and no pixel is lost while a saver can keep it."""

import json
import random
import re
from pathlib import Path

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from tests.guard.checks import (
    FAST,
    NOTE_THE_SAVERS,
    assert_same_training,
    everywhere,
    logged,
    on,
    rescues,
    result_of,
    savers_used,
    starts,
    zero_flags,
)
from tests.real.checks import changed, rows_lost, two_ranks

CHUNKED = {"chunked_loss": True}
LONG = "long-2500.jsonl"
LONG_EVALUATION = ["--dataset", "short.jsonl", "--val_dataset", "long-4000.jsonl", "--max_steps", "2"]


def savers(recipe):
    return {knob: value for knob, value in changed(recipe).items() if knob != "expandable_segments"}


def assert_kept(device, command, *, metrics=("token_acc",), env=None, rounding=0):
    """The guarded run has ended. It, and then its recipe alone, must train as the command does with no limit."""
    unlimited = device.unlimited(command, env)
    assert device.recipe()["data_loss"]["tokens"] == 0
    for run in (lambda: None, lambda: device.alone(env and two_ranks())):
        run()
        assert_same_training(device.folder, unlimited, 1e-3, rounding)
        for name in metrics:
            found, wanted = ([value for (value,) in logged(folder, name)] for folder in (device.folder, unlimited))
            assert found == pytest.approx(wanted, abs=1e-3) != []


def add_saver(recipe, saver):
    path = Path(recipe["env"]["PYTHONPATH"].partition(":")[0], "plan.json")
    plan = json.loads(path.read_text())
    plan["savers"][saver] = 0
    path.write_text(json.dumps(plan))


@on("swift4", "swift3", "vision")
def test_a_row_that_is_too_long(device, where):
    command = device.sft(LONG, 1, 2, *FAST)
    assert starts(succeeded(device.guarded(*command))) == 1
    recipe = device.recipe()
    assert savers(recipe) == CHUNKED
    assert rows_lost(recipe) == (0, 8)
    assert recipe["evidence"] == "worst-case"
    assert recipe["checked"]["chunked_loss"] < 1e-4
    assert_kept(device, command)


@everywhere
def test_a_pair_that_is_too_long(device, where):
    command = device.rlhf("dpo", "long-pairs.jsonl", 1, 4, *FAST)
    assert starts(succeeded(device.guarded(*command))) == 1
    assert savers(device.recipe()) == CHUNKED
    assert_kept(device, command, metrics=("logits/chosen", "rewards/margins"))


@on("swift4")
@pytest.mark.parametrize(
    "kind",
    [
        *("orpo", "loss_scale", "a tuned head", "full", "evaluation", "two ranks, dpo"),
        *(pytest.param(kind, marks=pytest.mark.extended) for kind in ("pt", "bfloat16", "two ranks")),
    ],
)
def test_other_kinds_of_training(device, where, kind):
    flags = {
        "loss_scale": ["--loss_scale", "ignore_empty_think", "--enable_dft_loss", "true"],
        "a tuned head": ["--target_modules", "q_proj", "lm_head"],
        "full": ["--tuner_type", "full"],
        "bfloat16": ["--bf16", "true"],
        "evaluation": LONG_EVALUATION,
        "two ranks": ["--ddp_backend", "gloo", "--tuner_type", "full"],
        "two ranks, dpo": ["--ddp_backend", "gloo", "--ddp_find_unused_parameters", "true"],
    }.get(kind, [])
    command, metrics = device.sft(LONG, 1, 2, *FAST, *flags), ("token_acc",)
    if kind.endswith("po"):
        command, metrics = device.rlhf(kind.split()[-1], "long-pairs.jsonl", 1, 2, *FAST, *flags), ("logits/chosen",)
    command[1] = "pt" if kind == "pt" else command[1]
    env = two_ranks() if "ranks" in kind else None
    succeeded(device.guarded(*command, env=env))
    assert savers(device.recipe()) == CHUNKED
    assert_kept(device, command, metrics=metrics, env=env and two_ranks(), rounding=2**-8 * (kind == "bfloat16"))


@on("swift4", "vision", extended=["vision"])
@pytest.mark.parametrize("phase", ["step 3", "the evaluation after step 2"])
def test_the_guard_turns_one_on_in_mid_run(device, where, phase):
    command = device.sft(LONG, 1, 2, *FAST, *(LONG_EVALUATION if "evaluation" in phase else rig.IN_ORDER))
    result = succeeded(device.guarded("--no-rehearse", *command))
    assert starts(result) == 1
    assert rescues(result) == {phase}
    assert savers(device.recipe()) == CHUNKED
    assert_kept(device, command)


@on("swift4")
@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.extended), 3])
def test_under_zero_the_long_row_is_on_one_rank(device, where, stage):
    command, env = device.sft(LONG, 1, 2, *FAST, *zero_flags(stage)), device.with_deepspeed()
    device.room_mib += 60  # for DeepSpeed's own buffers and threads
    succeeded(device.guarded("--keep", "zero_stage", *command, env=env | two_ranks()))
    recipe = device.recipe()
    assert savers(recipe) == CHUNKED
    assert_same_training(device.folder, device.unlimited(command, env | two_ranks()), 1e-3)
    if stage == 3:  # where ranks must run as many tiles as each other
        add_saver(recipe, "tiled_mlp")
    device.alone(two_ranks())
    assert_same_training(device.folder, device.unlimited(command, env | two_ranks()), 1e-3)


@on("swift4")
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_trl_logs_the_same_metrics(device, where, kind):
    """The head has an adapter, which DPO's reference switches off for a while."""
    flags = "--output_dir out --use_cpu true --bf16 false --report_to none --max_length 4096 --logging_steps 1"
    command = ["python", "trl_script.py", kind, *flags.split(), *rig.batch(1, 2), "--learning_rate", "1e-2"]
    command += ["--num_train_epochs", "1"]
    wanted = result_of((device.unlimited(command) / "stdout").read_text())["logged"]
    guarded = succeeded(device.guarded(*command))
    assert savers(device.recipe()) == CHUNKED
    for result in (guarded, device.alone()):
        assert result_of(result.stdout)["logged"] == [pytest.approx(entry, rel=1e-3, abs=1e-3) for entry in wanted]


@on("vision")
def test_tiles_and_checkpoints_in_host_memory_give_the_same_losses(device, where):
    command = device.sft("long-4000.jsonl", 1, 2, *FAST, "--model", "./wide")
    device.room_mib = 150
    result = succeeded(device.guarded("--no-rehearse", *command))
    recipe = device.recipe()
    assert starts(result) == 1
    assert savers(recipe) == CHUNKED | {"tiled_mlp": True}
    assert 500 < recipe["savers_above_tokens"]["tiled_mlp"] < 4000
    assert_same_training(device.folder, device.unlimited(command), 1e-3)
    add_saver(recipe, "activation_offload")  # so small a model does not need it
    used = savers_used(device.alone(flags=NOTE_THE_SAVERS))
    assert used[max(used)] == ["activation_offload", "chunked_loss", "tiled_mlp"]
    assert_same_training(device.folder, device.unlimited(command), 1e-3)


@on("swift4", "swift3")
def test_each_family_gets_the_typed_gradient_or_a_refusal(device, where):
    result = succeeded(device.run(["python", "families.py"], {"PYTHONPATH": str(Path(__file__).parents[2])}))
    found = json.loads(result.stdout.splitlines()[-1])
    refused = {(case, saver): why for case, own in found.items() for saver, why in own.items() if isinstance(why, str)}
    assert all(value < 1e-5 for own in found.values() for value in own.values() if not isinstance(value, str))
    towers = {case for case in found if (case, "detached_tower") not in refused}
    assert towers == ({"qwen2_vl: lora", "llava: lora"} if where == "swift4" else set())
    assert {(case.partition(":")[0], saver) for case, saver in refused if saver != "detached_tower"} == {
        ("gemma2", "attention"),
        ("qwen3_moe, balanced", "tiled_mlp"),
        ("a loss aside", "tiled_mlp"),
        ("a loss that sorts", "chunked_loss"),
        ("broken on purpose", "chunked_loss"),
    }
    assert "changes this model's gradient" in refused["broken on purpose", "chunked_loss"]
    assert "`sort`" in refused["a loss that sorts", "chunked_loss"]


WRITE_VIDEOS = """
import av, numpy
for name, seconds in (("short.mp4", 2), ("long.mp4", 24)):
    with av.open(name, "w") as file:
        stream = file.add_stream("mpeg4", rate=2, width=448, height=448)
        for number in range(2 * seconds):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(numpy.full((448, 448, 3), 5 * number, "uint8"))))
        file.mux(stream.encode())
"""


@on("vision", extended=["vision"])
def test_a_video_that_fits_only_with_fewer_frames(device, where):
    """Its name is in no table, so the trainer must say that it takes images, and which variable caps its frames."""
    rig.lay_out(device.folder, "vision")
    succeeded(device.run(["python", "-c", WRITE_VIDEOS]))
    rows = build.short_rows(random.Random(0), 4)
    for position, row in enumerate(rows):
        row["messages"][0]["content"] = "<video>" + row["messages"][0]["content"]
        row["videos"] = ["long.mp4" if position == 2 else "short.mp4"]
    build.save_rows(device.folder / "videos.jsonl", rows)
    model = ["--model", "./tiny-vl", "--model_type", "qwen2_vl", "--template", "qwen2_vl", "--attn_impl", "eager"]
    command = device.sft("videos.jsonl", 1, 2, *model, "--external_plugins", "read_video.py")
    device.room_mib = 1100
    result = succeeded(device.guarded("--keep", "attention", *command))
    recipe = device.recipe()
    frames = recipe["settings"]["max_frames"]
    assert re.search(r"OOM .* with chunked_loss, detached_tower, tiled_mlp, activation_offload", result.stderr)
    assert savers(recipe) == {"max_frames": frames}, "the tower's attention is the peak, which no saver lowers"
    assert recipe["env"]["FPS_MAX_FRAMES"] == str(frames)
    assert recipe["data_loss_kinds"] == {"frames_dropped": 48 - frames, "frames": 60}
    assert rows_lost(recipe) == (0, 4)
    assert result.stderr.count(f": {48 - frames} of 60 video frames are left out") == 2
    assert 16 <= frames < 48
    assert len(rig.logged_steps(device.folder / "out")) == 2
    device.alone()
