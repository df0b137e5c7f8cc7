"""What a released version stored opens whole: every value that it wrote is read back."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from swiftguard.cluster.output import Output
from swiftguard.cluster.plan import Target, read_plan
from swiftguard.report.results import CONCLUSIVE, read_results
from swiftguard.runtime.shared.codec import encode
from swiftguard.store.recipe import read_recipe
from swiftguard.store.runs import StateFolder, read_run

STORED = Path(__file__).parent / "format-1"
RUNS = sorted(str(path.parent.relative_to(STORED)) for path in STORED.rglob("recipe.yaml"))
NIGHTS = pytest.mark.parametrize("night", ["night", "60751de/night"])
# No value has these fields any more. They steered searches that are gone, and no page or recipe showed them.
RETIRED = {"batch_multiple", "eval_batch_multiple", "transient", "overhead", "warms_up"}
RETIRED |= {"reweighs_last_step"}  # now a reason: see its own test


def assert_holds(read, stored):
    """`read` may have keys that were added since."""
    if isinstance(stored, dict):
        is_a_trials_work = "eval_batches" in stored  # whose budget only the timing search had
        for key in stored.keys() - RETIRED - ({"budget"} if is_a_trials_work else set()):
            assert_holds(read[key], stored[key])
    elif isinstance(stored, list):
        for mine, theirs in zip(read, stored, strict=True):
            assert_holds(mine, theirs)
    else:
        assert read == stored


def swiftguard(*words):
    return subprocess.run([sys.executable, "-m", "swiftguard", *words], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    "name", [*(f"{run}/recipe.yaml" for run in RUNS), "night/fits--cpu.yaml", "60751de/night/fits--cpu.yaml"]
)
def test_a_recipe(name):
    stored, recipe = yaml.safe_load((STORED / name).read_text()), read_recipe(STORED / name)
    assert recipe.document == stored
    assert encode(recipe.command) == {
        "argv": stored["command"],
        "env": stored["env"],
        "cwd": stored["workdir"],
        "files": stored.get("files", {}),
    }
    exported = swiftguard("export", STORED / name)
    assert shlex.split(exported.stdout.rpartition("\nexec ")[2].replace("\\\n", ""))[:-1] == [
        re.sub(r".*\.files/", "$files/", word) for word in stored["command"]
    ]
    assert "warning" not in exported.stderr


@pytest.mark.parametrize("run", RUNS)
def test_a_journal(run, tmp_path):
    records = [json.loads(line) for line in (STORED / run / "journal.jsonl").read_text().splitlines()]

    def stored(kind, key):
        return [record[key] for record in records if record["record"] == kind]

    read = read_run(STORED / run)
    assert_holds(encode([read.job, read.policy]), [*stored("start", "job"), *stored("start", "policy")])
    assert [read.started, read.hardware] == [*stored("start", "date"), *stored("start", "hardware")]
    assert_holds(encode(read.outcomes), stored("outcome", "outcome"))
    latest = {launch["launch"]: launch for launch in stored("real", "launch")}  # an entry replaces an earlier one
    assert_holds(encode(read.real_launches), list(latest.values()))
    assert_holds(encode(read.verdict), stored("verdict", "verdict")[-1])
    assert (read.recipe, read.exit_code) == (stored("verdict", "recipe")[-1], 0)
    swiftguard("report", STORED / run, "--output", tmp_path / "page.html")
    assert "batch_size" in (tmp_path / "page.html").read_text()


def test_a_short_last_step_still_keeps_the_typed_batch(tmp_path):
    text = (STORED / "60751de/savers/journal.jsonl").read_text()
    (tmp_path / "journal.jsonl").write_text(text.replace('"reweighs_last_step": false', '"reweighs_last_step": true'))
    assert read_run(STORED / "60751de/savers").verdict.check.why_flags_differ is None
    assert "short last step" in read_run(tmp_path).verdict.check.why_flags_differ
    assert "short last step" in read_run(tmp_path).outcomes[0].check.why_flags_differ


@pytest.mark.parametrize("run", ["rehearsed", "resumed"])
def test_a_remembered_recipe(run, tmp_path):
    (tmp_path / "remembered").mkdir()
    stored = json.loads(Path(shutil.copy(STORED / run / "remembered.json", tmp_path / "remembered/k.json")).read_text())
    assert_holds(encode(StateFolder(tmp_path).recall("k")), [stored["verdict"], stored["typed"], stored["trials"]])


@NIGHTS
def test_a_plan(night):
    plan = read_plan(STORED / night / "plan.yaml")
    assert (plan.output, plan.timeout, len(plan.pairs)) == (STORED / night / "nightly", 300, 6)
    assert {pair.target for pair in plan.pairs} == {Target("cpu", 0, None, 1 << 30), Target("h100", 8, "H100")}
    job = plan.pairs[0].job
    assert (job.name, job.effective_batch, job.command.env) == ("fits", 16, {"USE_HF": "1"})
    assert job.command.argv[:6] == ("./swift", "sft", "--model", "m", "--dataset", "fits.json")


@NIGHTS
def test_a_nights_results_are_the_next_nights_baseline(night, tmp_path):
    folder = Path(shutil.copytree(STORED / night, tmp_path / "night"))
    stored = json.loads((folder / "results.json").read_text())
    assert read_results(folder / "results.json") == stored
    assert {entry["status"] for entry in stored["results"]} > set(CONCLUSIVE)
    swiftguard("report", folder)
    assert "a row has no labels" in (folder / "report.html").read_text()
    Output(folder).close()
    (baseline,) = folder.glob("nights/*/last-night.json")
    assert read_results(baseline)["results"] == stored["results"]
