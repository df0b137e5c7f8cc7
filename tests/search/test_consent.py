"""Which losses of data train unasked, on a simulated device."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from swiftguard.core import GIB, MIB, DataLoss, Mode, Policy, Status
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.losses import accepting_percent, is_accepted
from tests.search.executor import search
from tests.search.simulation import FRAMES, PER_TOKEN, QWEN, World, job_of

LEAN = Settings(checkpointing=True)
NO_OPTIONS = Policy(asks_first=True)
PICTURED = World(job_of(LEAN, pixel_control=QWEN), [100] * 40, images={7: 16_000 * PER_TOKEN}, per_pair=4000)
FILMED = World(job_of(LEAN, frame_control=FRAMES), [100] * 40, videos={7: 200})


def with_long_rows(count, **facts):
    return World(job_of(LEAN, **facts), [100] * (100 - count) + [40_000] * count)


def real_runs(result):
    return [outcome for outcome in result.outcomes if outcome.trial.mode is Mode.REAL]


@pytest.mark.parametrize("count", [4, 30], ids=["within the default budget", "beyond it"])
@pytest.mark.parametrize("facts", [{}, {"truncation": "right"}, {"truncation": "right", "packing": True}], ids=str)
def test_without_a_yes_no_row_is_lost(count, facts):
    result = search(with_long_rows(count, **facts), NO_OPTIONS)
    assert result.verdict.status is Status.NOT_ACCEPTED
    assert result.verdict.loss.rows == count
    assert not real_runs(result)


def test_a_late_oom_is_no_way_round_the_question():
    result = search(with_long_rows(4), replace(NO_OPTIONS, rehearse=False))
    assert result.verdict.status is Status.NOT_ACCEPTED
    assert [run.trial.settings.max_length for run in real_runs(result)] == [None]


def test_a_yes_trains():
    ask = Mock(return_value=True)
    assert search(with_long_rows(30), NO_OPTIONS, ask).verdict.status is Status.FINISHED
    assert [call.args[0].rows for call in ask.call_args_list] == [30]


class FailsAtFirst(World):
    """Its real run needs more than its rehearsal showed, in the first step and unless the batch is 1."""

    def launch(self, trial, number, checkpoint):
        world = self if trial.settings.batch_size == 1 else replace(self, per_token=self.limit)
        return World.launch(world, trial, number, checkpoint)


@pytest.mark.parametrize("policy", [Policy(), NO_OPTIONS], ids=["by the option", "by a yes"])
def test_a_loss_stays_accepted_and_counted_after_an_oom_of_the_real_run(policy):
    world = FailsAtFirst(job_of(replace(LEAN, batch_size=4)), [100] * 96 + [40_000] * 4)
    result = search(world, policy, Mock(side_effect=[True]))
    assert result.verdict.status is Status.FINISHED
    assert result.verdict.settings.batch_size == 1
    assert result.verdict.loss.rows == 4


def test_sharding_that_keeps_to_the_budget_is_offered_before_a_larger_loss():
    world = World(job_of(LEAN, ranks=2), [100] * 70 + [5000] * 28 + [40_000] * 2, weights=19 * GIB)
    assert search(world, NO_OPTIONS).verdict.loss.rows == 2


@pytest.mark.parametrize("world", [PICTURED, FILMED], ids=["images", "frames"])
def test_scaling_trains_unasked_unless_no_loss_is_allowed(world):
    assert search(world, NO_OPTIONS).verdict.status is Status.FINISHED
    assert search(world, Policy(max_data_loss=0)).verdict.status is Status.NO_FIT


def test_on_a_crowded_device_the_headroom_does_not_take_most_of_the_pixels():
    world = replace(PICTURED, weights=20 * GIB, per_pair=0)
    capped = search(world, NO_OPTIONS).verdict.settings
    assert not world.fits(replace(capped, max_pixels=capped.max_pixels * 3 // 2))


@pytest.mark.parametrize(("rows", "of", "percent"), [(1, 49, 5), (7, 100, 7), (1, 3, 34), (None, None, 100)])
def test_the_percent_that_accepts_a_loss(rows, of, percent):
    loss = DataLoss(rows, of, "dropped")
    assert accepting_percent(loss) == percent
    assert is_accepted(loss, Policy(max_data_loss=percent / 100))


class CoarseWorld(World):
    """Its heap grows in large steps, so light batches all read alike."""

    def measure(self, settings, batch, evaluation=False, plan=None):
        exact = super().measure(settings, batch, evaluation, plan)
        return replace(exact, peaks=(max(exact.peaks[0], exact.resident[0] + 150 * MIB),))


@pytest.mark.parametrize("room", [250 * MIB, 270 * MIB], ids=["too near the limit to predict", "with room"])
def test_the_oom_of_a_far_longer_row_does_not_condemn_the_short_ones(room):
    world = CoarseWorld(job_of(LEAN), [100] * 96 + [40_000] * 4, per_token=MIB // 8, per_logit=0, survives_oom=True)
    world = replace(world, limit=world.resident(LEAN) + room)
    assert search(world, Policy()).verdict.status is Status.FINISHED


class SwellingHeap(World):
    """After any but a light batch, the optimizer step reads as nearly the whole limit."""

    def measurement(self, trial, number):
        outcome = super().measurement(trial, number)
        is_swollen = number == 1 and outcome.passed and outcome.peak > self.resident(trial.settings) + GIB
        return replace(outcome, step_peak=self.limit - MIB) if is_swollen else outcome


def test_what_a_batch_left_in_the_hosts_heap_does_not_lower_a_cap():
    steady = replace(PICTURED, job=replace(PICTURED.job, on_cpu=True, on_cuda=False))
    cap = search(steady, Policy()).verdict.settings.max_pixels
    assert search(SwellingHeap(**vars(steady)), Policy()).verdict.settings.max_pixels == cap


def test_weights_that_fill_much_of_the_card_are_streamed_before_a_row_is_cut():
    job = job_of(LEAN, offers=("streamed_layers",), truncation="right")
    world = World(job, [100] * 99 + [40_000], weights=15 * GIB, savers=("checkpointing", "streamed_layers"))
    resident = search(world, Policy(keep=("streamed_layers",))).verdict.settings
    streamed = search(world, Policy()).verdict.settings
    assert streamed.streamed_layers
    assert streamed.max_length > 2 * resident.max_length
