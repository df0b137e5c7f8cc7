"""One long row in step 10 of 12, on real ms-swift under a real memory limit, with no guard in the step."""

import json

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.real.checks import LIMIT, OOM, assert_same_losses, changed, launches, sft

swift4 = pytest.mark.trainer(env="swift4")
UNGUARDED = ["--no-step-guard", *LIMIT]


@pytest.mark.extended
@swift4
def test_without_a_rehearsal_it_finishes_and_the_recipe_stands_alone(trainer, unlimited_steps):
    unlimited = unlimited_steps(rig.LATE_OOM)
    guarded = succeeded(trainer.guarded("--no-rehearse", *UNGUARDED, *rig.LATE_OOM))
    recipe = trainer.recipe()
    assert OOM in guarded.stderr
    assert "losing 9 steps" in guarded.stderr
    assert recipe["trials"][0] | {"kind": "real", "changes": {}, "step": 9} == recipe["trials"][0]
    assert recipe["settings"]["batch_size"] * recipe["settings"]["grad_accum"] == recipe["effective_batch"] == 12
    assert dict(rig.logged_steps(trainer.folder / "out")) == pytest.approx(dict(unlimited), abs=1e-3)
    succeeded(trainer.plain(*recipe["command"], env=recipe["env"], limit_mib=2600))


@pytest.mark.extended
@swift4
@pytest.mark.parametrize("order", [rig.IN_ORDER, []], ids=["in order", "shuffled"])
def test_a_rehearsal_finds_it_before_step_one(trainer, unlimited_steps, order):
    command = sft("late.jsonl", 12, 1, *order)
    unlimited = unlimited_steps(command)
    guarded = succeeded(trainer.guarded(*UNGUARDED, *command, "--report_to", "tensorboard"))
    recipe = trainer.recipe()
    assert launches(recipe) == [("rehearsal", "host_oom")]
    assert OOM not in guarded.stderr
    assert recipe["evidence"] == "worst-case"
    assert set(changed(recipe)) == {"batch_size", "grad_accum"}
    assert recipe["settings"]["batch_size"] >= 2
    assert_same_losses(trainer, unlimited)
    assert len(list(trainer.folder.glob("out/*"))) == 1, "the trial left nothing in the output folder"
    assert len(list(trainer.folder.rglob("events.out.tfevents.*"))) == 1, "only the real run logged"


@pytest.mark.extended
@swift4
def test_with_room_it_runs_as_typed_and_is_remembered(trainer, unlimited_steps):
    command = sft("short.jsonl", 12, 1)
    unlimited = unlimited_steps(command)
    succeeded(trainer.guarded(*LIMIT, *command))
    assert trainer.recipe()["command"] == command
    assert launches(trainer.recipe()) == [("rehearsal", "passed")]
    assert_same_losses(trainer, unlimited)
    again = succeeded(trainer.guarded("search", *LIMIT, *command))
    assert "remembered" in again.stderr
    assert "launch 1" not in again.stderr


@pytest.mark.extended
@pytest.mark.parametrize(
    "version", [pytest.param(env, marks=pytest.mark.trainer(env=env)) for env in ("swift4", "swift3")]
)
def test_it_resumes_from_step_eight(trainer, unlimited_steps, version):
    unlimited = unlimited_steps(rig.LATE_OOM)
    guarded = succeeded(trainer.guarded("--no-rehearse", *UNGUARDED, *rig.LATE_OOM, "--save_steps", "4"))
    steps = rig.logged_steps(trainer.folder / "out")
    assert "resuming from step 8" in guarded.stderr
    assert [step for step, _ in steps if step <= 8] == list(range(1, 9))
    assert dict(steps) == pytest.approx(dict(unlimited), abs=1e-3)
    (original,) = trainer.folder.glob("out/v0-*/checkpoint-8/trainer_state.json")
    assert json.loads(original.read_text())["train_batch_size"] == 12
    (final,) = trainer.folder.glob("out/*/checkpoint-12")
    assert f"the final checkpoint is {final.relative_to(trainer.folder)}" in guarded.stderr
    assert "--resume_from_checkpoint" not in trainer.recipe()["command"]


@pytest.mark.trainer(env="swift3")
def test_ms_swift_3_is_rehearsed(trainer):
    succeeded(trainer.guarded("search", *LIMIT, *rig.LATE_OOM))
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]
    assert trainer.recipe()["evidence"] == "worst-case"


BY_CHANCE = """
import os
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = []

def run_out_once(*_):
    steps.append(None)
    if len(steps) == 6 and not os.path.exists("ran-out"):
        open("ran-out", "w").close()
        torch.empty(1 << 58)

register_optimizer_step_pre_hook(run_out_once)
"""


@pytest.mark.extended
@swift4
def test_one_oom_in_the_optimizer_costs_only_the_steps_since_the_checkpoint(trainer, unlimited_steps):
    command = sft("short.jsonl", 2, 1, "--max_steps", "8")
    unlimited = unlimited_steps(command)
    (trainer.folder / "chance.py").write_text(BY_CHANCE)
    flags = ["--save_steps", "4", "--external_plugins", "chance.py"]
    guarded = succeeded(trainer.guarded("--no-rehearse", "--recipe", "r.yaml", *command, *flags))
    assert "resuming from step 4" in guarded.stderr
    assert changed(trainer.recipe()) == {}
    assert dict(rig.logged_steps(trainer.folder / "out")) == pytest.approx(dict(unlimited), abs=1e-3)
