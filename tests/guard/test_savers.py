"""No row and no pixel is lost while a saver can keep it."""

import json
import random
from pathlib import Path

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from swiftguard.emulator import Card
from tests.guard.checks import (
    NOTE_THE_SAVERS,
    assert_same_training,
    everywhere,
    logged,
    on,
    result_of,
    savers_used,
    starts,
)
from tests.guard.test_rescues import FAST, rescues, zero_flags
from tests.real.checks import changed, rows_lost, two_ranks

CHUNKED = {"chunked_loss": True}


def savers(recipe):
    return {knob: value for knob, value in changed(recipe).items() if knob != "expandable_segments"}


def assert_kept(device, command, *, metrics=("token_acc",), env=None, prepare=lambda folder: None, rounding=0):
    """The guarded run has ended. It, and then its recipe alone, must train as the command does with no limit."""
    unlimited = device.unlimited(command, env, prepare)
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


def write_rows(folder, length=2000):
    """Shorter than outlier.jsonl, and so quicker, but still too long."""
    build.save_rows(folder / "long.jsonl", build.with_long_row(8, 5, length))


@everywhere
def test_a_row_of_6000_tokens(device, where):
    command = device.sft("outlier.jsonl", 1, 7, *FAST)
    result = succeeded(device.guarded(*command))
    recipe = device.recipe()
    assert (starts(result), savers(recipe), rows_lost(recipe)) == (1, CHUNKED, (0, 49))
    assert (recipe["evidence"], recipe["checked"]["chunked_loss"] < 1e-4) == ("worst-case", True)
    assert_kept(device, command)


@on("swift4", always=["swift4"])
def test_a_shorter_row_that_is_still_too_long(device, where):
    write_rows(device.folder)
    command = device.sft("long.jsonl", 1, 2, *FAST)
    assert (starts(succeeded(device.guarded(*command))), savers(device.recipe())) == (1, CHUNKED)
    assert_kept(device, command, prepare=write_rows)


@everywhere
def test_a_pair_of_1500_tokens_each(device, where):
    command = ["swift", "rlhf", "--rlhf_type", "dpo", *device.sft("outlier-pairs.jsonl", 1, 4, *FAST)[2:]]
    assert (starts(succeeded(device.guarded(*command))), savers(device.recipe())) == (1, CHUNKED)
    assert_kept(device, command, metrics=("logits/chosen", "rewards/margins"))


@on("swift4")
@pytest.mark.parametrize(
    "kind",
    ["pt", "orpo", "loss_scale", "a tuned head", "full", "bfloat16", "evaluation", "two ranks", "two ranks, dpo"],
)
def test_other_kinds_of_training(device, where, kind):
    def prepare(folder):
        write_rows(folder, 3000 if kind == "bfloat16" else 2000)

    flags = {
        "loss_scale": ["--loss_scale", "ignore_empty_think", "--enable_dft_loss", "true"],
        "a tuned head": ["--target_modules", "q_proj", "lm_head"],
        "full": ["--tuner_type", "full"],
        "bfloat16": ["--bf16", "true"],
        "evaluation": ["--dataset", "short.jsonl", "--val_dataset", "long.jsonl", "--max_steps", "2"],
        "two ranks": ["--ddp_backend", "gloo", "--tuner_type", "full"],
        "two ranks, dpo": ["--ddp_backend", "gloo", "--ddp_find_unused_parameters", "true"],
    }.get(kind, [])
    command, metrics = device.sft("long.jsonl", 1, 2, *FAST, *flags), ("token_acc",)
    if kind.endswith("po"):
        flags = [*command[2:], "--dataset", "outlier-pairs.jsonl", "--gradient_accumulation_steps", "4"]
        command, metrics = ["swift", "rlhf", "--rlhf_type", kind.split()[-1], *flags], ("logits/chosen",)
    command[1] = "pt" if kind == "pt" else command[1]
    prepare(device.folder)
    env = two_ranks() if "ranks" in kind else None
    device.more_host_mib = 200 * bool(env)
    if kind == "evaluation":
        device.more_host_mib = -400
    succeeded(device.guarded(*command, env=env))
    assert savers(device.recipe()) == CHUNKED
    rounding = 2**-8 * (kind == "bfloat16")
    assert_kept(device, command, metrics=metrics, env=env and two_ranks(), prepare=prepare, rounding=rounding)


