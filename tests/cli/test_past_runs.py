"""`report RECIPE` and `report --list`."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from swiftguard.cli.commands import report
from swiftguard.core import UserError
from swiftguard.store.recipe import write_recipe
from swiftguard.store.runs import JOURNAL, read_run
from tests.report import samples

STORED = Path(__file__).parent.parent / "compatibility" / "format-1"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(*words):
    return CliRunner().invoke(report, list(map(str, words)), catch_exceptions=False).stdout


def stored(state, *kinds):
    """One run of each kind, in this order."""
    runs = []
    for number, kind in enumerate(kinds):
        runs.append(Path(state, "runs", f"20260102-00000{number}"))
        runs[-1].parent.mkdir(parents=True, exist_ok=True)
        shutil.move(kind(Path("new")), runs[-1])
    return runs


@pytest.mark.parametrize(
    ("state", "recipe", "options"),
    [
        (".swiftguard", "r.yaml", []),
        ("elsewhere", "r.yaml", ["--state-dir", "elsewhere"]),
        ("project/.swiftguard", "project/r.yaml", []),
        ("elsewhere", "elsewhere/runs/20260102-000000/recipe.yaml", []),
        ("out/nights/1/job--card", "out/recipes/job--card.yaml", []),
    ],
)
def test_a_recipe_shows_its_own_run_and_not_the_newest(state, recipe, options):
    own, *_ = stored(state, samples.bisected, samples.rehearsed, samples.hopeless)
    write_recipe(Path(recipe), {**read_run(own).recipe, "command": ["edited"]})
    page = Path(printed(*options, recipe).strip())
    assert page.samefile(own / "report.html")
    assert "It fits with batch 2" in page.read_text()


def test_a_recipe_of_a_released_version():
    shutil.copytree(STORED / "resumed", ".swiftguard/runs/1")
    shutil.move(".swiftguard/runs/1/recipe.yaml", "r.yaml")
    assert Path(printed("r.yaml").strip()).samefile(".swiftguard/runs/1/report.html")


def test_a_recipe_without_a_run_says_so():
    own, _ = stored(".swiftguard", samples.bisected, samples.rehearsed)
    write_recipe(Path("r.yaml"), read_run(own).recipe)
    shutil.rmtree(own)
    with pytest.raises(UserError, match="--state-dir"):
        printed("r.yaml")
    Path("typed.yaml").write_text("format: 1\ncommand: [swift, sft]\n")
    with pytest.raises(UserError, match="not written by a run"):
        printed("typed.yaml")


def test_the_list_has_every_run_newest_first():
    runs = stored(".swiftguard", samples.bisected, samples.hopeless, samples.failed, samples.unfinished)
    (runs[2] / JOURNAL).write_text("torn\n{}\n")
    entries = printed("--list").split(".swiftguard/runs/")[1:]
    entries = [entry for entry in entries if JOURNAL not in entry]
    assert [entry.split()[0] for entry in entries] == [run.name for run in reversed(runs)]
    assert "UTC  stopped\n" in entries[0]
    assert "stopped (exit code 123)  Nothing fits" in entries[2]
    assert "finished  It fits with batch 2 × 2 accumulation steps" in entries[3]
    assert "swift sft --system" in entries[3]
    assert "is damaged" in printed("--list")


@pytest.mark.parametrize(("words", "cause"), [(["--list"], "holds no runs"), (["--list", "--output", "x"], "Drop one")])
def test_a_list_that_cannot_be_made(words, cause):
    with pytest.raises(UserError, match=cause):
        printed(*words)
