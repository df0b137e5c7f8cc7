"""The other kinds of training, on the emulated card."""

import math
import os
import re
import socket

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from swiftguard.core import GIB
from tests.cuda.scenarios import LATE_OOM, MIXED, MODEL, assert_peak_holds, trains_once
from tests.emulator import hollow
from tests.emulator.workspace import command
from tests.real.checks import NO_CHUNKS, changed, rows_lost

pytestmark = pytest.mark.trainer(env="vision")
FLOAT16 = ["--torch_dtype", "float16", "--fp16", "true"]
WITHOUT_SAVERS = [*NO_CHUNKS, "--keep", "tiled_mlp", "--keep", "activation_offload"]
RESIDENT = ["--keep", "streamed_layers"]
ONE_LONG_ROW = [*hollow.uneven(16, 300, 1500), 8000, *hollow.uneven(15, 300, 1500)]


@pytest.mark.extended
def test_dpo_with_evaluation(cards):
    workspace = cards(24)
    workspace.write_rows("rows.jsonl", MIXED[:16], pairs=True)
    workspace.write_rows("eval.jsonl", [2400] * 4, pairs=True)
    evaluation = ["--val_dataset", "eval.jsonl", "--eval_strategy", "epoch", "--per_device_eval_batch_size", 4]
    typed = command(MODEL, "rows.jsonl", 4, 1, "--rlhf_type", "dpo", *evaluation, task="rlhf")
    recipe, _ = trains_once(workspace, *typed)
    assert changed(recipe) == {"batch_size": 1, "grad_accum": 4, "eval_batch_size": 1, "expandable_segments": True}


@pytest.mark.extended
def test_the_images_of_a_whole_step_wait_on_the_card(cards):
    workspace = cards(24)
    rig.lay_out(workspace.folder, "vision")
    turns = [{"role": "user", "content": "<image>w100"}, {"role": "assistant", "content": "w101"}]
    build.save_rows(workspace.folder / "rows.jsonl", [{"messages": turns, "images": ["large.png"]}] * 24)
    model = ["--model_type", "qwen2_vl", "--template", "qwen2_vl", "--max_pixels", 1_000_000]
    trains_once(workspace, *command("tiny-vl", "rows.jsonl", 1, 12, *model))


@pytest.mark.extended
def test_a_roomy_command_runs_as_typed(cards):
    workspace = cards(80)
    workspace.write_rows("rows.jsonl", MIXED[:32])
    recipe, _ = trains_once(workspace, *command(MODEL, "rows.jsonl", 4, 1))
    assert changed(recipe) == {"expandable_segments": True}
    assert recipe["command"] == command(MODEL, "rows.jsonl", 4, 1)
    assert "plan" not in recipe


@pytest.mark.extended
@pytest.mark.parametrize(
    ("options", "said", "failed_launches"),
    [([], "is done again with expandable_segments", 0), (["--no-step-guard"], "resuming from step 4", 1)],
    ids=["in the step", "by a relaunch"],
)
def test_fragmentation_in_the_real_run_is_cured_with_no_row_lost(cards, options, said, failed_launches):
    workspace = cards(24)
    workspace.write_rows("rows.jsonl", hollow.uneven(100, 2400, 9000))
    typed = command(MODEL, "rows.jsonl", 1, 4, "--max_length", 4608, "--save_strategy", "steps", "--save_steps", 2)
    result = succeeded(workspace.guarded(*options, "--no-rehearse", "--recipe", "r.yaml", *typed))
    recipe = workspace.recipe()
    assert (changed(recipe), len(recipe["trials"])) == ({"expandable_segments": True}, failed_launches)
    assert said in result.stderr


@pytest.mark.extended
def test_a_step_of_a_7b_model_is_redone_in_pieces(cards):
    workspace = cards(24)
    workspace.write_rows("rows.jsonl", [*hollow.uneven(20, 200, 400), 3000, *hollow.uneven(11, 200, 400)])
    typed = command(MODEL, "rows.jsonl", 8, 1, *rig.IN_ORDER, "--max_length", 4096)
    result = succeeded(workspace.guarded("--no-rehearse", "--recipe", "r.yaml", *typed))
    recipe = workspace.recipe()
    assert ("step 3 ran out of memory" in result.stderr, "launch 2" in result.stderr) == (True, False)
    assert [step for step, _ in rig.logged_steps(workspace.folder / "out")] == [1, 2, 3, 4]
    assert recipe["guard"]["steps_redone"] == 1
    succeeded(workspace.plain(*recipe["command"], env=recipe["env"]))


@pytest.mark.extended
def test_float16_saves_and_resumes_with_the_same_losses(cards):
    typed = [*LATE_OOM, *FLOAT16, "--save_steps", "4"]
    unlimited, workspace = cards(8, shapes=False), cards(2, shapes=False)
    succeeded(unlimited.plain(*typed))
    assert "resuming from step 8" in succeeded(workspace.guarded("--no-rehearse", "--no-step-guard", *typed)).stderr
    expected = dict(rig.logged_steps(unlimited.folder / "out"))
    assert dict(rig.logged_steps(workspace.folder / "out")) == pytest.approx(expected, abs=1e-3)


