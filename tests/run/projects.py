"""Small projects for the stand-in trainers, whose recipes have side files."""

import shutil

from tests.fakes.machine import HERE, Card

SCRIPT = "from transformers.trainer import Trainer, TrainingArguments\nTrainer(TrainingArguments('a', 12)).train()"
RECORD = "--no-rehearse --recipe r.yaml"


def add_transformers(machine):
    machine.write("transformers/__init__.py", "")
    shutil.copy(HERE / "hf_trainer.py", machine.folder / "transformers/trainer.py")


def with_a_plan(machine, options=RECORD):
    """A script that sets a batch of 12 in its code, and fits with 6."""
    machine.install(Card(5800))
    add_transformers(machine)
    machine.write("train.py", SCRIPT)
    result = machine.guard(f"{options} python train.py")
    assert result.returncode == 0, result.stderr
    shutil.rmtree(machine.folder / "a")
    machine.forget_events()


def batches(machine):
    return [int(launch["flags"]["per_device_train_batch_size"]) for launch in machine.events("launch")]
