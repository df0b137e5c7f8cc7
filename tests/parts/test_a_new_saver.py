"""A throwaway saver, in a copy of the source, needs only its class and its row."""

import shutil
import sys
from pathlib import Path

import pytest

from examples.tiny import rig

ROOT = Path(__file__).parents[2]
CLASS = """
class Throwaway(Saver):
    name = "throwaway"

    def patches(self, model):
        yield model.get_input_embeddings(), "forward", self._embed

    def _embed(self, forward, ids):
        self._note_its_use()
        return forward(ids.clone())


"""
IN_THE_TRAINER = """
from tests.guard.plugins.families import adapter_of, examine
assert examine(adapter_of("llama", "lora"), {"throwaway": True}) == {"throwaway": 0}
"""
IN_THE_SUPERVISOR = """
from pathlib import Path
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.side_files.plans import plans_in
from swiftguard.store.recipe import read_recipe
assert {"throwaway": True} in Settings().switches_in_a_step(on_cuda=False)
Path("r.yaml").write_text("{format: 2, command: [a], plan: {savers: {throwaway: 0}}}")
(plan,) = plans_in(read_recipe(Path("r.yaml")).command.files).values()
assert plan.step.switches == ("throwaway",)
"""


@pytest.fixture
def run(tmp_path):
    shutil.copytree(ROOT / "swiftguard", tmp_path / "swiftguard")
    for name, before, addition in (
        ("step/savers.py", "class TiledMlp", CLASS),
        ("shared/plan.py", '    "tiled_mlp": SaverFacts', '    "throwaway": SaverFacts(45),\n'),
    ):
        path = tmp_path / "swiftguard/runtime" / name
        path.write_text(path.read_text().replace(before, addition + before))
    return lambda argv, env: rig.succeeded(rig.run(argv, tmp_path, env | {"PYTHONPATH": f"{tmp_path}:{ROOT}"})).stdout


def test_the_search_the_guard_and_recipes_know_it(run):
    env = rig.offline([])
    explain = [sys.executable, "-m", "swiftguard", "explain"]
    command = ["swift", "sft", "--model", "m", "--dataset", "d"]
    run([sys.executable, "-c", IN_THE_SUPERVISOR], env)
    assert run([*explain, *command], env) != run([*explain, "--keep", "throwaway", *command], env)


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_it_is_checked_and_runs(run, trainer_name):
    run(["python", "-c", IN_THE_TRAINER], rig.environment(trainer_name))
