"""TRL, LLaMA-Factory and Axolotl by their own commands, each from a folder that is layered over `swift4`."""

import json
import os
import re
import shlex
from dataclasses import replace

import pytest
import yaml

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from swiftguard import frameworks
from swiftguard.core import Command
from swiftguard.frameworks.trl.launching import PRESETS
from tests.conftest import Trainer
from tests.real.checks import OOM, changed, launches

pytestmark = [pytest.mark.extended, pytest.mark.trainer(env="swift4")]

QUIET = {"DO_NOT_TRACK": "1", "AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
SHARED = {"output_dir": "out", "logging_steps": 1, "learning_rate": 0.001, "lora_dropout": 0.0, "bf16": False}
TRAINER = {
    **SHARED,
    "model_name_or_path": "./tiny",
    "per_device_train_batch_size": 12,
    "num_train_epochs": 1,
    "use_cpu": True,
    "report_to": "none",
}
# Unshuffled, the long row is in step 10 of 12.
CONFIGS = {
    "trl": {**TRAINER, "dataset_name": "data", "train_sampling_strategy": "sequential", "shuffle_dataset": False},
    "llamafactory": {
        **TRAINER,
        "do_train": True,
        "dataset": "rows",
        "template": "empty",
        "disable_shuffling": True,
        "finetuning_type": "lora",
    },
    "axolotl": {
        **SHARED,
        "base_model": "./tiny",
        "datasets": [{"path": "data/train.jsonl", "ds_type": "json", "type": "completion", "field": "completion"}],
        "shuffle_merged_datasets": False,
        "curriculum_sampling": True,
        "micro_batch_size": 12,
        "sequence_len": 1024,
        "num_epochs": 1,
        "optimizer": "adamw_torch",
        "fp16": False,
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
    },
}
COMMANDS = {
    "trl": "trl sft --config c.yaml",
    "llamafactory": "llamafactory-cli train c.yaml",
    "axolotl": "axolotl train c.yaml --launcher python",
}
NAMES = {"trl": "trl", "llamafactory": "llama-factory", "axolotl": "axolotl"}
LIMITS = {"trl": 2600, "llamafactory": 2600, "axolotl": 3200}


def laid_out(folder, name, **more):
    trainer, layer = Trainer(folder, "swift4"), rig.ENVS / name
    assert layer.is_dir(), f"run `make {layer}/lock.txt`"
    trainer.env |= QUIET | {"PYTHONPATH": str(layer), "PATH": f"{layer}/bin{os.pathsep}{trainer.env['PATH']}"}
    trainer.env["HF_HOME"] = str(folder / "hf")
    turns = ([turn["content"] for turn in row["messages"]] for row in build.with_long_row(144, 112, 480))
    (folder / "data").mkdir()
    build.save_rows(folder / "data/train.jsonl", [{"prompt": f"{ask} ", "completion": answer} for ask, answer in turns])
    if name == "llamafactory":
        rows = {"file_name": "train.jsonl", "columns": {"prompt": "prompt", "query": None, "response": "completion"}}
        (folder / "data/dataset_info.json").write_text(json.dumps({"rows": rows}))
    (folder / "c.yaml").write_text(yaml.safe_dump(CONFIGS[name] | more, sort_keys=False))
    return trainer


def losses(folder):
    state = json.loads((folder / "out/checkpoint-12/trainer_state.json").read_text())
    return {entry["step"]: entry["loss"] for entry in state["log_history"] if "loss" in entry}


@pytest.fixture
def unlimited(name, once):
    def train(folder):
        succeeded(laid_out(folder, name).plain(*COMMANDS[name].split()))

    found = losses(once(["program", name], train))
    assert list(found) == list(range(1, 13))
    return pytest.approx(found, abs=1e-4)


def guarded(trainer, name, *options):
    limit = f"{LIMITS[name]}MiB"
    return succeeded(trainer.guarded("--memory-limit", limit, "--recipe", "r.yaml", *options, *COMMANDS[name].split()))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_late_oom_is_averted_in_one_launch_and_the_exported_config_finishes_alone(tmp_path, name, unlimited):
    trainer = laid_out(tmp_path, name)
    typed = (tmp_path / "c.yaml").read_text()
    alone = trainer.plain(*COMMANDS[name].split(), limit_mib=LIMITS[name])
    assert (alone.returncode != 0, OOM in alone.stderr, " 9/12 " in alone.stderr) == (True, True, True), alone.stderr

    result = guarded(trainer, name)
    assert "launch 2" not in result.stderr
    assert losses(tmp_path) == unlimited
    recipe = trainer.recipe()
    assert (recipe["framework"], recipe["trainer"]) == ("hf-trainer", NAMES[name])
    assert set(changed(recipe)) == {"batch_size", "grad_accum"}
    assert recipe["guard"] == {"steps_split": 12 if name == "llamafactory" else 1, "steps_redone": 0}
    assert (tmp_path / "c.yaml").read_text() == typed
    number, line = next(pair for pair in enumerate(typed.splitlines(), 1) if pair[1].endswith("batch_size: 12"))
    edit = f"line {number}: {line.removesuffix('12')}{recipe['settings']['batch_size']}\n"
    by_flags = name == "llamafactory"  # TRL logs a mean for each micro-batch, and Axolotl accumulates otherwise
    assert (edit in result.stderr) == by_flags
    assert ("files" in recipe) == by_flags

    (tmp_path / "out").rename(tmp_path / "guarded")
    exported = succeeded(trainer.guarded("export", "--as", "config", "--output", "fits.yaml", "r.yaml"))
    line = exported.stderr.partition("run it with: ")[2].splitlines()[0]
    assert str(tmp_path / "fits.yaml") in shlex.split(line)
    succeeded(trainer.plain("sh", "-c", line, limit_mib=LIMITS[name]))
    assert losses(tmp_path) == unlimited


@pytest.mark.parametrize("name", COMMANDS)
def test_an_oom_that_no_rehearsal_foresaw_is_redone_in_its_step(tmp_path, name, unlimited):
    trainer = laid_out(tmp_path, name)
    assert "launch 2" not in guarded(trainer, name, "--no-rehearse").stderr
    assert trainer.recipe()["guard"]["steps_redone"] == 1
    assert losses(tmp_path) == unlimited


def test_without_the_guard_trls_batch_stays(tmp_path):
    options = ["--memory-limit", f"{LIMITS['trl']}MiB", "--no-step-guard"]
    result = laid_out(tmp_path, "trl").guarded(*options, *COMMANDS["trl"].split())
    assert result.returncode == 123
    assert "the trainer's own smaller batch would give another gradient or other numbers" in result.stderr


@pytest.mark.parametrize(("name", "weights_only"), [("llamafactory", False), ("llamafactory", True)])
def test_without_the_guard_it_resumes_only_from_a_whole_checkpoint(tmp_path, name, weights_only, unlimited):
    trainer = laid_out(tmp_path, name, save_steps=4, save_only_model=weights_only)
    result = guarded(trainer, name, "--no-rehearse", "--no-step-guard")
    assert launches(trainer.recipe())[0] == ("real", "host_oom")
    assert ("checkpoint-8" in result.stderr.partition("launch 2")[2].partition("finished:")[0]) or weights_only
    assert losses(tmp_path) == unlimited


def test_the_presets_are_trls_own():
    files = {
        path.stem: yaml.safe_load(path.read_text()) for path in (rig.ENVS / "trl/trl").glob("accelerate_configs/*")
    }
    assert files.keys() == PRESETS.keys()
    for name, preset in PRESETS.items():
        for key, value in preset.items():
            assert value.items() <= files[name][key].items() if isinstance(value, dict) else value == files[name][key]


def test_the_least_memory_that_is_named_for_trl_is_enough(tmp_path):
    trainer = laid_out(tmp_path, "trl", per_device_train_batch_size=1)
    search = ["search", "--keep", "max_length", "--headroom", "0", "--memory-limit"]
    refused = trainer.guarded(*search, "2000MiB", *COMMANDS["trl"].split())
    assert (refused.returncode, "dominated by" in refused.stderr) == (123, True), refused.stderr
    assert re.search(r"logits \d{3} MiB", refused.stderr), "they are made inside TRL's fused head"
    least = re.search(r"the least memory that would fit, losing no data, is ([\d.]+) GiB", refused.stderr)[1]
    succeeded(trainer.guarded(*search, f"{least}GiB", *COMMANDS["trl"].split()))


def test_checkpointing_is_turned_on_by_its_new_name(tmp_path):
    trainer = laid_out(tmp_path, "trl", activation_checkpointing=False, max_steps=1)
    training = frameworks.read(Command(tuple(COMMANDS["trl"].split()), {}, str(tmp_path)), trainer.env, 0)
    command = training.render(replace(training.job.settings, checkpointing=True), tmp_path / "side")
    succeeded(trainer.plain(*command.argv))
    saved = "import torch; print(torch.load('out/training_args.bin', weights_only=False).activation_checkpointing)"
    assert succeeded(trainer.plain("python", "-c", saved)).stdout.endswith("True\n")


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        ("trl", {"packing": True, "max_length": 400}),
        ("llamafactory", {"packing": True, "cutoff_len": 400}),
        ("llamafactory", {"neat_packing": True, "cutoff_len": 400}),
    ],
    ids=["trl", "llamafactory", "llamafactory, neat"],
)
def test_packed_rows_are_checked_and_split(tmp_path, name, packing):
    def train(folder, *guard):
        folder.mkdir()
        trainer = laid_out(folder, name, **packing, num_train_epochs=3)
        result = guarded(trainer, name) if guard else succeeded(trainer.plain(*COMMANDS[name].split()))
        (state,) = folder.glob("out/checkpoint-*/trainer_state.json")
        return trainer, result, [own["loss"] for own in json.loads(state.read_text())["log_history"] if "loss" in own]

    _, _, wanted = train(tmp_path / "unlimited")
    trainer, result, found = train(tmp_path / "guarded", True)
    assert found == pytest.approx(wanted, abs=1e-4)
    assert trainer.recipe()["guard"]["steps_split"] >= 3
    assert trainer.recipe()["checked"]["batch_size"] < 1e-4
    assert "swiftguard: warning" not in result.stderr
