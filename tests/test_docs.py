"""The manual leads somewhere, names what users type, and stays short."""

import re
from pathlib import Path

import pytest

from swiftguard.runtime.shared.knobs import KNOBS
from swiftguard.store.plan_keys import KEYS

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = [page for pattern in ("*.md", "docs/*.md", "examples/**/*.md", "recipes/*.md") for page in ROOT.glob(pattern)]
TEXT = "\n".join(page.read_text() for page in MANUAL)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_every_knob_and_key_of_a_plan_is_named():
    assert [name for name in (*KNOBS, *KEYS) if f"`{name}`" not in TEXT] == []


def test_it_is_short():
    assert len(TEXT.split()) <= 14_000
