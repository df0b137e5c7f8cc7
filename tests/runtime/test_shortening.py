import pytest

from swiftguard.runtime.shortening import cut, shortened


def packed(length):
    """As LLaMA-Factory's `neat_packing` leaves a row. Its collator pads the tokens to eight, but not the positions."""
    half = length // 2
    ids = list(range(2, 2 + length))
    mask = [1] * half + [2] * half
    return {"input_ids": ids, "labels": ids, "attention_mask": mask, "position_ids": [*range(half)] * 2}


def lengths(row):
    return {len(values) for values in row.values()}


def test_a_cut_row_with_positions_stays_a_multiple_of_eight():
    assert lengths(cut(packed(256), 100, keep_head=True)) == {104}


def test_a_row_that_was_no_multiple_is_cut_exactly():
    assert lengths(cut(packed(250), 100, keep_head=True)) == {100}


@pytest.mark.parametrize("most_tokens", [48, 100, 512])
def test_shortened_rows_with_positions_stay_a_multiple_of_eight(most_tokens):
    for row in shortened([packed(256)] * 8, most_tokens):
        (length,) = lengths(row)
        assert length % 8 == 0
