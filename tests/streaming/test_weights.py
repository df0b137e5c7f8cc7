"""The cases of `scripts/weights.py`, in one process on the emulated card."""

import json
import re
from pathlib import Path

import pytest

from examples.tiny import rig
from swiftguard.emulator import Card
from tests.emulator.workspace import EmulatedWorkspace

SCRIPTS = Path(__file__).with_name("scripts")
ROOT = SCRIPTS.parents[2]
BITSANDBYTES = rig.ENVS / "bitsandbytes"


@pytest.mark.trainer(env="vision")
@pytest.mark.parametrize("case", re.findall(r"(?m)^def (case_\w+)", (SCRIPTS / "weights.py").read_text()))
def test_it_holds(case, once):
    def run(folder):
        argv = ["python", "-X", "faulthandler", ROOT / "tests/parts/scripts/run_cases.py", "weights"]
        result = EmulatedWorkspace(folder, Card(8192), shapes=False).plain(
            *argv, env={"PYTHONPATH": f"{ROOT}:{SCRIPTS}:{BITSANDBYTES}"}
        )
        (folder / "result.json").write_text(json.dumps([result.returncode, result.stdout, result.stderr]))

    code, output, errors = json.loads((once(["streamed weights"], run) / "result.json").read_text())
    assert code == 0, errors[-6000:]
    failure = json.loads(output.splitlines()[-1])[f"weights.{case}"]
    assert not failure, failure
