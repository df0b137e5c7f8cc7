"""What holds for every search, over seeded simulated devices."""

import random
from dataclasses import replace
from itertools import product

import pytest

from swiftguard.core import GIB, MIB, Mode, Policy, Status
from swiftguard.runtime.shared.knobs import KNOBS, SAVERS, Settings
from tests.search.executor import search
from tests.search.simulation import OTHER_SWITCHES, QWEN, World, job_of

SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 12)) for seed in range(120)]


def random_world(seed):
    rng = random.Random(seed)
    original = Settings(
        batch_size=rng.choice([1, 2, 4, 6, 8, 12]),
        grad_accum=rng.choice([1, 1, 2, 3]),
        eval_batch_size=rng.choice([1, 1, 4, 7]),
        checkpointing=rng.random() < 0.5,
    )
    count = original.rows_per_step * rng.choice([2, 6]) + rng.choice([0, 60])
    usual = rng.choice([60, 400, 1500])
    lengths = [rng.randint(usual // 2, usual) for _ in range(count)]
    for _ in range(rng.choice([0, 1, 2])):
        lengths[rng.randrange(count)] = rng.choice([2000, 6000, 20_000])
    images = (
        {rng.randrange(count): rng.choice([1, 4, 12]) * 1000 * 784 for _ in range(3)} if rng.random() < 0.3 else None
    )
    weights = rng.choice([1, 4, 14, 30]) * GIB
    job = job_of(
        original,
        ranks=rng.choice([1, 1, 2, 4]),
        truncation=rng.choice(["delete", "delete", "right"]),
        pixel_control=QWEN if images else None,
        model_max_length=32_768,
        offers=random.Random(seed).sample(OTHER_SWITCHES, seed % 4),
    )
    return World(
        job,
        lengths,
        limit=rng.choice([16, 24, 40, 80]) * GIB,
        weights=weights,
        trained=rng.choice([100 * MIB, 100 * MIB, weights]),
        per_token=rng.choice([1, 4]) * MIB,
        per_logit=rng.choice([0, 1, 2]) * MIB,
        per_pair=rng.choice([0, 0, 1000]),
        images=images,
        eval_lengths=tuple(rng.choice([100, 100, 3000]) for _ in range(rng.choice([0, 9]))),
        saves_every=None,
        has_probe=rng.random() < 0.8,
        survives_oom=rng.random() < 0.6,
    )


def lossless_settings(world):
    """What the job allows, listed without the product's help, so that a candidate that it lacks is noticed."""
    job, typed = world.job, world.job.settings
    rows = typed.rows_per_step
    splits = [(size, rows // size) for size in range(1, typed.batch_size + 1) if rows % size == 0]
    shardings = [(0, False), *product(job.zero_stages, [False]), *product(job.offload_stages, [True])]
    offered = {"checkpointing", *OTHER_SWITCHES} - job.fixed.keys() - set(() if world.has_probe else SAVERS)
    all_on = {name: KNOBS[name].on or True for name in offered}
    for (size, accum), eval_size, (stage, offload), on in product(
        splits, {1, typed.eval_batch_size}, shardings, (all_on, {})
    ):
        sizes = replace(typed, batch_size=size, grad_accum=accum, eval_batch_size=eval_size)
        yield replace(sizes, zero_stage=stage, offload=offload, **on)


def at_the_floors(world, policy):
    for lean in lossless_settings(world):
        if (lean.batch_size, lean.eval_batch_size) == (1, 1):
            lean = replace(lean, max_pixels=policy.min_pixels if world.images else None)
            yield replace(lean, max_length=policy.min_length)
            yield replace(lean, max_length=max(policy.min_length, min(row.length for row in world.rows(lean))))


def loses_data(settings):
    return settings.max_length is not None or settings.max_pixels is not None


@pytest.mark.parametrize("rehearse", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_promises(seed, rehearse):
    world, policy = random_world(seed), Policy(rehearse=rehearse, max_data_loss=1, max_trials=60)
    original = world.job.settings
    result = search(world, policy)
    verdict = result.verdict

    assert all(outcome.trial.settings.rows_per_step == original.rows_per_step for outcome in result.outcomes)
    lossless_fit = any(map(world.fits, lossless_settings(world)))
    if lossless_fit or any(map(world.fits, at_the_floors(world, policy))):
        assert verdict.status is Status.FINISHED
        assert world.fits(verdict.settings)
        assert verdict.settings.trains_like(original) == world.fits(original)
        assert verdict.settings == original or verdict.settings.expandable_segments
        assert verdict.settings.trains_like(original) or result.ooms
        assert loses_data(verdict.settings) != lossless_fit
        assert (verdict.settings.max_length or 512) >= 512
        assert (verdict.settings.max_pixels or 200_704) >= 200_704
    else:
        assert verdict.status is Status.NO_FIT
        assert result.ooms


@pytest.mark.parametrize("seed", SEEDS)
def test_no_real_run_fails_after_a_rehearsal(seed):
    world = replace(random_world(seed), has_probe=True)
    result = search(world, Policy())
    assert not any(outcome.trial.mode is Mode.REAL for outcome in result.ooms)
    assert result.verdict.status in (Status.FINISHED, Status.NO_FIT)
    if result.proof and result.proof.loss.rows:
        kept = world.rows(replace(result.proof.settings, max_length=None))
        kept += world.rows(world.job.settings, world.eval_lengths)
        assert result.proof.loss.rows == sum(row.length > result.proof.settings.max_length for row in kept)
        assert result.proof.loss.rows <= 0.05 * len(kept)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_budget_and_kept_knobs(seed):
    rng = random.Random(seed)
    keep = tuple(rng.sample(["batch_size", "checkpointing", "zero_stage", "offload", "max_length", "max_pixels"], 2))
    policy = Policy(train=rng.random() < 0.7, rehearse=rng.random() < 0.5, keep=keep, max_trials=rng.randint(1, 5))
    world = replace(random_world(seed), saves_every=rng.choice([None, 2]), fragmentation=rng.choice([0, 2 * GIB]))
    result = search(world, policy)
    assert result.launches <= policy.max_trials + policy.train
    for outcome in result.outcomes:
        assert not set(keep) & set(outcome.trial.settings.changes_from(world.job.settings))
