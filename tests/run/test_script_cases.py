"""`explain --run-script` on the scripts of tests/cases/scripts."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.fakes.machine import build_environment

CASES = Path(__file__).parent.parent / "cases" / "scripts"
EXPECTED = json.loads((CASES / "expected.json").read_text())
TEXTS = json.loads((CASES / "expected-text.json").read_text())
VERSIONS = {"swift2": "2.6.1", "swift3": "3.12.0", "swift4": "4.6.0"}


@functools.cache
def environment(root, version):
    return build_environment(root / f"swift-{version}", ms_swift=version)


@pytest.mark.slow
@pytest.mark.parametrize("installed", [True, False], ids=["installed", "bare"])
@pytest.mark.parametrize("case", EXPECTED)
def test_case(machine, tmp_path_factory, case, installed):
    shutil.copytree(CASES / case, machine.folder, dirs_exist_ok=True)
    machine.remove_driver()
    machine.env["PATH"] = "/usr/bin:/bin"
    if installed:
        prefix = environment(tmp_path_factory.getbasetemp(), VERSIONS.get(case[:6], "4.6.0"))
        machine.env["PATH"] = f"{prefix}/bin:/usr/bin:/bin"
    result = machine.guard("explain --json --run-script bash train.sh")
    if case.endswith("crlf"):
        assert (result.returncode, "CRLF" in result.stderr) == (125, True)
        machine.write("train.sh", (machine.folder / "train.sh").read_text())
        result = machine.guard("explain --json --run-script bash train.sh")
    explanation = json.loads(result.stdout)
    assert {key: explanation[key] for key in EXPECTED[case]} == EXPECTED[case]
    if case in TEXTS:
        assert re.search(TEXTS[case]["must_match"], "\n".join(explanation["warnings"]))
    assert not machine.events("launch")
    assert not machine.processes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "training", "shared"),
    [
        ("CUDA_VISIBLE_DEVICES=$CARD swift rollout", "CUDA_VISIBLE_DEVICES=0,1 NPROC_PER_NODE=2 swift rlhf", []),
        ("CUDA_VISIBLE_DEVICES=$CARD swift rollout", "NPROC_PER_NODE=3 swift rlhf", ["2"]),
        ("trl vllm-serve --tensor-parallel-size 2", "CUDA_VISIBLE_DEVICES=1,2 trl grpo --num_processes 2", ["1"]),
        ("CUDA_VISIBLE_DEVICES=$CARD swift deploy", "CUDA_VISIBLE_DEVICES=2 swift rlhf", ["2"]),
    ],
    ids=["apart", "unselected", "wide", "teacher"],
)
def test_a_rollout_server_on_a_card_of_the_training(machine, server, training, shared):
    machine.remove_driver()
    machine.env["PATH"] = "/usr/bin:/bin"
    machine.write("train.sh", f"CARD=2\n{server} --model m\n{training} --model m\n")
    warnings = json.loads(machine.guard("explain --json --run-script bash train.sh").stdout)["warnings"]
    assert re.findall(r"both use GPU (\d)", "\n".join(warnings)) == shared
