"""`swiftguard.guard(trainer)`, with no supervisor."""

import json

import pytest

import swiftguard
from tests.same_training.comparing import FLOAT32, gaps

real = pytest.mark.trainer(env="swift4")

RESCUED = {
    "late_oom": "step 3 ran out of memory, and is done again in 2 pieces",
    "guarded_twice": "step 3 ran out of memory, and is done again in 2 pieces",
    "batch_is_kept": "step 3 ran out of memory, and is done again with checkpointing",
    "term_from_step_5": "batch_size is left as typed",
    "evaluation_alone": "an evaluation ran out of memory, and is done again in",
    "evaluation_after_a_failed_training": "an evaluation ran out of memory, and is done again in",
}
OTHERS = ("fits", "images_held", "compiled", "another_trainer_is_guarded", "nothing_fits", "the_disk_is_full")


@pytest.fixture
def cases(in_process):
    return in_process("guarded", [*RESCUED, *OTHERS, "state_that_cannot_be_put_back"])


def log_of(pair):
    return (pair.folder / "guarded/log.txt").read_text()


@real
@pytest.mark.parametrize("name", RESCUED)
def test_an_oom_is_survived_with_the_training_of_the_unlimited_run(cases, name):
    assert gaps(*cases[name].results, **FLOAT32) == []
    assert f"swiftguard: {RESCUED[name]}" in log_of(cases[name])
    assert "Traceback" not in log_of(cases[name])


@real
def test_a_kept_batch_is_never_split(cases):
    assert "pieces" not in log_of(cases["batch_is_kept"])


@real
def test_a_training_that_fits_is_bit_for_bit_and_silent(cases):
    typed, guarded = cases["fits"].results
    assert guarded == typed
    assert "swiftguard" not in log_of(cases["fits"])


@real
def test_keeping_the_rows_holds_fewer_images_than_the_run_alone(cases):
    typed, guarded = (own["numbers"]["held"]["end"] for own in cases["images_held"].results)
    assert guarded < typed


@real
def test_a_trainer_that_cannot_be_guarded_says_so_and_trains(cases):
    typed, guarded = cases["compiled"].results
    assert guarded == typed
    assert "this training is not guarded, since its model is compiled" in log_of(cases["compiled"])


@real
def test_other_trainers_are_left_alone(cases):
    log = log_of(cases["another_trainer_is_guarded"])
    assert "can't allocate memory" in log
    assert "swiftguard:" not in log


@real
def test_with_nothing_left_the_last_step_is_saved_and_the_oom_raised(cases):
    pair = cases["nothing_fits"]
    state = json.loads((pair.folder / "guarded/out/rescued/checkpoint-2/trainer_state.json").read_text())
    assert state["global_step"] == 2
    assert "step 2 is saved in out/rescued/checkpoint-2" in log_of(pair)
    assert "can't allocate memory" in log_of(pair).strip().splitlines()[-1]


@real
def test_a_save_that_fails_is_named_and_leaves_no_torn_files(cases):
    pair = cases["the_disk_is_full"]
    assert "emergency checkpoint failed" in log_of(pair)
    assert "No space left on device" in log_of(pair)
    assert list((pair.folder / "guarded/out/rescued").iterdir()) == []


@real
def test_no_step_is_taken_once_the_undo_is_disproved(cases):
    log = log_of(cases["state_that_cannot_be_put_back"])
    assert "check could not be undone" in log.strip().splitlines()[-1]
    assert "'loss'" not in log


def test_what_is_no_trainer_is_refused():
    with pytest.raises(TypeError, match="takes a transformers Trainer that has been built"):
        swiftguard.guard(dict)


def test_an_unknown_knob_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"no knob 'batch'.*batch_size"):
        swiftguard.guard(object(), keep=["batch"])
