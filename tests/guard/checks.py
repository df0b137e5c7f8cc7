import json
import re
from pathlib import Path

import pytest

from examples.tiny import rig

NOTE_THE_SAVERS = ["--external_plugins", str(Path(__file__).with_name("plugins") / "note_savers.py")]


def on(*names, always=()):
    """Runs a test in these environments. `vision` is the emulated card. CI runs it only in those named `always`."""
    marks = {name: [pytest.mark.trainer(env=name), *[pytest.mark.extended] * (name not in always)] for name in names}
    return pytest.mark.parametrize("where", [pytest.param(name, marks=own) for name, own in marks.items()])


everywhere = on("swift4", "swift3", "vision")
everywhere_and_in_ci = on("swift4", "swift3", "vision", always=["swift4"])


def starts(result):
    return len(re.findall(r"swiftguard: launch \d", result.stderr))


def result_of(stdout):
    """What plugins/own_losses.py printed."""
    return json.loads(re.search(r"result (\{.*\})", stdout)[1])


def savers_used(result):
    """By the tokens of the batch, in a recipe that ran with NOTE_THE_SAVERS."""
    return dict(map(json.loads, re.findall(r"used (\[.*\])", result.stdout)))


def logged(folder, *names):
    """Every entry of ms-swift's log that has these values."""
    logs = sorted(folder.glob("out/*/logging.jsonl"))
    entries = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    return [tuple(float(entry[name]) for name in names) for entry in entries if entry.keys() >= set(names)]


def assert_same_training(folder, unlimited, tolerance=1e-4, rounding=0):
    """Every step once, with the loss and the gradient's norm of the unlimited run. `rounding` is the gradient's."""
    steps, expected = (rig.logged_steps(each / "out") for each in (folder, unlimited))
    assert [step for step, _ in steps] == [step for step, _ in expected] != []
    for names in (["loss"], ["grad_norm"], ["eval_loss"]):
        found, wanted = ([value for (value,) in logged(each, *names)] for each in (folder, unlimited))
        assert found == pytest.approx(wanted, abs=tolerance, rel=rounding * (names == ["grad_norm"])), names
