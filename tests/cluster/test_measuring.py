"""One search of a night, from its plan to its result, with no Ray."""

import os

import pytest

from swiftguard.cluster.measuring import measure
from swiftguard.cluster.output import Output
from swiftguard.cluster.plan import read_plan
from swiftguard.report import results
from tests.cluster.team import Team


@pytest.mark.slow
@pytest.mark.parametrize("is_a_script", [False, True])
def test_a_cpu_target_says_that_it_measured_without_deepspeed(tmp_path, is_a_script):
    team = Team(tmp_path)
    job = team.job("job", batch=1, words=["--deepspeed", "zero2"])
    if is_a_script:
        (tmp_path / "train.sh").write_text(" ".join(job["command"]).removeprefix("./"))
        job["command"] = ["bash", "train.sh"]
    team.plan([job], [{"name": "cpu", "gpus": 0, "memory_limit": "1GiB"}])
    output = Output(team.output)
    search = output.search_of(read_plan(tmp_path / "plan.yaml").pairs[0], 60)
    finding = measure(search, {"PATH": f"{tmp_path}:{os.defpath}", "CUDA_VISIBLE_DEVICES": ""})
    entry = output.publish(search, finding, 1)
    output.close()
    assert entry["left_out"] == ["DeepSpeed"]
    assert results.settings_of(entry) == "without DeepSpeed"
