"""A recipe of format 1 still runs its own side files, on a machine that has never seen its folder."""

import shutil
from pathlib import Path

import pytest
import yaml

from examples.tiny import rig
from tests.fakes.machine import Card
from tests.run.projects import SCRIPT, add_transformers

STORED = Path(__file__).parent / "format-1"
RUNS = sorted(str(path.parent.relative_to(STORED)) for path in STORED.rglob("recipe.yaml"))


def copy_recipe(run, folder):
    return yaml.safe_load(Path(shutil.copy(STORED / run / "recipe.yaml", folder / "r.yaml")).read_text())


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_it_replays_and_the_next_recipe_keeps_its_side_files(machine, run):
    stored = copy_recipe(run, machine.folder)
    machine.install(*[Card()] * stored["world_size"])
    machine.workload(weights=10, row=1)
    add_transformers(machine)
    machine.write("train.py", SCRIPT)

    result = machine.guard("replay --recipe next.yaml r.yaml")

    assert result.returncode == 0, result.stderr
    assert "`settings`" not in result.stderr
    batch = stored["original" if run.endswith("pieces") else "settings"]["batch_size"]
    assert machine.events("launch")[-1]["flags"]["per_device_train_batch_size"] == str(batch)
    following = machine.recipe("next.yaml")
    assert list(following.get("files", {}).values()) == list(stored.get("files", {}).values())
    assert all(Path(name).is_relative_to(machine.folder / "next.files") for name in following.get("files", {}))
    assert following["settings"].items() >= {name: own for name, own in stored["settings"].items() if own}.items()
    hooks = [name for name in stored.get("files", {}) if name.endswith("sitecustomize.py")]
    assert len(list(machine.folder.glob("r.files/*/__pycache__/sitecustomize.*"))) == len(hooks), "Python has run them"


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
@pytest.mark.parametrize(("run", "steps"), [("60751de/savers", 7), ("60751de/pieces", 10)])
def test_its_own_code_still_makes_it_fit(trainer, run, steps):
    copy_recipe(run, trainer.folder)
    result = rig.succeeded(trainer.guarded("replay", "--memory-limit", "2600MiB", "--no-step-guard", "r.yaml"))
    assert "launch 2" not in result.stderr
    assert len(rig.logged_steps(trainer.folder / "out")) >= steps
