"""What nights and reruns keep of each other, with findings in the place of searches."""

import contextlib
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from swiftguard.cluster.findings import Finding
from swiftguard.cluster.output import HISTORY_KEPT, NIGHTS_KEPT, Output
from swiftguard.cluster.plan import Pair, PlannedJob, Target
from swiftguard.core import Command
from swiftguard.report import results
from swiftguard.report.pages import write_report

STORED = Path(__file__).parents[1] / "compatibility/format-1"
A, B = (Pair(PlannedJob(name, Command(("swift", "sft"))), Target("cpu", 0)) for name in "ab")


def night(folder, message, pairs=(A, B), only=(), is_killed=False):
    """A search that is made finds `message`."""
    with contextlib.closing(Output(folder, only)) as output:
        entries = []
        for pair in only or pairs:
            search = output.search_of(pair, 60)
            search.store(search.stored() or Finding("does_not_fit", message, run=search.folder))
            entries.append(output.publish(search, search.stored(), 1))
        if not is_killed:
            output.write_results(entries, pairs)
            output.finish()
    return {entry["job"]: entry for entry in results.last_results(folder)["results"]}


def messages(found):
    return [entry["message"] for entry in found.values()]


def test_reruns_leave_another_jobs_result_history_and_logs(tmp_path):
    night(tmp_path, "first")
    before = night(tmp_path, "second", only=[B])
    for _ in range(NIGHTS_KEPT + 1):
        after = night(tmp_path, "again", only=[A])
    assert messages(after) == ["again", "second"]
    assert after["b"] == before["b"]
    assert os.path.isdir(after["b"]["run"])
    assert len(os.listdir(tmp_path / "nights")) == 2 + NIGHTS_KEPT
    assert [len(entry["history"]) for entry in night(tmp_path, "next").values()] == [NIGHTS_KEPT + 2, 2]


def test_a_rerun_within_an_unfinished_night_is_a_part_of_it(tmp_path):
    night(tmp_path, "yesterday")
    night(tmp_path, "tonight", is_killed=True)
    assert messages(night(tmp_path, "mended", only=[A])) == ["mended", "yesterday"]
    finished = night(tmp_path, "not searched")
    assert messages(finished) == ["mended", "tonight"]
    assert len(finished["a"]["history"]) == 1


def test_a_killed_rerun_is_not_taken_for_an_unfinished_night(tmp_path):
    night(tmp_path, "killed", only=[A], is_killed=True)
    assert messages(night(tmp_path, "tonight")) == ["tonight", "tonight"]


def test_the_history_is_bounded(tmp_path):
    entry = {"job": "a", "target": "cpu", "status": "error", "history": [{"status": "fits"}] * HISTORY_KEPT}
    (tmp_path / "results.json").write_text(json.dumps({"format": 1, "results": [entry]}))
    history = night(tmp_path, "")["a"]["history"]
    assert (len(history), history[-1]["status"]) == (HISTORY_KEPT, "error")


def test_a_job_that_must_fit_fails_every_night(tmp_path):
    required = replace(A, job=replace(A.job, must_fit=("cpu",)))
    for _ in range(2):
        found = night(tmp_path, "nothing fits", (required, B))
        assert list(map(results.needs_attention, found.values())) == [True, False]
    assert "1 of 2 searches must fit, and does not" in write_report(tmp_path).read_text()


def test_a_line_of_speeds_has_the_unit_of_the_newest(tmp_path):
    history = [{"status": "fits", "seconds_per_step": 2}, {"status": "fits", "tokens_per_second": 1_234_567}]
    entry = {"job": "a", "target": "cpu", "status": "error", "history": history}
    (tmp_path / "results.json").write_text(json.dumps({"format": 1, "results": [entry]}))
    page = write_report(tmp_path).read_text()
    assert re.findall("<title>: (.*?)</title>", page) == ["not measured", "1,230,000 tokens/s", "error"]
    assert "<td>2 s/step</td>" in page


@pytest.mark.parametrize("release", ["night", "60751de/night"])
def test_the_results_of_an_earlier_release_begin_the_history(tmp_path, release):
    folder = Path(shutil.copytree(STORED / release, tmp_path / "night"))
    stored = results.last_results(folder)
    pair = replace(A, job=replace(A.job, name="fits"))
    night(folder, "", [pair], only=[pair])
    own, *others = results.last_results(folder)["results"]
    assert [(past["date"], past["peak_bytes"]) for past in own["history"]] == [
        (stored["date"], stored["results"][0]["peak_bytes"])
    ]
    assert others == [{**entry, "date": stored["date"]} for entry in stored["results"][1:]]
