"""Where the trainer's own smaller batch would be another training."""

import pytest

from examples.tiny.rig import succeeded
from tests.guard.checks import FAST, assert_same_training, everywhere, on, result_of, starts
from tests.real.checks import NO_CHUNKS, changed, two_ranks


def assert_the_recipe_splits(device, command):
    recipe = device.recipe()
    assert recipe["command"] == command
    assert "costs" in recipe["plan"] or recipe["plan"]["rows"] == recipe["settings"]["batch_size"]
    assert recipe["settings"]["batch_size"] < recipe["original"]["batch_size"]
    assert recipe["checked"]["batch_size"] < 1e-4


@everywhere
def test_label_smoothing(device, where):
    assert_the_typed_batch_stays(device, device.sft("late.jsonl", 12, 1, *FAST, "--label_smoothing_factor", "0.1"))


@on("swift4")
@pytest.mark.parametrize("flag", ["--dataloader_drop_last", "--group_by_length"])
def test_flags_under_which_another_batch_takes_other_rows(device, where, flag):
    """Mismatch o."""
    assert_the_typed_batch_stays(device, device.sft("late.jsonl", 10, 1, *FAST, flag, "true"))


def assert_the_typed_batch_stays(device, command):
    assert starts(succeeded(device.guarded(*command))) == 1
    assert_same_training(device.folder, device.unlimited(command))
    assert_the_recipe_splits(device, command)
    device.alone()
    assert_same_training(device.folder, device.unlimited(command))


@everywhere
def test_a_plain_mean(device, where):
    command, env = device.script("late.jsonl", 12, 1, *FAST), {"LOSS": "plain_mean"}
    losses = pytest.approx(result_of((device.unlimited(command, env) / "stdout").read_text())["losses"], abs=1e-4)
    result = succeeded(device.guarded(*command, env=env))
    assert starts(result) == 1
    assert result_of(result.stdout)["losses"] == losses
    assert_the_recipe_splits(device, command)
    assert result_of(device.alone(env).stdout)["losses"] == losses


@on("swift4")
def test_a_recipe_that_splits_is_replayed_and_exported(device, where):
    command, env = device.script("late.jsonl", 12, 1, *FAST), {"LOSS": "plain_mean"}
    losses = pytest.approx(result_of((device.unlimited(command, env) / "stdout").read_text())["losses"], abs=1e-4)
    succeeded(device.guarded("--no-rehearse", *command, env=env))
    succeeded(device.swiftguard("export", "r.yaml", "--output", "train.sh"))
    assert result_of(succeeded(device.run(["bash", "train.sh"], env)).stdout)["losses"] == losses
    replayed = succeeded(device.swiftguard("replay", "r.yaml", env=env))
    assert result_of(replayed.stdout)["losses"] == losses
    assert "warning" not in replayed.stderr


@everywhere
@pytest.mark.parametrize("options", [[], ["--no-rehearse"]], ids=str)
def test_a_loss_that_ties_the_rows_of_a_batch_is_not_split(device, where, options):
    result = device.guarded(*NO_CHUNKS, *options, *device.script("late.jsonl", 12, 1), env={"LOSS": "in_batch"})
    assert result.returncode == 123
    assert "batch_size was left alone: the check found that its loss depends on which rows share" in result.stderr
    assert "is done again in" not in result.stderr


@on("swift4")
def test_such_a_loss_gets_a_saver_that_keeps_its_batch_whole(device, where):
    command, env = device.script("late.jsonl", 12, 1, *FAST), {"LOSS": "in_batch"}
    losses = result_of((device.unlimited(command, env) / "stdout").read_text())["losses"]
    assert result_of(succeeded(device.guarded(*command, env=env)).stdout)["losses"] == pytest.approx(losses, abs=1e-4)
    assert changed(device.recipe()) == {"chunked_loss": True}


@on("swift4")
def test_a_scripts_own_timers_do_not_keep_its_batch_whole(device, where):
    command, env = device.script("late.jsonl", 12, 1, *FAST), {"LOSS": "timed"}
    losses = result_of((device.unlimited(command, env) / "stdout").read_text())["losses"]
    result = succeeded(device.guarded(*NO_CHUNKS, *command, env=env))
    assert result_of(result.stdout)["losses"] == pytest.approx(losses, abs=1e-4)
    assert "batch_size" in changed(device.recipe())


@on("swift4")
@pytest.mark.parametrize(
    ("env", "options", "knobs"),
    [
        ({}, [], {"batch_size"}),
        ({"CLASS_WEIGHT": "9"}, ["--keep", "packing"], {"checkpointing"}),
        (
            {"CLASS_WEIGHT": "9"},
            [],
            set(),
        ),  # pieces are refused in mid-run, and packing alone fits
    ],
    ids=["plain", "weighted", "weighted and packed"],
)
def test_a_classifier_is_split_unless_its_classes_are_weighted(device, where, env, options, knobs):
    command = ["python", "classifier.py", *device.script("late.jsonl", 12, 1, "--model_name_or_path", "layered")[2:]]
    losses = result_of((device.unlimited(command, env) / "stdout").read_text())["losses"]
    result = succeeded(device.guarded(*options, *command, env=env))
    assert result_of(result.stdout)["losses"] == pytest.approx(losses, abs=1e-4)
    assert changed(device.recipe()).keys() - {"grad_accum"} == knobs
    assert result_of(device.alone(env).stdout)["losses"] == pytest.approx(losses, abs=1e-4)


@on("swift4")
@pytest.mark.parametrize("options", [[], ["--no-rehearse"]], ids=str)
def test_without_the_guard_a_plain_mean_is_not_split_by_flags(device, where, options):
    result = device.guarded(
        "--no-step-guard", *options, *device.script("late.jsonl", 12, 1), env={"LOSS": "plain_mean"}
    )
    assert result.returncode == 123
    assert "batch_size was left alone" in result.stderr


@on("swift4", "swift3")
def test_a_resume_in_the_second_epoch_takes_the_right_rows(device, where):
    """Mismatch h."""
    command = device.sft("even.jsonl", 12, 1, *FAST, "--num_train_epochs", "2", "--save_steps", "6")
    neighbour = ["--external_plugins", "take_memory.py"]
    result = device.guarded("--no-step-guard", "--no-rehearse", *command, *neighbour, env={"TAKE": "7:forward"})
    assert "resuming from step 6" in succeeded(result).stderr
    assert_same_training(device.folder, device.unlimited(command))


@on("swift4", "swift3")
def test_checkpointing_that_was_rehearsed_runs_in_the_recipe_under_ddp(device, where):
    """Mismatch e: no input gradients, and a weight that is never used."""
    script = device.script("long-4000.jsonl", 1, 2, "--model_name_or_path", "deep")
    launcher = f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {two_ranks()['MASTER_PORT']}".split()
    env = {"PARTLY_FROZEN": "1"}
    device.room_mib = 330
    result = succeeded(device.guarded(*NO_CHUNKS, *launcher, *script[1:], "--ddp_backend", "gloo", env=env))
    assert changed(device.recipe()) == {"checkpointing": True}
    assert {trial["kind"] for trial in device.recipe()["trials"]} == {"rehearsal"}
    assert result_of(device.alone(env).stdout)["losses"] == pytest.approx(result_of(result.stdout)["losses"], abs=1e-4)