@on("swift4", "vision")
@pytest.mark.parametrize("phase", ["step 3", "the evaluation after step 2"])
def test_the_guard_turns_one_on_in_mid_run(device, where, phase):
    def prepare(folder):
        write_rows(folder, 3000)

    flags = ["--dataset", "short.jsonl", "--val_dataset", "long.jsonl", "--max_steps", "2"] * ("evaluation" in phase)
    command = device.sft("long.jsonl", 1, 2, *FAST, *rig.IN_ORDER, *flags)
    prepare(device.folder)
    result = succeeded(device.guarded("--no-rehearse", *command))
    assert (starts(result), set(rescues(result)), savers(device.recipe())) == (1, {phase}, CHUNKED)
    assert_kept(device, command, prepare=prepare)


@on("swift4")
@pytest.mark.parametrize("stage", [2, 3])
def test_under_zero_the_long_row_is_on_one_rank(device, where, stage):
    def prepare(folder):
        device.patch_deepspeed(folder)
        write_rows(folder)

    command, env = device.sft("long.jsonl", 1, 2, *FAST, *zero_flags(stage)), device.with_deepspeed()
    device.more_host_mib = 200
    prepare(device.folder)
    succeeded(device.guarded("--keep", "zero_stage", *command, env=env | two_ranks()))
    recipe = device.recipe()
    assert savers(recipe) == CHUNKED
    assert_same_training(device.folder, device.unlimited(command, env | two_ranks(), prepare), 1e-3)
    if stage == 3:  # where ranks must run as many tiles as each other
        add_saver(recipe, "tiled_mlp")
    device.alone(two_ranks())
    assert_same_training(device.folder, device.unlimited(command, env | two_ranks(), prepare), 1e-3)


@on("swift4")
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_trl_logs_the_same_metrics(device, where, kind):
    """The head has an adapter, which DPO's reference switches off for a while."""
    flags = "--output_dir out --use_cpu true --bf16 false --report_to none --max_length 4096 --logging_steps 1"
    command = ["python", "trl_script.py", kind, *flags.split(), *rig.batch(1, 2), "--learning_rate", "1e-2"]
    command += ["--num_train_epochs", "1"]
    wanted = result_of((device.unlimited(command) / "stdout").read_text())["logged"]
    device.more_host_mib = 300  # or the host's rough readings may call for tiles as well
    guarded = succeeded(device.guarded(*command))
    assert savers(device.recipe()) == CHUNKED
    for result in (guarded, device.alone()):
        assert result_of(result.stdout)["logged"] == [pytest.approx(entry, rel=1e-3, abs=1e-3) for entry in wanted]


@on("vision")
def test_tiles_and_checkpoints_in_host_memory_give_the_same_losses(device, where):
    def prepare(folder):
        rig.lay_out(folder, "deep")
        write_rows(folder, 4000)

    prepare(device.folder)
    command = device.sft("long.jsonl", 1, 2, *FAST, "--model", "./deep", "--max_steps", "4")
    device.card = Card(1700, neighbour_mib=970)  # transformers cannot load onto a card of under 1.2 GiB
    result = succeeded(device.guarded("--no-rehearse", *command))
    recipe = device.recipe()
    assert (starts(result), savers(recipe)) == (1, CHUNKED | {"tiled_mlp": True})
    assert 500 < recipe["savers_above_tokens"]["tiled_mlp"] < 4000
    unlimited = device.unlimited(command, None, prepare)
    assert_same_training(device.folder, unlimited, 1e-3)
    add_saver(recipe, "activation_offload")  # so small a model does not need it
    used = savers_used(device.alone(flags=NOTE_THE_SAVERS))
    assert used[max(used)] == ["activation_offload", "chunked_loss", "tiled_mlp"]
    assert_same_training(device.folder, unlimited, 1e-3)


@on("swift4", "swift3", always=["swift4"])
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


@on("vision")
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
    result = succeeded(device.guarded("--keep", "attention", *command))
    recipe = device.recipe()
    frames = recipe["settings"]["max_frames"]
    lossless = dict.fromkeys(["chunked_loss", "detached_tower", "tiled_mlp", "activation_offload"], True)
    assert (savers(recipe), recipe["env"]["FPS_MAX_FRAMES"]) == (lossless | {"max_frames": frames}, str(frames))
    assert (recipe["data_loss_kinds"], rows_lost(recipe)) == ({"frames_dropped": 48 - frames, "frames": 60}, (0, 4))
    assert result.stderr.count(f": {48 - frames} of 60 video frames are left out") == 2
    assert 16 <= frames < 48
    assert len(rig.logged_steps(device.folder / "out")) == 2
    device.alone()
