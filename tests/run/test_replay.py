"""A recipe in another environment than the one it was measured in, and one that was edited."""

from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from swiftguard.core import Command
from swiftguard.frameworks import read
from swiftguard.run.replay import edits_without_effect
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.store.recipe import Recipe, read_recipe
from tests.fakes.machine import Card

FLAGS = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2"
SFT = f"swift sft --model m {FLAGS}"
RECORD = "--no-rehearse --recipe r.yaml"
PLACE = {"CUDA_VISIBLE_DEVICES": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29511", "NODE_RANK": "0"}


def record(machine, command, **env):
    result = machine.guard(f"{RECORD} {command}", env=env)
    assert result.returncode == 0, result.stderr
    machine.forget_events()
    return machine.recipe()


def rows_per_step(machine):
    return {step["rows"] for step in machine.events("step")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "kept"),
    [(SFT, {}), (f"MASTER_PORT=29511 {SFT}", {"MASTER_PORT": "29511"}), ("sh t.sh", {"CUDA_VISIBLE_DEVICES": "0"})],
)
def test_devices_and_ports_are_kept_only_where_they_were_typed(machine, command, kept):
    machine.install(Card(), Card())
    machine.write("t.sh", f"export CUDA_VISIBLE_DEVICES=0\n{SFT}\n")
    assert record(machine, command, **PLACE, MAX_PIXELS="9")["env"] == {"MAX_PIXELS": "9", **kept}


def test_a_replay_takes_the_exported_device_but_no_other_ranks_or_pixels(machine):
    machine.install(Card(), Card())
    record(machine, SFT, CUDA_VISIBLE_DEVICES="0")
    machine.install(Card(100), Card())
    result = machine.guard("replay r.yaml", env={"CUDA_VISIBLE_DEVICES": "1", "NPROC_PER_NODE": "4", "MAX_PIXELS": "9"})
    assert (result.returncode, rows_per_step(machine), machine.events("launch")[0]["pixels"]) == (0, {8}, None)
    assert "NPROC_PER_NODE=4 is not used" in result.stderr
    assert "`settings`" not in result.stderr


def test_an_exported_script_takes_no_other_ranks(machine):
    record(machine, SFT)
    machine.guard("export r.yaml --output t.sh")
    assert (machine.plain("./t.sh", env={"NPROC_PER_NODE": "4"}).returncode, rows_per_step(machine)) == (0, {8})


def test_devices_that_would_change_the_effective_batch_are_refused(machine):
    machine.install(Card(), Card())
    machine.write("train.py", "import simulated_trainer  # as with transformers\nsimulated_trainer.script()\n")
    recipe = record(machine, f"python train.py {FLAGS}", CUDA_VISIBLE_DEVICES="0")
    result = machine.guard("replay r.yaml")
    assert (result.returncode, machine.events("launch")) == (125, [])
    assert "effective batch of 8, but here its settings would give 16" in result.stderr
    machine.write("r.yaml", yaml.safe_dump(recipe | {"effective_batch": 16}))
    assert machine.guard("replay r.yaml").returncode == 0


def test_an_edit_without_effect_and_a_missing_secret_are_named(machine):
    recipe = record(machine, f"HF_TOKEN=made-up {SFT} --hub_token made-up")
    recipe["settings"] |= {"batch_size": 2, "max_length": 512}
    recipe["files"] = {str(machine.write("side.json", "{}")): '{"edited": 1}'}
    machine.write("r.yaml", yaml.safe_dump(recipe))
    replayed = machine.guard("replay r.yaml", env={"HF_TOKEN": "made-up"})
    assert (replayed.returncode, rows_per_step(machine)) == (0, {8})
    assert "runs without them: --hub_token\n" in replayed.stderr
    for said in (replayed.stderr, machine.guard("export r.yaml").stderr):
        assert "say batch_size 2, but its command gives 4" in said
        assert "say max_length 512" in said
        assert "side.json differs from its text in the recipe" in said


def test_the_settings_of_a_script_are_compared_with_its_side_file(tmp_path):
    (tmp_path / "train.py").write_text("TrainingArguments(per_device_train_batch_size=12)\n")
    fits = Settings(batch_size=6, grad_accum=2)
    training = read(Command(("python", "train.py"), cwd=str(tmp_path)), {}, None)
    command = training.render(fits, tmp_path, original=Settings(batch_size=12))
    document = {"original": asdict(Settings(batch_size=12)), "settings": asdict(fits), "versions": {}}
    assert edits_without_effect(Recipe(command, document)) == []
    document["settings"]["batch_size"] = 3
    (warning,) = edits_without_effect(Recipe(command, document))
    assert "say batch_size 3, but its command gives 6" in warning


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("recipes/*--*.yaml")), ids=lambda path: path.stem
)
def test_a_recipe_that_was_not_edited_gets_no_warning(path):
    assert edits_without_effect(read_recipe(path)) == []
