import contextlib
import os
from dataclasses import replace

import pytest

from swiftguard.cluster.changes import compare, last_measured
from swiftguard.cluster.findings import Finding
from swiftguard.cluster.output import NIGHTS_KEPT, Output
from swiftguard.cluster.plan import Pair, PlannedJob, Target
from swiftguard.core import MIB, Command, Policy
from swiftguard.report.pages import write_report

TYPED = {"batch_size": 8, "max_length": None, "checkpointing": False}
PAIR = Pair(PlannedJob("job", Command(("swift", "sft"))), Target("cpu", 0))


def entry(status="fits", peak=1000, typed=None, **settings):
    found = {"settings": TYPED | settings, "original": TYPED | (typed or {}), "peak_bytes": peak * MIB}
    return {"status": status, "versions": {}, "evidence": "worst-case", "rows_lost": 0, **found}


@pytest.mark.parametrize(
    ("before", "now", "change", "regressed"),
    [
        (None, entry("does_not_fit"), "new", False),
        (entry(), entry(peak=1050), None, False),
        (entry(), entry(peak=1060), "needs 6% more memory: 1000 MiB → 1.04 GiB", True),
        (entry(), entry(max_length=512), "needs smaller settings: max_length unset → 512", True),
        (entry(), entry(checkpointing=True), "needs smaller settings: checkpointing off → on", True),
        (entry(), entry(batch_size=4, typed={"batch_size": 4}), "settings changed: batch_size 8 → 4", False),
        (entry(batch_size=4), entry(peak=1900), "settings changed: batch_size 4 → 8", False),
        (entry(), entry() | {"rows_lost": 2}, "loses more rows: 0 → 2", True),
        (entry() | {"tokens_lost": 100}, entry() | {"tokens_lost": 103}, "loses more tokens: 100 → 103", True),
        (entry() | {"tokens_lost": 100}, entry() | {"tokens_lost": 103, "tokens_are_estimated": True}, None, False),
        (entry() | {"images_scaled": 2}, entry() | {"images_scaled": 3}, "scales more images: 2 → 3", True),
        (entry() | {"frames_dropped": 0}, entry() | {"frames_dropped": 9}, "drops more frames: 0 → 9", True),
        (entry(), entry() | {"tokens_lost": 100}, None, False),  # an earlier release did not count them
        (entry(), entry("timed_out"), "no longer has a recipe: timed_out", True),
        (entry("does_not_fit"), entry(), "now fits, was does_not_fit", False),
        (entry("error") | {"last_measured": last_measured(entry())}, entry("does_not_fit"), "no longer fits", True),
    ],
)
def test_change(before, now, change, regressed):
    assert compare(before, now) == (change, regressed)


def test_an_unfinished_night_is_resumed_unless_it_is_stale_or_edited(tmp_path):
    with contextlib.closing(Output(tmp_path)) as output:
        output.search_of(PAIR, 60).store(Finding("does_not_fit"))
    with contextlib.closing(Output(tmp_path)) as output:
        assert output.search_of(PAIR, 60).stored() == Finding("does_not_fit")
        assert output.search_of(PAIR, 90).stored() is None
        stricter = replace(PAIR, job=replace(PAIR.job, policy=Policy(train=False, max_data_loss=0)))
        assert output.search_of(stricter, 60).stored() is None
    os.utime(next((tmp_path / "nights").iterdir()), (0, 0))
    with contextlib.closing(Output(tmp_path)) as output:
        assert output.search_of(PAIR, 60).stored() is None


def test_the_results_and_the_page_count_each_kind_of_loss(tmp_path):
    recipe = {
        "format": 2,
        "workdir": ".",
        "command": ["swift", "sft"],
        "env": {},
        "original": TYPED,
        "settings": TYPED | {"max_length": 512, "grad_accum": 1},
        "data_loss": {"rows": 4, "of": 100, "tokens": 8200, "of_tokens": 10_000},
        "data_loss_kinds": {"rows_dropped": 4, "images_scaled": None, "images": None},
    }
    with contextlib.closing(Output(tmp_path)) as output:
        found = output.publish(output.search_of(PAIR, 60), Finding("fits", recipe=recipe), 1)
        output.write_results([found])
    assert found["tokens_lost"] == 8200
    assert found["frames_dropped"] == 0
    page = write_report(tmp_path / "results.json").read_text()
    assert "rows lost: 4 of 100 (4.0%)" in page
    assert "tokens lost: 8,200 of 10,000 (82.0%)" in page
    assert "images scaled: not counted" in page
    assert "frames dropped" not in page


def test_only_the_newest_nights_are_kept(tmp_path):
    for _ in range(NIGHTS_KEPT + 2):
        with contextlib.closing(Output(tmp_path)) as output:
            output.finish()
    assert len(os.listdir(tmp_path / "nights")) == NIGHTS_KEPT
