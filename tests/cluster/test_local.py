"""Nights on the Ray that swiftguard starts itself."""

import ipaddress
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.cluster.team import is_alive, wait_until
from tests.compatibility.surface import assert_night

pytestmark = pytest.mark.slow
CPU = {"name": "cpu", "gpus": 0, "memory_limit": "1GiB"}
TOKEN, OTHER_TOKEN = "first-t0ken-value", "second-t0ken-value"


def test_no_fault_stops_the_rest_and_no_token_is_stored(team):
    secret = {"words": ["--hub_token", OTHER_TOKEN]}
    jobs = [
        team.job("fits", **secret) | {"env": {"HF_TOKEN": TOKEN}},
        team.job("broken", error="<b>bad row</b>", **secret) | {"env": {"HF_TOKEN": TOKEN}},
        team.job("hangs", waits_for="never"),
        team.job("huge", batch=1, row_mib=4096),
        {"name": "missing", "command": "no-such-program sft"},
    ]
    team.plan(jobs, [CPU, {"name": "h100", "gpus": 64, "accelerator": "H100"}], timeout="12s")

    exit_code, results = team.night()

    assert exit_code == 1
    assert {job: entry["status"] for (job, target), entry in results.items() if target == "cpu"} == {
        "fits": "fits",
        "broken": "error",
        "hangs": "timed_out",
        "huge": "does_not_fit",
        "missing": "error",
    }
    assert {entry["status"] for (_, target), entry in results.items() if target == "h100"} == {"unschedulable"}
    assert "64 × H100" in results["fits", "h100"]["message"]
    assert "bad row" in results["broken", "cpu"]["log_tail"]
    assert [path.name for path in (team.output / "recipes").iterdir()] == ["fits--cpu.yaml"]
    assert_night(team.output, "fits--cpu")
    assert not any(is_alive(start["rank"]) for start in team.events("start", "hangs"))
    (start,) = team.events("start", "fits")
    assert (start["env"]["HF_TOKEN"], start["env"]["HOME"]) == (TOKEN, team.env["HOME"])
    stored = team.said + "".join(path.read_text() for path in team.output.rglob("*") if path.is_file())
    assert TOKEN not in stored
    assert OTHER_TOKEN not in stored


def test_a_search_keeps_to_the_limits_of_its_plan(team):
    jobs = [team.job("kept", row_mib=200), team.job("free", row_mib=200) | {"keep": []}]
    team.plan(jobs, [CPU], keep=["batch_size"])
    _, results = team.night()
    assert results["kept", "cpu"]["status"] == "does_not_fit"
    assert results["free", "cpu"]["settings"]["batch_size"] < 8


def test_from_night_to_night(team):
    def night(version, **behaviours):
        packages = team.folder / f"packages-{version}"
        (packages / f"torch-{version}.dist-info").mkdir(parents=True, exist_ok=True)
        (packages / f"torch-{version}.dist-info/METADATA").write_text(f"Version: {version}\n")
        jobs = [team.job(name, **given) | {"env": {"PYTHONPATH": str(packages)}} for name, given in behaviours.items()]
        team.plan(jobs, [CPU])
        exit_code, results = team.night()
        return exit_code, {job: entry for (job, _), entry in results.items()}

    usual = {"row_mib": 50}
    exit_code, first = night("2.0", longer=usual, heavier=usual, lost=usual, breaks=usual, same=usual)
    assert exit_code == 0
    assert {entry["change"] for entry in first.values()} == {"new"}
    good_recipe = (team.output / "recipes/breaks--cpu.yaml").read_text()

    worse = {"longer": {"row_mib": 200}, "heavier": {"row_mib": 60}, "lost": {"row_mib": 2000}}
    exit_code, second = night("2.1", **worse, breaks={"error": "no such template"}, same=usual)
    assert exit_code == 1
    assert "needs smaller settings: batch_size 8 → 4" in second["longer"]["change"]
    assert "more memory" in second["heavier"]["change"]
    assert "no longer fits" in second["lost"]["change"]
    assert second["same"]["change"] == "versions moved: torch 2.0 → 2.1"
    assert [job for job, entry in second.items() if not entry["regressed"]] == ["same"]
    assert second["breaks"]["recipe"] is None
    assert (team.output / "recipes/breaks--cpu.yaml").read_text() == good_recipe

    exit_code, third = night("2.1", lost=worse["lost"], breaks=usual, same=usual)
    assert exit_code == 0
    assert (third["lost"]["status"], third["same"]["change"]) == ("does_not_fit", None)

    plan = yaml.safe_load((team.folder / "plan.yaml").read_text())
    team.plan(plan["jobs"], [CPU], must_fit=True)
    launches = len(team.events("start", "same"))
    exit_code, rerun = team.night("--only", "lost")
    assert (exit_code, rerun["lost", "cpu"]["regressed"]) == (1, False)
    assert [night["status"] for night in rerun["lost", "cpu"]["history"]] == ["fits", "does_not_fit", "does_not_fit"]
    assert rerun["same", "cpu"] == third["same"] | {"must_fit": True}
    assert len(team.events("start", "same")) == launches
    assert third["same"]["node"] == socket.gethostname()
    assert third["same"]["history"][0]["peak_bytes"] == first["same"]["peak_bytes"]
    assert any(entry["seconds_per_step"] for entry in first.values())


