"""The cases of `scripts`, on the CPU and on the emulated card. All for one device run in one process."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from examples.tiny import rig
from swiftguard.emulator import Card
from tests.emulator.workspace import EmulatedWorkspace

SCRIPTS = Path(__file__).with_name("scripts")
MODULES = {"swift4": ["each_family", "head", "adapters", "plans"]}
MODULES["vision"] = [*MODULES["swift4"], "card"]
CASES = [
    pytest.param(f"{module}.{name}", marks=[pytest.mark.trainer(env=env), *marks], id=f"{device}-{module}-{name[5:]}")
    for device, env, marks in (("cpu", "swift4", []), ("card", "vision", [pytest.mark.extended]))
    for module in MODULES[env]
    for name in re.findall(r"(?m)^def (case_\w+)", (SCRIPTS / f"{module}.py").read_text())
]


@pytest.mark.parametrize("case", CASES)
def test_it_holds(case, trainer_name, once):
    def run(folder):
        argv = ["python", "-X", "faulthandler", SCRIPTS / "run_cases.py", *MODULES[trainer_name]]
        env = {"PYTHONPATH": f"{SCRIPTS.parents[2]}:{SCRIPTS / 'liger'}"}
        if trainer_name == "vision":
            result = EmulatedWorkspace(folder, Card(8192), shapes=False).plain(*argv, env=env)
        else:
            rig.lay_out(folder)
            result = rig.run(argv, folder, rig.environment(trainer_name) | env)
        (folder / "results.json").write_text(json.dumps(vars(result), default=str))  # a crash too is met only once

    result = SimpleNamespace(**json.loads((once(["parts", trainer_name], run) / "results.json").read_text()))
    failure = json.loads(rig.succeeded(result).stdout.splitlines()[-1])[case]
    assert not failure, failure
