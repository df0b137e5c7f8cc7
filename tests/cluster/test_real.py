"""Nights of real ms-swift."""

import contextlib
import json
from pathlib import Path

import pytest
import yaml

from examples.tiny import rig
from tests.cluster.team import Team

LIMITS_MIB = {"small": 2600, "large": 3600}
CPUS = [{"name": name, "gpus": 0, "memory_limit": f"{limit}MiB"} for name, limit in LIMITS_MIB.items()]


def sft(data, *flags):
    return ["swift", "sft", *rig.TEXT, *rig.IN_ORDER, "--dataset", data, *rig.batch(12, 1), *flags]


@pytest.fixture
def team(trainer, network):
    with contextlib.closing(Team(trainer.folder, network, trainer.env)) as team:
        yield team


def write_rows(folder, longest):
    rows = (folder / "short.jsonl").read_text().splitlines()[:11]
    messages = [{"role": "user", "content": "w100"}, {"role": "assistant", "content": "w101 " * longest}]
    (folder / "rows.jsonl").write_text("\n".join([*rows, json.dumps({"messages": messages})]) + "\n")


@pytest.mark.trainer(env="swift4")
@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_each_pair_gets_its_status_and_each_recipe_runs_alone(trainer, team):
    write_rows(trainer.folder, 480)
    jobs = {"short": sft("short.jsonl"), "long": sft("rows.jsonl"), "broken": sft("short.jsonl", "--no_such_flag", "1")}
    team.plan([{"name": name, "command": argv} for name, argv in jobs.items()], [*CPUS, {"name": "gpu", "gpus": 1}])

    exit_code, results = team.night()

    assert exit_code == 1
    assert {pair: entry["status"] for pair, entry in results.items()} == {
        **{(job, target): "error" if job == "broken" else "fits" for job in jobs for target in LIMITS_MIB},
        **{(job, "gpu"): "unschedulable" for job in jobs},
    }
    batches = {pair: entry["settings"]["batch_size"] for pair, entry in results.items() if entry["recipe"]}
    assert batches["long", "small"] < batches["long", "large"] < batches["short", "small"] == 12
    for job, target in batches:
        recipe = yaml.safe_load(Path(results[job, target]["recipe"]).read_text())
        done = trainer.plain(*recipe["command"], env=recipe["env"], limit_mib=LIMITS_MIB[target])
        assert done.returncode == 0, done.stderr[-3000:]
        assert recipe["effective_batch"] == 12


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_a_longer_row_is_a_regression(trainer, team):
    team.plan([{"name": "job", "command": sft("rows.jsonl")}], CPUS[:1])
    write_rows(trainer.folder, 20)
    exit_code, results = team.night()
    assert (exit_code, results["job", "small"]["change"]) == (0, "new")
    assert results["job", "small"]["tokens_per_second"] > 0
    assert results["job", "small"]["seconds_per_step"] is None

    write_rows(trainer.folder, 480)
    exit_code, results = team.night()

    assert (exit_code, results["job", "small"]["status"]) == (1, "fits")
    assert "needs smaller settings: batch_size 12 →" in results["job", "small"]["change"]
    assert results["job", "small"]["tokens_per_second"] > 0
    assert "1 regression" in (team.output / "report.html").read_text()


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_a_target_of_two_nodes(trainer, team, network):
    for name in ("head", "second"):
        network.add_node(name, num_cpus=1)
    write_rows(trainer.folder, 480)
    programs = {name: trainer.env[name] for name in ("PATH", "HF_HUB_OFFLINE", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")}
    job = {"name": "job", "command": sft("rows.jsonl"), "env": programs}
    team.plan([job], [{**CPUS[0], "name": "two", "nodes": 2}, {**CPUS[0], "name": "three", "nodes": 3}])

    exit_code, results = team.night("--wait-for-nodes", "1s")

    assert (exit_code, results["job", "two"]["status"], results["job", "three"]["status"]) == (
        1,
        "fits",
        "unschedulable",
    )
    recipe = yaml.safe_load(Path(results["job", "two"]["recipe"]).read_text())
    assert (recipe["world_size"], recipe["effective_batch"], recipe["env"]["NNODES"]) == (2, 12, "2")
    assert recipe["settings"]["batch_size"] < 6
    assert not recipe["env"].keys() & {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"}
    (second,) = team.output.glob("nights/*/job--two/node-1/recipe.yaml")
    assert yaml.safe_load(second.read_text())["settings"] == recipe["settings"]
