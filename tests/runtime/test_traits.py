"""The table of traits. tests/frameworks has the commands that show each."""

from pathlib import Path

import pytest

from swiftguard.runtime.shared import traits
from swiftguard.runtime.shared.traits import GUARD, SEARCH, TRAITS, UNDO, why_not


def test_a_trait_forbids_only_what_its_row_says_and_only_if_it_holds():
    found = {"streams": True, "fsdp": False}
    assert why_not(GUARD, found) is None
    assert why_not(UNDO, found) == why_not(GUARD | UNDO, found) == "streamed data cannot be rewound"


def test_the_order_of_the_table_chooses_the_reason():
    assert "FSDP" in why_not(GUARD, {"compiled": True, "odd_fsdp": "FSDP 1"})


def test_a_value_goes_into_its_reason_as_it_is():
    assert why_not(SEARCH, {"nodes_cannot_meet": "'{port}' is no fixed port"}) == "'{port}' is no fixed port"


def test_a_misspelt_trait_is_an_error_even_where_it_does_not_hold():
    with pytest.raises(KeyError):
        why_not(GUARD, {"fsdb": False})


def test_something_reports_each_trait():
    table = Path(traits.__file__)
    source = "".join(path.read_text("utf-8") for path in table.parents[2].rglob("*.py") if path != table)
    assert [name for name in TRAITS if f'"{name}"' not in source] == []
