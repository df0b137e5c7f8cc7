"""Holds each rule of `rollout_rules` against the real trainer, and rescues GRPO that is set in code."""

import json
from pathlib import Path

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.runtime.shared.rollout_rules import RULES
from tests.conftest import Trainer
from tests.real.checks import LIMIT, NO_CHUNKS

pytestmark = pytest.mark.extended

SPLITS = Path(__file__).with_name("splits.py")
INSTALLED = {  # the environment of each, and a layer over it
    ("ms-swift", (3, 12)): ("swift3", None),
    ("ms-swift", (4, 6)): ("swift4", None),
    ("trl", (0, 24)): ("swift3", None),
    ("trl", (0, 29)): ("swift4", None),
    ("trl", (1, 20)): ("swift4", "trl"),
}
STALE = {"method": "grpo", "loss_type": "dapo", "steps_per_generation": 2, "beta": 0.1}
DIFFERENT = {
    ("ms-swift", (3, 12)): [{"method": "grpo", "loss_type": "dapo"}, {"method": "grpo", "loss_type": "cispo"}],
    ("ms-swift", (4, 6)): [{"method": "grpo", "loss_type": "bnpo"}, {"method": "gkd", "lmbda": 0.0}],
    ("trl", (1, 20)): [
        {"method": "grpo", "loss_type": "bnpo"},
        {"method": "grpo", "top_entropy_quantile": 0.5},
        {"method": "grpo", "entropy_coef": 10.0},
        {"method": "gkd", "lmbda": 1.0},
    ],
}


def listed(package, release):
    for rule in RULES:
        if rule.package == package and rule.oldest <= release <= rule.newest:
            options = {"lmbda": 0.0} if rule.method == "gkd" else {}
            yield from ({"method": rule.method, **({"loss_type": x} if x else options)} for x in rule.losses)
    if release != (3, 12):
        yield STALE


SAME = {trainer: list(listed(*trainer)) for trainer in INSTALLED}


def each(cases):
    return [
        pytest.param(
            trainer,
            case,
            id="{}-{}.{}-".format(trainer[0], *trainer[1]) + "-".join(map(str, case.values())),
            marks=pytest.mark.trainer(env=INSTALLED[trainer][0]),
        )
        for trainer, own in cases.items()
        for case in own
    ]


def compared(once, installed, case):
    """One process trains all the cases of a version, since most of its time goes into starting."""
    environment, layer = INSTALLED[installed]
    cases = [json.dumps(case) for case in (*SAME[installed], *DIFFERENT.get(installed, ()))]
    path = [str(SPLITS.parents[2]), *([str(rig.ENVS / layer)] if layer else [])]

    def train(folder):
        env = {"PYTHONPATH": ":".join(path)}
        succeeded(Trainer(folder, environment).plain("python", SPLITS, installed[0], *cases, env=env))

    return json.loads((once(["splits", installed], train) / "splits.json").read_text())[json.dumps(case)]


@pytest.mark.parametrize(("installed", "case"), each(SAME))
def test_what_is_listed_keeps_the_gradient_and_the_generation_batch(once, installed, case):
    found = compared(once, installed, case)
    assert found["distance"] < 1e-4
    assert found["rewarded"][0] == found["rewarded"][1]
    assert found["generates"]
    assert found["why_batch_stays"] is None


@pytest.mark.parametrize(("installed", "case"), each(DIFFERENT))
def test_what_gives_another_gradient_keeps_its_batch(once, installed, case):
    found = compared(once, installed, case)
    assert found["distance"] > 1e-3
    assert found["why_batch_stays"]


IN_CODE = """
import json, torch, transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

def generate(model, input_ids, **_):  # much faster than sampling them
    return torch.cat([input_ids, torch.randint(100, 2000, (len(input_ids), 300))], 1)

transformers.GenerationMixin.generate = generate

def reward(completions, **_):
    return [float(len(text) % 7) for text in completions]

def main():
    args = GRPOConfig(
        "out", per_device_train_batch_size=8, num_generations=4, max_completion_length=300, max_steps=2, loss_type={!r},
        logging_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no",
    )
    trainer = GRPOTrainer("./tiny", reward, args, Dataset.from_dict({{"prompt": ["count", "to", "ten", "now"]}}))
    trainer.train()
    json.dump([entry["grad_norm"] for entry in trainer.state.log_history[:2]], open("norms.json", "w"))
"""


def write_grpo(trainer, loss):
    (trainer.folder / "lib.py").write_text(IN_CODE.format(loss))
    (trainer.folder / "train.py").write_text("from lib import main; main()")


def taken(trainer, name):
    found = json.loads((trainer.folder / name).read_text())
    (trainer.folder / name).unlink()
    return found


@pytest.mark.trainer(env="swift4")
def test_grpo_that_is_set_in_an_imported_module_is_rescued_with_the_typed_gradient(trainer):
    write_grpo(trainer, "dapo")
    succeeded(trainer.plain("python", "train.py"))
    typed = taken(trainer, "norms.json")
    succeeded(trainer.guarded(*LIMIT, *NO_CHUNKS, "python", "train.py"))
    assert trainer.recipe()["settings"]["batch_size"] < 8
    assert taken(trainer, "norms.json") == pytest.approx(typed, rel=1e-4)


@pytest.mark.trainer(env="swift4")
def test_a_loss_in_code_that_follows_the_micro_batch_keeps_it(trainer):
    write_grpo(trainer, "bnpo")
    assert trainer.guarded(*LIMIT, *NO_CHUNKS, "python", "train.py").returncode == 123
    assert not (trainer.folder / "norms.json").exists()