@pytest.mark.extended
def test_a_float16_overflow_does_not_hide_the_optimizers_state(cards):
    workspace = cards(2, shapes=False)
    (workspace.folder / "overflow.py").write_text(
        "import torch\ntorch.amp.GradScaler.__init__.__defaults__ = ('cuda', 2.0**30, 2.0, 0.25, 2000, True)\n"
    )
    flags = ["--dataset", "short.jsonl", *FLOAT16, "--lora_rank", "512", *rig.batch(2, 1)]
    recipe, _ = trains_once(workspace, *LATE_OOM, *flags, "--external_plugins", "peaks.py", "overflow.py")
    log = next(workspace.folder.glob("out/*/logging.jsonl")).read_text()
    assert not math.isfinite(float(re.search(r'"grad_norm": "?([\w.]+)', log)[1])), "the first step overflowed"
    assert recipe["peak_parts_gib"]["optimizer"] > 0.02 * recipe["memory"]["peak_gib"], "so the peak would show it"


@pytest.fixture
def taken_port():
    """For MASTER_PORT, in the place of the 29500 that torchrun used to take by default."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield str(server.getsockname()[1])


@pytest.mark.extended
def test_zero_with_offload(cards, taken_port):
    workspace = cards(5)
    deepspeed = rig.ENVS / "deepspeed"
    path = os.pathsep.join((str(deepspeed / "bin"), workspace.env["PATH"]))
    workspace.env |= {"PYTHONPATH": str(deepspeed), "PATH": path, "MASTER_PORT": taken_port}
    workspace.write_rows("rows.jsonl", hollow.uneven(8, 400, 700))
    typed = command("qwen-1.8b", "rows.jsonl", 2, 1, "--external_plugins", "peaks.py", "gloo.py")
    succeeded(workspace.guarded(*WITHOUT_SAVERS, *RESIDENT, "--recipe", "r.yaml", *typed))
    recipe = workspace.recipe()
    assert (recipe["settings"]["zero_stage"], recipe["settings"]["offload"], recipe["data_loss"]["rows"]) == (
        3,
        True,
        0,
    )
    assert [trial["kind"] for trial in recipe["trials"]] == ["rehearsal"] * 2
    succeeded(workspace.plain(*recipe["command"], env=recipe["env"]))  # the guard's comparisons may take more
    assert_peak_holds(workspace)


@pytest.mark.extended
def test_a_dropped_row_names_the_fused_loss_and_leaves_the_longest_length(cards):
    workspace = cards(24)
    workspace.write_rows("rows.jsonl", ONE_LONG_ROW)
    result = succeeded(
        workspace.guarded("search", *NO_CHUNKS, *RESIDENT, "--recipe", "r.yaml", *command(MODEL, "rows.jsonl", 1, 1))
    )
    recipe = workspace.recipe()
    assert rows_lost(recipe) == (1, 32)
    assert "--use_liger_kernel" in result.stderr
    assert recipe["settings"]["max_length"] > 4300
    workspace.write_rows("rows.jsonl", [recipe["settings"]["max_length"]] * 2)
    succeeded(workspace.plain(*recipe["command"], env=recipe["env"]))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("limit", "flags"),
    [
        ("15.6GiB", []),
        ("20GiB", []),
        ("20GiB", ["--tuner_type", "full", "--optim", "adamw_torch"]),
        ("40GiB", ["--tuner_type", "full", "--gradient_accumulation_steps", "2", *rig.IN_ORDER]),
    ],
    ids=["almost no room", "some room", "an optimizer with copies", "the long row opens a step"],
)
def test_the_least_memory_is_enough_and_near_the_need(cards, limit, flags):
    workspace = cards(80)
    workspace.write_rows("rows.jsonl", ONE_LONG_ROW)
    typed = ["--keep", "max_length", *WITHOUT_SAVERS, *RESIDENT, *command(MODEL, "rows.jsonl", 1, 1, *flags)]
    named = re.search(r"no data, is ([\d.]+) GiB", workspace.guarded("--memory-limit", limit, *typed).stderr)[1]
    trains_once(workspace, "--memory-limit", f"{named}GiB", *typed)
    assert float(named) * GIB <= 1.1 * workspace.peak()


@pytest.mark.extended
def test_a_model_that_cannot_load_is_told_a_size_that_does(cards):
    workspace = cards(80)
    workspace.write_rows("rows.jsonl", MIXED[:8])
    result = workspace.guarded("--memory-limit", "12GiB", *RESIDENT, *command(MODEL, "rows.jsonl", 1, 1))
    assert result.returncode == 123
    assert "its weights take 14.19 GiB" in result.stderr
    (log,) = workspace.folder.glob(".swiftguard/runs/*/launch-*.log")
    assert "(the device holds 11.34 GiB)" in workspace.guarded("diagnose", log).stdout
    enough = re.search(r"about (\d+) GiB for each device would do", result.stderr)[1]
    trains_once(workspace, "--memory-limit", f"{enough}GiB", *RESIDENT, *command(MODEL, "rows.jsonl", 1, 1))
