"""Scripts whose Trainer is in another module, or has no arguments."""

import pytest

LIB = """
from transformers import HfArgumentParser, Trainer, TrainingArguments

def tidy(): ...

def parse():
    return HfArgumentParser(TrainingArguments).parse()

def main():
    Trainer(args=TrainingArguments("out")).train()

class Job:
    def run(self):
        main()

if __name__ == "__main__":
    main()
"""
FLAGS = "--per_device_train_batch_size 4"
ONE = "from transformers import *\nargs = HfArgumentParser(TrainingArguments).parse()\nTrainer(args=args).train()\n"


@pytest.mark.parametrize(
    ("code", "trains"),
    [
        ("from lib import main; main()", True),
        ("from lib import main as go\ngo()", True),
        ("from lib import *\nJob().run()", True),
        ("import lib as other\nother.main()", True),
        ("import importlib\nimportlib.import_module('lib').main()", True),
        ("from pkg import main\nmain()", True),
        ("import pkg.inner\npkg.inner.main()", True),
        ("def go():\n    from pkg import inner\n    inner.main()\ngo()", True),
        ("from lib import tidy\ndef main(): tidy()\nmain()", False),
        ("import lib\nlib.tidy()", False),
        ("from lib import parse\nparse()", False),
        ("import broken, loop", False),
        ("from trl import SFTTrainer\nSFTTrainer('m').train()", True),
        ("from transformers import (\n    Trainer,\n)\nTrainer(model).train()", True),
        ("from transformers import AutoModel\nfrom lightning import Trainer\nTrainer().fit(model)", False),
        ("from ray.rllib import PPOTrainer\nPPOTrainer().train()", False),
    ],
)
def test_a_script_trains_if_the_code_that_it_uses_builds_a_trainer(work, code, trains):
    work.write("lib.py", LIB)
    work.write("pkg/inner.py", LIB)
    work.write("pkg/__init__.py", "from .inner import main")
    work.write("broken.py", "def (")
    work.write("loop.py", "from loop import x\nx()")
    work.write("t.py", code)
    training = work.read("python t.py")
    assert (training is not None) == trains
    assert training is None or training.job.set_in_code


@pytest.mark.parametrize("folder", ["env/lib/python3.11/site-packages", "checkout"])
def test_a_module_of_an_installed_package_is_read(work, folder):
    work.write("env/bin/python", "#!/bin/sh\n").chmod(0o755)
    work.write("env/lib/python3.11/site-packages/mine.pth", str(work.root / "checkout"))
    work.write(f"{folder}/pkg/lib.py", LIB)
    work.write(f"{folder}/pkg/train.py", "from . import lib\nlib.main()")
    assert work.job("python -m pkg.train").set_in_code


@pytest.mark.parametrize(
    ("name", "is_rehearsed"), [("SFTTrainer", True), ("GRPOTrainer", False), ("RLOOTrainer", False)]
)
def test_a_trl_script_without_a_config_is_known_by_its_trainer(work, name, is_rehearsed):
    work.write("t.py", f"from trl import {name}\n{name}('m').train()")
    job = work.job("python t.py")
    assert job.trainer == "trl"
    assert (job.unrehearsable is None) == is_rehearsed


@pytest.mark.parametrize(
    ("code", "by_flags"),
    [
        ("def log(args): print({'gradient_accumulation_steps': args.gradient_accumulation_steps})", True),
        ("def more(args): DPOTrainer(args=args).train()", False),
        ("class Own(Trainer): ...\ndef more(args): Own(args=args).train()", False),
        ("def more(args): setattr(args, 'per_device_train_batch_size', 5)", False),
        ("SECOND = {'gradient_accumulation_steps': 2}", False),
        ("SECOND = dict(per_device_train_batch_size=5)", False),
    ],
)
@pytest.mark.parametrize("statement", ["import other", "importlib.import_module(name)"])
def test_flags_change_the_batch_only_where_they_reach_no_further_trainer(work, statement, code, by_flags):
    work.write("other.py", code)
    work.write("t.py", f"{ONE}{statement}")
    training = work.read(f"python t.py {FLAGS}")
    command = training.render(training.job.settings.with_batch(2), work.side)
    assert (command.argv != training.job.command.argv) == by_flags


def test_under_zero_no_flag_changes_the_batch_of_a_script_with_a_further_trainer(work):
    work.write("t.py", f"{ONE}Trainer(args=args).train()")
    work.write("z.json", {"zero_optimization": {"stage": 2}})
    line = f"torchrun --nproc_per_node 2 t.py {FLAGS}"
    assert "further Trainer" in work.job(f"{line} --deepspeed z.json", gpus=2).why_flags_differ
    assert "further Trainer" in work.job(line, gpus=2).fixed["zero_stage"]
