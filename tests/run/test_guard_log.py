"""What the guards of all ranks report, added up."""

from dataclasses import replace
from types import SimpleNamespace

from swiftguard.core import Failure, Kind, Mode, Outcome, Trial
from swiftguard.run.guard_log import GuardLog
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Rescued, Tally

TYPED = Settings(12, 1, eval_batch_size=8)
PASSED = Outcome(Trial(Mode.REAL, TYPED), 1)


def log_of(*deliveries):
    log = GuardLog()
    for messages in deliveries:
        log.follow(SimpleNamespace(take=lambda kind, own=messages: [each for each in own if isinstance(each, kind)]))
    return log


def test_a_step_counts_once_however_many_ranks_report_it_and_whenever():
    log = log_of([Tally(1, 1, step=4), Tally(1, 0, step=4)], [Tally(1, 0, step=5)], [Tally(1, 1, step=4)])
    assert log.added_to(PASSED, 1).tally == Tally(2, 1)


def test_the_recipe_gets_a_divisor_of_the_smallest_piece_that_passed():
    log = log_of([Tally(1, 1, rows=6, step=1), Tally(1, 1, rows=5, step=2), Tally(eval_rows=3, step=2)])
    assert log.added_to(PASSED, 1).settled == Settings(4, 3, eval_batch_size=2)


def test_each_ranks_latest_word_counts():
    log = log_of([Tally(1, 1, rows=1), Tally(1, 1, rows=4, rank=1)], [Tally(rows=6, step=2)])
    assert log.added_to(PASSED, 1).settled.batch_size == 4


def test_another_trainers_rescue_stays_out_of_the_recipe():
    log = log_of([Tally(1, 1, rows=2, training=2)])
    assert (log.added_to(PASSED, 1).settled, log.other_trainings(1)) == (None, [2])


def test_an_oom_at_one_row_rules_out_every_batch_size():
    log = log_of(
        [
            Rescued(3, False, "", "with checkpointing", {"checkpointing": True}, 1, 1),
            Rescued(3, False, "", None, {}, 1, 1),
        ]
    )
    failed = replace(PASSED, failure=Failure(Kind.GPU_OOM))
    assert log.added_to(failed, 1).settled == replace(TYPED.with_batch(1), checkpointing=True)
