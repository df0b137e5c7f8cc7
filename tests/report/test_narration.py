import pytest

from swiftguard.core import GIB, Policy, Status, Verdict
from swiftguard.knobs import Settings
from swiftguard.report.console import Console
from swiftguard.report.narration import Narrator
from tests.search.simulation import job_of


@pytest.mark.parametrize(
    ("settings", "peak_gib", "warning"),
    [
        (Settings(2, 1, expandable_segments=True), 99, "only just fits"),
        (Settings(2, 1, expandable_segments=True), 93, None),
        (Settings(1, 2, expandable_segments=True), 93, "10% headroom"),
        (Settings(2, 1), 93, "fragmented memory may still end this run"),
        (Settings(2, 1), 80, None),
    ],
)
def test_a_tight_fit_is_said(capsys, settings, peak_gib, warning):
    typed = Settings(2, 1)
    verdict = Verdict(Status.FITS, settings, "worst-case", peak_gib * GIB, 100 * GIB, transient=15 * GIB)
    Narrator(Console(), job_of(typed), Policy()).fits(verdict, typed)
    said = capsys.readouterr().err
    assert warning in said if warning else "warning" not in said
