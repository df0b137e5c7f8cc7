"""Cases that only `make test-versions` runs: ms-swift 2.6, video, and GRPO."""

import random

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from swiftguard.runtime.shared.knobs import SAVERS
from tests.real.checks import ACCEPTED, LIMIT, NO_CHUNKS, changed, launches, rows_lost, sft

pytestmark = pytest.mark.extended


@pytest.mark.trainer(env="swift2")
def test_ms_swift_2(trainer):
    command = """swift sft --model_type llama2-7b --model_id_or_path ./tiny --template_type qwen --dtype fp32
        --check_model_is_latest false --dataset late.jsonl --dataset_test_ratio 0 --dataloader_num_workers 0
        --report_to none --batch_size 12 --gradient_accumulation_steps 1 --logging_steps 1 --output_dir out"""
    succeeded(trainer.guarded(*LIMIT, *command.split()))
    recipe = trainer.recipe()
    assert recipe["versions"]["ms-swift"].startswith("2.6")
    assert launches(recipe) == [("rehearsal", "host_oom")]
    assert set(changed(recipe)) == {"batch_size", "grad_accum"}
    assert len(rig.logged_steps(trainer.folder / "out")) == 12


@pytest.mark.trainer(env="vision")
def test_a_long_video(trainer):
    rows = build.short_rows(random.Random(0), 8)
    for position, row in enumerate(rows):
        row["messages"][0]["content"] = "<video>" + row["messages"][0]["content"]
        row["videos"] = [[str(trainer.folder / ("large.png" if position == 5 else "small.png"))] * 2]
    build.save_rows(trainer.folder / "videos.jsonl", rows)
    command = ["swift", "sft", *rig.VISION, "--dataset", "videos.jsonl", *rig.batch(8, 1), "--output_dir", "out"]
    # Under the usual limit, merely decoding the frames takes nearly all that the libraries leave.
    succeeded(trainer.guarded(*LIMIT, "--memory-limit", "3200MiB", *command))
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]
    assert set(changed(trainer.recipe())) == {"batch_size", "grad_accum"}


@pytest.mark.trainer(env="vision")
def test_dropping_a_long_row_scales_no_image(trainer):
    rng = random.Random(0)
    rows = [*build.short_rows(rng, 23), build.chat(rng, 6, 1500)]
    draw = "from PIL import Image; Image.new('RGB', (700, 700)).save('medium.png')"  # 625 tokens, over --min-length
    succeeded(trainer.plain("python", "-c", draw))
    for position, row in enumerate(rows):
        row["messages"][0]["content"] = "<image>" + row["messages"][0]["content"]
        row["images"] = [str(trainer.folder / ("medium.png" if position == 5 else "small.png"))]
    build.save_rows(trainer.folder / "mixed.jsonl", rows)
    command = ["swift", "sft", *rig.VISION, "--dataset", "mixed.jsonl", *rig.batch(1, 8), "--output_dir", "out"]
    succeeded(trainer.guarded(*LIMIT, *NO_CHUNKS, *ACCEPTED, *command))
    recipe = trainer.recipe()
    assert set(changed(recipe)) - set(SAVERS) == {"max_length"}
    assert 625 < recipe["settings"]["max_length"] < 700
    assert rows_lost(recipe) == (1, 24)


@pytest.mark.trainer(env="swift4")
def test_without_the_guard_grpo_is_bisected_and_trained_to_its_end(trainer):
    flags = ["--rlhf_type", "grpo", "--reward_funcs", "format", "--num_generations", "4", "--max_steps", "2"]
    flags += ["--max_completion_length", "200"]
    succeeded(trainer.guarded(*LIMIT, "--no-step-guard", "swift", "rlhf", *sft("short.jsonl", 8, 1, *flags)[2:]))
    recipe = trainer.recipe()
    assert launches(recipe)[0] == ("real", "host_oom")
    assert recipe["settings"]["batch_size"] * recipe["settings"]["grad_accum"] == 8
    assert (launches(recipe)[-1], recipe["evidence"]) == (("short", "passed"), "full-run")
    assert [step for step, _ in rig.logged_steps(trainer.folder / "out")] == [1, 2]
