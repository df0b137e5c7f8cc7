import json
import re
from pathlib import Path

import pytest

from examples.tiny import rig

NOTE_THE_SAVERS = ["--external_plugins", str(Path(__file__).with_name("plugins") / "note_savers.py")]
FAST = ["--learning_rate", "1e-3"]  # so that a wrong gradient shows in the next loss; more would amplify rounding


def on(*names, extended=()):
    """Runs a test in these environments. `vision` is the emulated card. CI leaves out `swift3`, and the `extended`."""
    marks = {name: [pytest.mark.trainer(env=name), *[pytest.mark.extended] * (name in extended)] for name in names}
    return pytest.mark.parametrize("where", [pytest.param(name, marks=own) for name, own in marks.items()])


everywhere = on("swift4", "swift3", "vision", extended=["vision"])  # the card computes at half the speed


def starts(result):
    return len(re.findall(r"swiftguard: launch \d", result.stderr))


def rescues(result):
    return set(re.findall(r"swiftguard: (.*) ran out of memory, and is done again", result.stderr))


def zero_flags(stage):
    buckets = {"reduce_bucket_size": 500_000, "allgather_bucket_size": 500_000}
    batches = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
    )
    config = json.dumps({"zero_optimization": {"stage": stage, **buckets}, "gradient_clipping": "auto", **batches})
    return [
        "--ddp_backend",
        "gloo",
        "--deepspeed",
        config,
        "--bf16",
        "false",
        "--fp16",
        "false",
        "--save_strategy",
        "no",
    ]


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
