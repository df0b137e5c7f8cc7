"""Losses, models and data of many kinds, under the guard in little memory, against the same training alone."""

import pytest

from swiftguard.runtime.shared.protocol import Check, Fault, Reached, Refused, Rescued, Tally
from tests.same_training.comparing import BFLOAT16, FLOAT32, gaps

pytestmark = pytest.mark.trainer(env="swift4")

AS_NOISY_AS_A_7B = {"numbers": 0.03, "weights": 0.15}
SPLIT = {
    **dict.fromkeys(("equal_rows", "padded_rows_and_a_plain_mean", "own_metrics", "images", "experts"), FLOAT32),
    **dict.fromkeys(("a_collator_that_draws", "a_collator_that_tokenises", "an_encoder_and_a_decoder"), FLOAT32),
    **dict.fromkeys(("stream_in_a_worker", "stream_with_a_loss_of_its_own"), FLOAT32),
    "positions_that_follow_the_width": FLOAT32,
    "experts_in_bfloat16": BFLOAT16,
    "as_noisy_as_a_7b": AS_NOISY_AS_A_7B,
}
# The step that is stopped, or 0 where the check before step 1 finds it.
WHOLE = {
    "wrong_by_2_percent": (3, FLOAT32),
    "wrong_by_20_percent_in_bfloat16": (3, BFLOAT16),
    "wrong_only_in_the_gradient_in_bfloat16": (3, BFLOAT16),
    "as_noisy_as_a_7b_and_wrong": (3, AS_NOISY_AS_A_7B),
    "term_from_step_5": (5, FLOAT32),
    "term_from_step_5_in_bfloat16": (5, BFLOAT16),
    "term_that_a_callback_begins": (5, FLOAT32),
    "weighted_classes": (3, FLOAT32),
    "schedule_by_calls": (0, FLOAT32),
    "a_step_that_clips": (0, FLOAT32),
    "a_term_that_only_dropout_makes": (0, FLOAT32),
    "large_running_statistics": (0, FLOAT32),
    "a_metric_that_no_rule_merges": (0, FLOAT32),
    "batch_norm_under_checkpointing": (0, FLOAT32),
    "flattened_rows_under_linear_attention": (0, BFLOAT16),
}
EVALUATIONS = (
    "predictions",
    "an_evaluation_after_the_training",
    "an_evaluation_that_generates",
    "an_evaluation_with_no_room_for_its_shortened_rows",
)
PROVEN_ROWS = {"one_long_row_among_short_ones": 2, "a_training_that_grows": 2}
STATE = ("state_in_odd_places", "state_that_cannot_be_put_back")
OTHERS = (*EVALUATIONS, *PROVEN_ROWS, *STATE)
LIBRARIES = {
    **dict.fromkeys(("packed_rows", "wrapped_rows", "padding_free", "dpo"), FLOAT32),
    **dict.fromkeys(("four_bits", "eight_bits"), BFLOAT16),
    "experts_in_bfloat16": BFLOAT16 | {"numbers": 0.03},  # rounding may turn one of the 55 hits in its accuracy
}


def assert_split(pair, tolerances):
    assert gaps(*pair.results, **tolerances) == []
    assert pair.events(Fault) + pair.events(Refused) == []
    assert sum(tally.split for tally in pair.events(Tally)) >= 4
    assert len(pair.events(Rescued)) <= 4, "a limit that an OOM has set must hold"
    assert not any(rescued.knobs for rescued in pair.events(Rescued))


@pytest.mark.parametrize("name", SPLIT)
def test_what_can_be_split_is(in_process, name):
    assert_split(in_process("kinds", list(SPLIT))[name], SPLIT[name])


def test_the_noisy_case_is_as_noisy_as_a_7b_on_a_card(in_process):
    """There a harmless change moved the whole gradient by 0.055 to 0.086."""
    before_step_one = in_process("kinds", list(SPLIT))["as_noisy_as_a_7b"].events(Check)[0]
    assert before_step_one.differences["pieces"] > 0.055


@pytest.mark.parametrize("name", WHOLE)
def test_what_cannot_is_stopped_before_the_optimizer_steps_and_rescued_whole(in_process, name):
    pair = in_process("kinds", list(WHOLE))[name]
    step, tolerances = WHOLE[name]
    assert gaps(*pair.results, **tolerances) == []
    assert next(check.step for check in pair.events(Check) if check.why_whole) == step
    assert [tally.step + 1 for tally in pair.events(Tally) if tally.split] == list(range(1, step))
    assert {"checkpointing": True} in [rescued.knobs for rescued in pair.events(Rescued)]


@pytest.mark.parametrize("name", EVALUATIONS)
def test_an_evaluation_in_pieces_gives_the_typed_loss_and_predictions(in_process, name):
    pair = in_process("kinds", OTHERS)[name]
    assert "eval_loss" in pair.results[0]["numbers"]
    assert gaps(*pair.results, **FLOAT32) == []
    assert any(tally.eval_rows for tally in pair.events(Tally))


@pytest.mark.parametrize("name", PROVEN_ROWS)
def test_after_a_rescue_the_recipe_gets_the_largest_batch_that_the_run_has_shown_to_fit(in_process, name):
    pair = in_process("kinds", OTHERS)[name]
    assert gaps(*pair.results, **FLOAT32) == []
    assert pair.events(Tally)[-1].rows == PROVEN_ROWS[name]


def test_state_in_closures_classes_and_defaults_is_put_back(in_process):
    typed, guarded = in_process("kinds", OTHERS)["state_in_odd_places"].results
    assert guarded == typed


def test_no_step_is_taken_once_the_undo_is_disproved(in_process):
    pair = in_process("kinds", OTHERS)["state_that_cannot_be_put_back"]
    assert Reached("no way back") in pair.events(Reached)
    assert "'loss'" not in (pair.folder / "guarded/log.txt").read_text()


def with_libraries(in_process):
    return in_process("libraries", [*LIBRARIES, "eight_bits_that_fit"], "trl", "bitsandbytes")


@pytest.mark.parametrize("name", LIBRARIES)
def test_quantised_models_and_trls_trainers_are_split(in_process, name):
    assert_split(with_libraries(in_process)[name], LIBRARIES[name])


def test_an_8_bit_model_that_fits_is_bit_for_bit(in_process):
    typed, guarded = with_libraries(in_process)["eight_bits_that_fit"].results
    assert guarded == typed
