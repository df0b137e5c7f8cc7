"""Several ranks on gloo, real DeepSpeed, and preference training."""

import json

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.real.checks import CPU_DEEPSPEED, LIMIT, changed, launches, processes_in, sft, two_ranks

pytestmark = [pytest.mark.trainer(env="swift4"), pytest.mark.extended]


@pytest.mark.parametrize("options", [[], ["--no-rehearse", "--no-step-guard"]])
def test_a_long_row_on_one_of_two_ranks(trainer, options):
    command = sft("late.jsonl", 6, 1, *rig.IN_ORDER, "--ddp_backend", "gloo", "--save_steps", "4")
    succeeded(trainer.guarded(*LIMIT, *options, *command, env=two_ranks()))
    recipe = trainer.recipe()
    assert (recipe["world_size"], recipe["effective_batch"]) == (2, 12)
    assert recipe["settings"]["batch_size"] * recipe["settings"]["grad_accum"] == 6
    assert launches(recipe)[0] == ("real" if options else "rehearsal", "host_oom")
    assert options or len(recipe["trials"]) == 1
    assert rig.logged_steps(trainer.folder / "out")[-1][0] == 12
    assert processes_in(trainer.folder) == []


def test_optimizer_state_fits_only_with_zero(trainer):
    rig.lay_out(trainer.folder, "large")
    (trainer.folder / "patch").mkdir()
    (trainer.folder / "patch/sitecustomize.py").write_text(CPU_DEEPSPEED)
    env = two_ranks() | {"DS_ACCELERATOR": "cpu", "PYTHONPATH": str(trainer.folder / "patch")}
    command = f"""swift sft --model ./large --model_type llama --template qwen {rig.OFFLINE} --torch_dtype float32
        --tuner_type full --bf16 false --fp16 false --optim adamw_torch_fused --ddp_backend gloo --dataset short.jsonl
        --max_steps 2 --save_strategy no --logging_steps 1 --output_dir out""".split()
    # The presets' buckets are larger than this whole model, and would take what sharding saves.
    buckets = {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    config = json.dumps({"zero_optimization": {"stage": 0, **buckets}, "train_batch_size": 2})
    (trainer.folder / "ds.json").write_text(config)
    options = ["--memory-limit", "2750MiB", "--recipe", "r.yaml", "--headroom", "0"]
    succeeded(trainer.guarded(*options, *command, *rig.batch(1, 1), "--deepspeed", "ds.json", env=env))
    recipe = trainer.recipe()
    assert set(changed(recipe)) == {"zero_stage"}
    assert launches(recipe)[0] == ("rehearsal", "host_oom")
    assert (trainer.folder / "ds.json").read_text() == config
    (copy,) = map(json.loads, recipe["files"].values())
    assert (
        copy["zero_optimization"] | buckets | {"stage": recipe["settings"]["zero_stage"]} == copy["zero_optimization"]
    )
    assert [step for step, _ in rig.logged_steps(trainer.folder / "out")] == [1, 2]


def test_dpo_with_one_long_pair(trainer):
    command = ["swift", "rlhf", "--rlhf_type", "dpo", *sft("pairs.jsonl", 4, 1)[2:]]
    succeeded(trainer.guarded(*LIMIT, *command))
    recipe = trainer.recipe()
    assert set(changed(recipe)) == {"batch_size", "grad_accum"}
    assert launches(recipe) == [("rehearsal", "host_oom")]
    assert len(rig.logged_steps(trainer.folder / "out")) == 6
