import pytest

from swiftguard.core import GIB, MeasureRequest, Mode, Policy, Status, Trial, Verdict
from swiftguard.report import closing
from swiftguard.report.console import Console
from swiftguard.report.narration import Narrator
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Row
from tests.search.simulation import job_of


@pytest.mark.parametrize(
    ("settings", "evidence", "peak_gib", "warning"),
    [
        (Settings(2, 1, expandable_segments=True), "worst-case", 99, "only just fits"),
        (Settings(2, 1, expandable_segments=True), "worst-case", 93, None),
        (Settings(1, 2, expandable_segments=True), "worst-case", 93, "10% headroom"),
        (Settings(2, 1), "first-steps", 93, "fragmented memory may still end this run"),
        (Settings(2, 1), "worst-case", 80, None),
    ],
)
def test_a_tight_fit_is_said(capsys, settings, evidence, peak_gib, warning):
    typed = Settings(2, 1)
    verdict = Verdict(Status.FITS, settings, evidence, peak_gib * GIB, 100 * GIB)
    Narrator(Console(), job_of(typed), Policy()).fits(verdict, typed)
    said = capsys.readouterr().err
    assert warning in said if warning else "warning" not in said


def test_progress_names_the_batch_that_is_tried():
    typed, console, lines = Settings(2, 1), Console(), []
    console.progress = lines.append
    narrator = Narrator(console, job_of(typed), Policy())
    trial = Trial(Mode.CONFIRM, typed, "as typed", MeasureRequest(typed, ((Row(0, 20), Row(1, 4000)),)))
    narrator.predicted(trial, typed)
    narrator.progress("micro-batch 1 of 2", 9)
    narrator.launching(2, trial, typed)
    narrator.progress("loading", 1)
    assert lines == ["  confirmation of batch 2 × 4,000 tokens: micro-batch 1 of 2 (9 s)", "  loading (1 s)"]


def test_a_further_rehearsal_as_typed_has_a_reason(capsys):
    typed = Settings(2, 1)
    trial = Trial(Mode.SURVEY, typed, "as typed", MeasureRequest(typed))
    Narrator(Console(), job_of(typed), Policy()).launching(2, trial, typed)
    assert "more to measure" in capsys.readouterr().err
    closing.no_fit(Console(), job_of(typed), Policy(), Verdict(Status.OUT_OF_TRIALS, typed), typed)
    assert "to measure more" in capsys.readouterr().err