def listening_addresses(network, pids):
    script = "import psutil; [print(c.pid, c.laddr.ip) for c in psutil.net_connections() if c.status == 'LISTEN']"
    lines = subprocess.check_output([*network.prefix, sys.executable, "-c", script], text=True).splitlines()
    owned = (address for pid, address in map(str.split, lines) if pid in map(str, pids))
    return [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in owned]


def test_it_stays_on_loopback_and_a_killed_driver_leaves_nothing(team, network):
    team.plan([team.job("slow", waits_for="go")], [CPU])
    driver = team.start()
    (start,) = wait_until(lambda: team.events("start"))
    processes = psutil.Process(driver.pid).children(recursive=True)
    listening = listening_addresses(network, [driver.pid, *(process.pid for process in processes)])
    second = team.start()
    assert "another night is running" in second.communicate()[1]
    assert second.returncode == 125

    home = Path(processes[0].environ()["HOME"])
    driver.kill()

    wait_until(lambda: not is_alive(start["rank"]))
    assert listening
    assert all(address.is_loopback for address in listening)
    (team.folder / "go").touch()
    exit_code, results = team.night()
    assert (exit_code, results["slow", "cpu"]["status"]) == (0, "fits")
    # Ray's agents only poll for the death of their raylet.
    wait_until(lambda: not any(is_alive(process.pid) for process in processes), seconds=90)
    assert (home.exists(), list(team.output.rglob("scratch-*"))) == (False, [])
    if network.is_isolated:
        assert network.attempts_to_leave() == 0


def test_the_training_command_of_a_script_is_moved_onto_the_target(team):
    line = " ".join(team.job("data", row_mib=200)["command"])
    (team.folder / "plain.sh").write_text(f"echo preparing\n{line}\n")
    (team.folder / "greedy.sh").write_text(f"export NPROC_PER_NODE=2\nCUDA_VISIBLE_DEVICES=0,1 {line}\n")
    (team.folder / "broken.sh").write_text(f"{line} --deepspeed torn.json\n")
    (team.folder / "torn.json").write_text("{")
    team.plan([{"name": name, "command": f"bash {name}.sh"} for name in ("plain", "greedy", "broken")], [CPU])

    _, results = team.night()

    for name, effective_batch in (("plain", 8), ("greedy", 16)):
        recipe = yaml.safe_load((team.output / f"recipes/{name}--cpu.yaml").read_text())
        assert (recipe["settings"]["batch_size"], recipe["world_size"]) == (4, 1)
        assert recipe["effective_batch"] == effective_batch
    assert {start["env"]["CUDA_VISIBLE_DEVICES"] for start in team.events("start")} == {""}
    assert results["broken", "cpu"]["status"] == "error"
    assert "torn.json" in results["broken", "cpu"]["message"]
