"""The size that is named when nothing fits is enough, and not much more."""

import random
from dataclasses import replace

import pytest

from swiftguard.core import GIB, MIB, Policy, Status
from swiftguard.runtime.shared.knobs import Settings
from tests.search.executor import search
from tests.search.simulation import World, job_of

pytestmark = pytest.mark.slow
POLICY = Policy(train=False, keep=("max_length",))


@pytest.mark.parametrize("seed", range(20))
def test_given_back_as_the_limit_it_fits(seed):
    rng = random.Random(seed)
    weights = rng.choice([4, 14]) * GIB
    world = World(
        job_of(Settings(rng.choice([1, 8]), 2, checkpointing=rng.random() < 0.5)),
        [rng.randint(50, 400) for _ in range(31)] + [rng.choice([2000, 9000])],
        weights=weights,
        trained=rng.choice([100 * MIB, weights]),
        eval_lengths=rng.choice([(), (100, 12_000)]),
    )
    need = replace(world, limit=1 << 50).train(Settings(1, world.job.settings.rows_per_step, checkpointing=True))[1]
    limit = rng.randint(weights + 1200 * MIB, need - 100 * MIB)
    verdict = search(replace(world, limit=limit), POLICY).verdict
    assert verdict.status is Status.NO_FIT
    assert need <= verdict.peak <= 1.1 * need
    assert search(replace(world, limit=verdict.peak), POLICY).verdict.status is Status.FITS


@pytest.mark.parametrize(("weights_gib", "max_trials"), [(30, 12), (14, 1)], ids=["not loaded", "no launch to spare"])
def test_no_size_is_named_that_was_not_measured(weights_gib, max_trials):
    world = World(job_of(Settings()), [400] * 8, weights=weights_gib * GIB, trained=weights_gib * GIB)
    result = search(world, replace(POLICY, max_trials=max_trials))
    assert (result.verdict.status, result.verdict.peak, result.launches) == (Status.NO_FIT, None, 1)


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("long_row", ["training", "evaluation"])
def test_it_is_that_of_the_leanest_sharding_and_covers_evaluation(ranks, long_row):
    job = job_of(Settings(checkpointing=True), ranks=ranks, offload_stages=(2, 3) if ranks == 1 else ())
    lengths = {"training": ([400] * 7 + [20_000], ()), "evaluation": ([400] * 8, (20_000,))}[long_row]
    world = World(job, lengths[0], eval_lengths=lengths[1], weights=14 * GIB, limit=20 * GIB)
    need = replace(world, limit=1 << 50).train(replace(job.settings, zero_stage=3, offload=ranks == 1))[1]
    named = search(world, POLICY).verdict.peak
    assert need <= named <= 1.1 * need
    assert search(replace(world, limit=named), POLICY).verdict.status is Status.FITS


def test_without_a_rehearsal_it_is_still_measured():
    world = World(job_of(Settings(checkpointing=True)), [2000] * 8, weights=14 * GIB, trained=14 * GIB)
    need = replace(world, limit=1 << 50).train(world.job.settings)[1]
    assert need <= search(world, Policy(rehearse=False)).verdict.peak <= 1.1 * need


def test_eager_attention_beyond_the_measurements_gives_only_a_lower_bound():
    world = World(job_of(Settings(checkpointing=True)), [9000] * 8, weights=14 * GIB, per_pair=2000, limit=18 * GIB)
    verdict = search(world, POLICY).verdict
    assert verdict.may_need_more
    assert world.limit < verdict.peak <= replace(world, limit=1 << 50).train(world.job.settings)[1]
