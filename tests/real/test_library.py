"""A program that calls `swiftguard.guard`: alone, under the command, and under a recipe's plan."""

import shutil
from pathlib import Path

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.guard.checks import result_of, starts
from tests.real.checks import LIMIT

pytestmark = [pytest.mark.trainer(env="swift4"), pytest.mark.extended]

LIMIT_MIB = 2600
WITH_SWIFTGUARD = {"PYTHONPATH": str(Path(__file__).parents[2])}
LIBRARY = """
import json
import swiftguard
from train import DataArguments, build_trainer
from transformers import TrainingArguments

def main():
    quiet = {"use_cpu": True, "report_to": "none", "logging_steps": 1, "label_smoothing_factor": 0.1}
    args = TrainingArguments("out", per_device_train_batch_size=12, num_train_epochs=1, learning_rate=1e-3, **quiet)
    trainer = swiftguard.guard(build_trainer(DataArguments("tiny", "late.jsonl"), args))
    trainer.train()
    print("result", json.dumps({"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}))
"""
MS_SWIFT = """
import swiftguard
from swift.pipelines import SwiftSft

class Guarded(SwiftSft):
    def train(self, trainer):
        return super().train(swiftguard.guard(trainer))

Guarded().main()
"""


def losses_of(result):
    return result_of(succeeded(result).stdout)["losses"]


def test_a_trainer_in_an_imported_module_trains_alike_however_it_is_started(trainer):
    shutil.copy(rig.BUILD.with_name("train.py"), trainer.folder)
    (trainer.folder / "lib.py").write_text(LIBRARY)
    (trainer.folder / "run.py").write_text("from lib import main; main()")
    command = ["python", "run.py"]
    unlimited = pytest.approx(losses_of(trainer.plain(*command, env=WITH_SWIFTGUARD)), abs=1e-4)

    alone = trainer.plain(*command, limit_mib=LIMIT_MIB, env=WITH_SWIFTGUARD)
    assert losses_of(alone) == unlimited
    assert "is done again in" in alone.stderr

    supervised = trainer.guarded(*LIMIT, *command, env=WITH_SWIFTGUARD)
    assert losses_of(supervised) == unlimited
    assert starts(supervised) == 1

    path = f"{trainer.recipe()['env']['PYTHONPATH']}:{WITH_SWIFTGUARD['PYTHONPATH']}"
    planned = trainer.plain(*command, limit_mib=LIMIT_MIB, env=trainer.recipe()["env"] | {"PYTHONPATH": path})
    assert losses_of(planned) == unlimited
    assert "swiftguard:" not in planned.stderr


def test_ms_swift_from_python_survives_a_late_oom(trainer, unlimited_steps):
    (trainer.folder / "run.py").write_text(MS_SWIFT)
    result = succeeded(trainer.plain("python", "run.py", *rig.LATE_OOM[2:], limit_mib=LIMIT_MIB, env=WITH_SWIFTGUARD))
    assert "is done again in" in result.stderr
    found = dict(rig.logged_steps(trainer.folder / "out"))
    assert found == pytest.approx(dict(unlimited_steps(rig.LATE_OOM)), abs=1e-4)
