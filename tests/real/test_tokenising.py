"""How often real ms-swift encodes a row under swiftguard."""

import json
import random
from collections import Counter

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from swiftguard.run.hooks import BOOT_FOLDER
from swiftguard.runtime.shared.protocol import Envelope, Hooks, write
from tests.real.checks import LIMIT, sft

SLOW_AND_COUNTED = """
import time

try:
    from swift.dataset import AddLengthPreprocessor
except ImportError:
    from swift.llm.dataset.utils import AddLengthPreprocessor

usual = AddLengthPreprocessor.preprocess


def preprocess(self, row):
    time.sleep(0.03)
    with open("tokenised.txt", "a") as file:
        file.write("row\\n")
    return usual(self, row)


AddLengthPreprocessor.preprocess = preprocess
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    "version",
    [
        pytest.param("swift4", marks=pytest.mark.trainer(env="swift4")),
        pytest.param("swift3", marks=pytest.mark.trainer(env="swift3")),
    ],
)
def test_the_real_run_reads_what_the_rehearsal_tokenised(trainer, version):
    (trainer.folder / "counting.py").write_text(SLOW_AND_COUNTED)
    command = sft("short.jsonl", 12, 1, "--external_plugins", "counting.py")
    succeeded(trainer.guarded(*LIMIT, *command))
    assert len((trainer.folder / "tokenised.txt").read_text().split()) == 48
    assert len(rig.logged_steps(trainer.folder / "out")) == 4
    assert trainer.recipe()["command"] == command
    assert not list(trainer.folder.glob(".swiftguard/**/tokenised-*"))


LAUNCHES = """
import json, os, time
from datasets import load_dataset

class Encoder:
    def __init__(self, template):
        self.template = template

    def encode(self, row):
        time.sleep(float(os.environ["SECONDS"]))
        return {"encoded in": os.environ["LAUNCH"]}

data = load_dataset("json", data_files="row.jsonl", cache_dir="cache")["train"]

def launch(name, template, seconds):
    os.environ.update(LAUNCH=name, SECONDS=str(seconds))
    print(data.map(Encoder(template).encode, load_from_cache_file=False)[0]["encoded in"])
    time.sleep(0.02)

launch("yesterday", "old", 0)
launch("trial", "new", 1.1)
launch("same", "new", 0)
launch("other-template", "old", 0)
os.utime(next(iter(json.load(open("index"))[1])))
launch("overwritten", "new", 0)
"""


@pytest.mark.trainer(env="swift4")
def test_only_a_file_that_a_trial_wrote_is_read_back(trainer):
    (trainer.folder / "row.jsonl").write_text('{"text": "a"}\n')
    (trainer.folder / "launches.py").write_text(LAUNCHES)
    env = {"PYTHONPATH": BOOT_FOLDER, "SWIFTGUARD_HOOKS": write(Envelope(Hooks(tokenised_index="index")))}
    result = succeeded(trainer.plain("python", "launches.py", env=env))
    assert result.stdout.split() == ["yesterday", "trial", "trial", "other-template", "overwritten"]


COUNTED = """
from swift.template import Template

usual = Template.encode


def encode(self, row, *args, **kwargs):
    with open("encoded.txt", "a") as file:
        file.write(row["messages"][-1]["content"] + "\\n")
    return usual(self, row, *args, **kwargs)


Template.encode = encode
"""


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_of_lazy_data_only_the_rows_that_may_be_heavy_are_encoded(trainer):
    rng = random.Random(0)
    rows = build.short_rows(rng, 1000)
    tool = {"name": "look", "description": build.words(rng, 600), "parameters": {"type": "object"}}
    rows[777]["tools"] = json.dumps([{"type": "function", "function": tool}])
    build.save_rows(trainer.folder / "agent.jsonl", rows)
    (trainer.folder / "counting.py").write_text(COUNTED)
    flags = ["--lazy_tokenize", "true", "--external_plugins", "counting.py"]
    succeeded(trainer.guarded("search", *LIMIT, *sft("agent.jsonl", 1, 2, *flags)))
    encoded = Counter((trainer.folder / "encoded.txt").read_text().splitlines())
    assert rows[777]["messages"][-1]["content"] in encoded, "its length is all in its tools"
    assert len(encoded) < 100
