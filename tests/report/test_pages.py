import shlex
import subprocess
import sys
from urllib.request import urlopen

import pytest

from swiftguard.core import UserError
from swiftguard.report.pages import write_report
from tests.report import samples

HEADLINES = {
    samples.rehearsed: "It fits with batch 1 × 4 accumulation steps, max_length 1900",
    samples.bisected: "It fits with batch 2 × 2 accumulation steps",
    samples.hopeless: "Nothing fits",
    samples.failed: "The command failed",
    samples.unfinished: "This run has not ended",
    samples.night: "1 regression",
}


@pytest.fixture
def visit(browser, tmp_path):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])

    def visit(sample):
        page, url = context.new_page(), write_report(sample(tmp_path)).as_uri()
        page.on("request", lambda request: request.url == url or incidents.append(request.url))
        page.on("console", lambda message: incidents.append(message.text))
        page.on("pageerror", incidents.append)
        page.goto(url)
        return page

    incidents = []
    yield visit
    context.close()
    assert incidents == []


@pytest.mark.slow
@pytest.mark.parametrize("sample", HEADLINES)
def test_a_page_stands_alone_keeps_markup_as_text_and_suits_any_screen(visit, sample):
    page = visit(sample)
    assert page.inner_text("h1") == HEADLINES[sample]
    assert "<img src=x" in page.inner_text("main")
    assert page.locator("main img, main script").count() == 0
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_a_rehearsal_shows_its_charts_and_copies_its_command(visit):
    page = visit(samples.rehearsed)
    limit, oom, chosen = (
        page.locator(f"#memory-by-size .{name}").bounding_box() for name in ("limit", "oom", "chosen")
    )
    assert oom["y"] < limit["y"] < chosen["y"]
    assert chosen["x"] < oom["x"]
    assert "weights" in page.inner_text("#parts tr >> nth=0")
    assert page.locator("#memory-over-time polyline").count() == 1
    assert page.locator("#lengths rect.cut").count() == 1
    assert "max_length 1,900" in page.text_content("#lengths")
    assert page.locator("#trials tbody tr").count() == 4
    page.click("button.copy")
    page.wait_for_selector("text=Copied")
    assert shlex.split(page.evaluate("navigator.clipboard.readText()")) == list(samples.JOB.command.argv)


@pytest.mark.slow
def test_a_pass_or_fail_search_charts_its_launches(visit):
    page = visit(samples.bisected)
    assert page.locator("#memory-by-size .oom, #memory-by-size .chosen").count() == 2
    assert page.locator("#memory-over-time polyline").count() == 2
    assert page.locator("#parts, #lengths").count() == 0


@pytest.mark.slow
def test_a_night_puts_regressions_first_and_a_cell_opens_its_search(visit):
    page = visit(samples.night)
    assert page.locator("#grid tbody th").all_inner_texts() == ["worse", samples.MARKUP, "steady"]
    assert page.inner_text("#regressions li") == "worse on l4: no longer fits"
    page.click("#grid .cell.bad")
    assert page.inner_text("details[open] pre") == samples.MARKUP


@pytest.mark.slow
def test_a_night_shows_past_nights_its_hosts_and_links_to_its_recipes(visit):
    page = visit(samples.night)
    row = page.locator("#history tr", has_text="steady on l4")
    peaks, speeds = (row.locator(f".{key} .passed").all() for key in ("peak_bytes", "seconds_per_step"))
    assert [point.text_content() for point in peaks][::2] == ["2025-12-30: 12.00 GiB", "2026-01-02: 18.00 GiB"]
    assert peaks[0].bounding_box()["y"] > peaks[-1].bounding_box()["y"]
    assert speeds[0].bounding_box()["y"] < speeds[-1].bounding_box()["y"]
    assert row.locator(".peak_bytes .missing").text_content() == "2025-12-31: error"
    assert page.locator("#history tr", has_text="steady on a100x2").inner_text().count("not measured") == 1
    assert "gpu7" in row.inner_text()
    assert "3f3f" not in page.content()
    with urlopen(row.locator("a.recipe").evaluate("link => link.href")) as recipe:
        assert recipe.read() == b"format: 2"


def test_the_default_is_the_newest_run(tmp_path):
    samples.failed(tmp_path / ".swiftguard").rename(tmp_path / ".swiftguard/runs/20200101-older")
    newest = samples.bisected(tmp_path / ".swiftguard")
    printed = subprocess.check_output([sys.executable, "-m", "swiftguard", "report"], cwd=tmp_path, text=True)
    assert tmp_path / printed.strip() == newest / "report.html"
    assert "It fits" in (newest / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("notes.txt", "", "holds no search and no night"),
        ("results.json", '{"format": 1, "results": [{"job": "a"}]}', "damaged"),
        ("results.json", '{"format": 1, "results": [{"job": "", "target": "", "history": [1]}]}', "damaged"),
        ("results.json", '{"format": 2}', "Upgrade"),
        ("journal.jsonl", '{"format": 1, "record": "end"}\n', "not the journal of a search"),
    ],
)
def test_bad_input(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=said):
        write_report(tmp_path)
