"""How many of the tokens that are trained on a row has, and how many a cut loses."""

import pytest

from swiftguard.runtime.shapes import shape_of
from swiftguard.runtime.shared.data import DataView
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Parts, Split, Survey


def turns(count, prompt, answer):
    labels = ([-100] * prompt + [5] * answer) * count
    return {"input_ids": [5] * len(labels), "labels": labels}


@pytest.mark.parametrize(
    ("item", "labels"),
    [
        (turns(3, 70, 30), 90),
        ({"prompt_ids": [5] * 1000, "chosen_ids": [5] * 50, "rejected_ids": [5] * 40}, 90),
        ({"input_ids": [5] * 100, "completion_mask": [0] * 80 + [1] * 20}, 20),
        ({"input_ids": [5] * 4, "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]}, 2),
        ({"input_ids": [5] * 100}, 100),
    ],
)
def test_a_prompt_is_not_counted(item, labels):
    assert shape_of(0, item, 14).labels == labels


@pytest.mark.parametrize(
    ("item", "truncation", "lost", "is_estimated"),
    [
        (turns(1, 3000, 7000), "right", 6000, False),
        (turns(1, 7000, 3000), "left", 0, False),
        (turns(10, 700, 300), "delete", 3000, False),
        (turns(10, 700, 300), "left", pytest.approx(1800, rel=0.1), True),
        (turns(10, 700, 300), "right", pytest.approx(1800, rel=0.1), True),
    ],
)
def test_a_row_of_10000_tokens_under_a_limit_of_4000(item, truncation, lost, is_estimated):
    survey = Survey(Split(1, {}, (shape_of(0, item, 14),), ()), None, Parts())
    loss = DataView(Settings(max_length=4000), Settings(), survey, truncation).loss()
    assert (loss.tokens, loss.tokens_are_estimated) == (lost, is_estimated)
