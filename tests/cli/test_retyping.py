"""The invocation, as the line that accepts a loss repeats it."""

import shlex

import pytest

from swiftguard.cli import commands
from swiftguard.run.request import Result


@pytest.fixture
def retyped(monkeypatch):
    def run(line, **env):
        requests = []
        monkeypatch.setattr("os.environ", env)
        monkeypatch.setattr(commands.entry, "guard", lambda _, request, *__: requests.append(request) or Result(0))
        commands.cli.main(shlex.split(line), standalone_mode=False)
        return requests[0].typed

    return run


@pytest.mark.parametrize(
    ("typed", "repeated"),
    [
        ("--keep offload A=1 swift sft --system 'a b'", "--keep offload A=1 swift sft --system 'a b'"),
        ("run --verbose -- bash train.sh 2", "run --verbose -- bash train.sh 2"),
        ("--max-data-loss 1 --max-data-loss=2 bash t.sh --max-data-loss 3", "bash t.sh --max-data-loss 3"),
    ],
)
def test_the_words_stay_but_for_the_budget(retyped, typed, repeated):
    assert retyped(typed).line == repeated


def test_variables_that_may_have_stood_in_front_are_repeated(retyped):
    env = {"NPROC_PER_NODE": "2", "SWIFTGUARD_MEMORY_LIMIT": "24GiB", "SWIFTGUARD_KEEP": "offload,attention", "B": "1"}
    options = "--memory-limit=24GiB --keep=offload --keep=attention"
    assert retyped("swift sft", **env).line == f"{options} NPROC_PER_NODE=2 swift sft"


def test_secrets_are_left_out_and_named(retyped):
    typed = retyped("HF_TOKEN=first-s3cret swift sft --hub_token second-s3cret --model m")
    assert typed.line == "swift sft --model m"
    assert set(typed.omitted_secrets) == {"HF_TOKEN", "--hub_token"}
