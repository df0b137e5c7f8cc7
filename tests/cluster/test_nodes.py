"""Nights on a cluster of several nodes, whose GPUs are only declared."""

import itertools
import json
from pathlib import Path

import psutil
import pytest
import yaml

from tests.cluster.team import is_alive, wait_until

pytestmark = pytest.mark.slow
A100 = {"name": "a100", "gpus": 1, "accelerator": "A100"}


def add_gpus(network, name, count, kind):
    network.add_node(name, num_gpus=count, resources={f"accelerator_type:{kind}": 1})


@pytest.fixture(autouse=True)
def head(network):
    network.add_node("head", num_cpus=1)


def test_each_search_holds_its_targets_gpus_alone(team, network):
    add_gpus(network, "big", 2, "A100")
    add_gpus(network, "small", 1, "L4")
    (team.folder / "sft.yaml").write_text("ENV:\n  CUDA_VISIBLE_DEVICES: '7'\nlearning_rate: 0.001\n")
    jobs = [team.job(name, waits_for="go", seconds=1) for name in ("first", "second", "odd")]
    jobs[0]["env"] = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "NPROC_PER_NODE": "4"}
    jobs[1]["command"].insert(2, "sft.yaml")
    jobs[2]["effective_batch"] = 3
    targets = [A100, {**A100, "name": "a100x2", "gpus": 2}, {"name": "l4", "gpus": 1, "accelerator": "L4"}]
    team.plan(jobs, [*targets, {"name": "l4x2", "gpus": 2, "accelerator": "L4"}])
    driver = team.start("--wait-for-nodes", "1s")
    wait_until(lambda: len(team.events("start")) >= 2)  # side by side: none ends before this
    (team.folder / "go").touch()

    exit_code, results = team.finish(driver)

    assert exit_code == 1
    assert {pair: entry["status"] for pair, entry in results.items() if entry["status"] != "fits"} == {
        **{(job["name"], "l4x2"): "unschedulable" for job in jobs},
        ("odd", "a100x2"): "error",
    }
    assert "cannot be divided among 2 ranks" in results["odd", "a100x2"]["message"]
    ended = {end["pid"]: end["time"] for end in team.events("end")}
    held = {}
    for start in team.events("start"):
        target = start["argv"][start["argv"].index("--output_dir") + 1].rpartition("--")[2].partition("/")[0]
        node, devices = start["env"]["STAND_IN_NODE"], start["env"]["CUDA_VISIBLE_DEVICES"].split(",")
        assert (node, len(devices)) == {"a100": ("big", 1), "a100x2": ("big", 2), "l4": ("small", 1)}[target]
        for device in devices:
            held.setdefault((node, device), []).append((start["time"], ended[start["pid"]]))
    assert held.keys() == {("big", "0"), ("big", "1"), ("small", "0")}
    for spans in held.values():
        assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(sorted(spans)))
    for target, ranks in (("a100", 1), ("a100x2", 2)):
        recipe = yaml.safe_load(Path(results["first", target]["recipe"]).read_text())
        assert (recipe["world_size"], recipe["effective_batch"]) == (ranks, 32)
        assert "CUDA_VISIBLE_DEVICES" not in recipe["env"]
    recipe = yaml.safe_load(Path(results["second", "l4"]["recipe"]).read_text())
    config = Path(recipe["command"][2])
    assert config.parent == team.output / "recipes/second--l4.files"
    assert recipe["files"] == {str(config): config.read_text()}
    assert "CUDA_VISIBLE_DEVICES" not in json.dumps(recipe)


def test_a_search_that_is_lost_with_its_node_runs_again(team, network):
    add_gpus(network, "doomed", 1, "A100")
    team.plan([team.job("job", waits_for="go")], [A100])
    driver = team.start()
    (start,) = wait_until(lambda: team.events("start"))

    network.kill_node("doomed")

    wait_until(lambda: not is_alive(start["pid"]) and not is_alive(start["rank"]))
    (team.folder / "go").touch()
    add_gpus(network, "spare", 1, "A100")
    exit_code, results = team.finish(driver)
    assert (exit_code, results["job", "a100"]["status"]) == (0, "fits")
    assert results["job", "a100"]["attempts"] > 1
    assert [start["env"]["STAND_IN_NODE"] for start in team.events("start")] == ["doomed", "spare"]


def test_a_search_that_is_lost_every_time_is_given_up(team):
    team.plan([team.job("job", waits_for="never")], [{"name": "cpu", "gpus": 0}])
    driver = team.start()
    for attempt in range(3):
        start = wait_until(lambda: team.events("start")[attempt:])[0]  # noqa: B023
        next(parent for parent in psutil.Process(start["pid"]).parents() if parent.name().startswith("ray::")).kill()

    exit_code, results = team.finish(driver)

    assert (exit_code, results["job", "cpu"]["status"], results["job", "cpu"]["attempts"]) == (1, "error", 3)
    wait_until(lambda: not any(is_alive(start["rank"]) for start in team.events("start")))


def test_the_same_command_finishes_the_night_of_a_killed_driver(team, network):
    add_gpus(network, "gpus", 3, "A100")
    team.plan([team.job("one"), team.job("two"), team.job("slow", waits_for="go")], [A100])
    driver = team.start()
    (start,) = wait_until(lambda: team.events("start", "slow"))
    wait_until(lambda: len(list(team.output.glob("recipes/*.yaml"))) == 2)

    driver.kill()

    wait_until(lambda: not is_alive(start["pid"]) and not is_alive(start["rank"]))
    (team.folder / "go").touch()
    exit_code, results = team.night()
    assert exit_code == 0
    assert {job: (entry["status"], entry["change"]) for (job, _), entry in results.items()} == dict.fromkeys(
        ("one", "two", "slow"), ("fits", "new")
    )
    assert sorted(start["job"] for start in team.events("start")) == ["one", "slow", "slow", "two"]


@pytest.mark.extended
def test_a_search_on_two_nodes_is_run_again_when_one_is_lost(team, network):
    for name in ("first", "second"):
        add_gpus(network, name, 2, "A100")
    job = team.job("job", waits_for="go")
    team.plan([job], [{**A100, "gpus": 2, "nodes": 2}])
    driver = team.start()
    wait_until(lambda: len(team.events("start")) == 2)
    network.kill_node(next(e["env"]["STAND_IN_NODE"] for e in team.events("start") if e["env"]["NODE_RANK"] == "1"))
    add_gpus(network, "third", 2, "A100")
    wait_until(lambda: len(team.events("start")) == 4)
    (team.folder / "go").touch()

    exit_code, results = team.finish(driver)

    assert (exit_code, results["job", "a100"]["attempts"]) == (0, 2)
    recipe = yaml.safe_load(Path(results["job", "a100"]["recipe"]).read_text())
    assert (recipe["world_size"], recipe["effective_batch"]) == (4, 8)
    assert len({start["env"]["STAND_IN_NODE"] for start in team.events("start")[2:4]}) == 2
    assert not any(is_alive(start[key]) for start in team.events("start") for key in ("pid", "rank"))
