"""ms-swift hands the model options of its own, any of which could keep attention from the kernel."""

import json
import random

import pytest

from examples.tiny import build, rig
from swiftguard.emulator import Card
from swiftguard.runtime.shared.plan import Budget, Plan
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from tests.emulator.workspace import TINY, EmulatedWorkspace
from tests.packing.conftest import SCRIPTS, with_the_source, write_side_files


@pytest.mark.extended
@pytest.mark.trainer(env="vision")
def test_a_recipe_gives_the_kernel_the_rows_of_a_whole_step(tmp_path):
    workspace = EmulatedWorkspace(tmp_path, Card(8192), shapes=False)
    rng = random.Random(0)
    build.save_rows(tmp_path / "few.jsonl", [build.chat(rng, 3, rng.randint(3, 20)) for _ in range(6)])
    write_side_files(RecipePlan(Plan(budget=Budget(rows=6), packing=True)), tmp_path / "plan")
    argv = [*TINY, "--dataset", "few.jsonl", *rig.batch(2, 3), "--torch_dtype", "bfloat16"]
    argv += ["--external_plugins", SCRIPTS / "kernel_calls.py"]

    rig.succeeded(workspace.plain(*argv, env=with_the_source(workspace.env, tmp_path / "plan")))

    assert len(json.loads((tmp_path / "kernels.jsonl").read_text().splitlines()[-1])) == 6
