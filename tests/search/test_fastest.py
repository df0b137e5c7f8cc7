"""The plan for speed, which goes on top of settings that fit."""

import random
from dataclasses import replace

import pytest

from swiftguard.core import GIB, MIB, Mode, Policy, Status
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Row
from tests.search.executor import search
from tests.search.simulation import FRAMES, PER_TOKEN, QWEN, World, job_of

OFFERS = ("chunked_loss", "lean_adapters", "fused_layers", "packing", "spared_layers", "tiled_mlp")


def world_of(batch=32, seed=0, longest=2048, **facts):
    draw = random.Random(seed)
    lengths = [min(longest, max(32, int(draw.lognormvariate(6, 0.9)))) for _ in range(320)]
    job = job_of(Settings(batch, 32 // batch, checkpointing=True), offers=OFFERS)
    return World(job, lengths, **{"per_token": 4 * MIB, "has_fast_parts": True, "survives_oom": True, **facts})


def piece_of(plan):
    return plan.budget.costs[0][0]


@pytest.mark.parametrize("survives_oom", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_every_piece_fits_and_no_measurement_for_speed_runs_out(seed, survives_oom):
    draw = random.Random(seed)
    sizes = {"limit": draw.choice([12, 16, 24, 40]) * GIB, "per_token": draw.choice([2, 4, 8]) * MIB}
    world = world_of(
        seed=seed,
        longest=draw.choice([2048, 3000]),
        survives_oom=survives_oom,
        **sizes,
        savers=draw.choice([("checkpointing",), World.savers]),
    )
    found = search(world, Policy())
    plan = found.proof.plan
    assert found.verdict.plan == plan
    assert not [outcome for outcome in found.ooms if outcome.trial.mode is Mode.FAST]
    for tokens in {*world.lengths, *range(1, piece_of(plan) + 1, 16)}:
        (peak,) = world.measure(found.proof.settings, [Row(0, tokens)], plan=plan).peaks
        assert peak <= found.proof.peak
    assert found.proof.peak < world.limit


def test_the_room_goes_to_a_large_piece_with_no_layer_recomputed():
    world = world_of(limit=40 * GIB, savers=("checkpointing",))
    plan = search(world, Policy()).verdict.plan
    most = (0.9 * world.limit - world.resident(world.job.settings)) // (world.per_token + world.per_logit)
    assert 0.85 * most < piece_of(plan) <= most
    assert plan.spared[0] >= piece_of(plan)
    assert plan.packing
    assert plan.budget.regroups


def test_a_small_card_checkpoints_some_layers_to_stay_busy():
    plan = search(world_of(limit=12 * GIB, savers=("checkpointing",)), Policy()).verdict.plan
    assert piece_of(plan) > 1800
    assert 0 < plan.layers_spared(28, piece_of(plan)) < 28


@pytest.mark.parametrize(
    ("vocabulary", "hidden_size", "positions"),
    [(151_936, 32, 41), (49_152, 576, 128), (151_936, 896, 256), (512, 8, 256)],
)
def test_on_the_cpu_a_narrow_head_gets_slices_that_the_heap_can_reuse(vocabulary, hidden_size, positions):
    world = world_of(head={"vocabulary": vocabulary, "hidden_size": hidden_size})
    world = replace(world, job=replace(world.job, on_cpu=True, on_cuda=False))
    assert search(world, Policy()).verdict.plan.chunk == positions


@pytest.mark.parametrize("fastest", [False, True])
def test_a_command_that_fits_gets_it_only_if_asked(fastest):
    found = search(world_of(batch=1), Policy(fastest=fastest))
    assert (found.verdict.plan is not None) == fastest
    assert found.verdict.settings.split == (1, 32)
    assert found.launches == 1


@pytest.mark.parametrize(
    ("kept", "gone"),
    [("packing", "packing"), ("checkpointing", "spared_layers"), ("lean_adapters", "lean_adapters")],
)
def test_what_is_kept_is_left_out(kept, gone):
    assert gone in search(world_of(), Policy()).verdict.plan.switches
    assert gone not in search(world_of(), Policy(keep=(kept,))).verdict.plan.switches


def test_a_kept_batch_is_not_cut():
    assert search(world_of(batch=2), Policy(fastest=True, keep=("batch_size",))).verdict.plan.budget is None


@pytest.mark.parametrize("survives_oom", [True, False])
@pytest.mark.parametrize("fault", [{"speed_takes": 1000}, {"speed_fails_in_the_run": True}])
def test_its_oom_says_nothing_of_the_settings(fault, survives_oom):
    world = world_of(survives_oom=survives_oom, **fault)
    plain = search(replace(world, has_fast_parts=False), Policy()).verdict
    found = search(world, Policy()).verdict
    assert found.status is Status.FINISHED
    assert found.settings == plain.settings
    assert found.plan is None


def test_the_savers_meet_the_long_row_before_a_launch_is_spent_on_sharding():
    """Its light measurements suggest that the row cannot fit."""
    job = job_of(Settings(1, 4, checkpointing=True), offers=("chunked_loss", "tiled_mlp"), offload_stages=(3,))

    class Misleading(World):
        def measure(self, settings, batch, evaluation=False, plan=None):
            found = super().measure(settings, batch, evaluation, plan)
            surplus = 2 * MIB * batch[0].length if batch[0].length < 32_000 else 0
            return replace(found, peaks=(min(found.peaks[0] + surplus, max(found.peaks[0], 20 * GIB)),))

    found = search(
        Misleading(job, [600, 32_000, 500, 700], weights=15 * GIB, per_token=4 * MIB, survives_oom=True), Policy()
    )
    assert found.verdict.settings.chunked_loss
    assert not found.verdict.settings.offload
    assert found.launches == 1


@pytest.mark.parametrize("survives_oom", [True, False])
@pytest.mark.parametrize("pictures", [{"images": {7: 16_000 * PER_TOKEN}}, {"videos": {7: 200}}])
def test_only_the_launch_that_will_train_on_smaller_pictures_plans_for_speed(pictures, survives_oom):
    settings = Settings(checkpointing=True)
    job = job_of(settings, offers=OFFERS, pixel_control=QWEN, frame_control=FRAMES)
    world = World(job, [100] * 40, per_pair=40_000, has_fast_parts=True, survives_oom=survives_oom, **pictures)
    found = search(world, Policy())
    assert found.verdict.settings.data_limits != settings.data_limits
    assert found.verdict.plan.packing
    assert {outcome.launch for outcome in found.outcomes if outcome.trial.mode is Mode.FAST} == {found.launches}


@pytest.mark.parametrize(("speed_takes", "has_a_plan"), [(1.005, True), (1.1, False)])
def test_a_row_that_fills_the_room_does_not_lose_the_plan_to_noise(speed_takes, has_a_plan):
    job = job_of(Settings(4, 1, checkpointing=True), offers=("packing", "spared_layers"))
    facts = {"has_fast_parts": True, "survives_oom": True, "per_logit": 0, "savers": ("checkpointing",)}
    world = World(job, [100] * 39 + [36_500], per_token=4 * MIB, speed_takes=speed_takes, **facts)
    found = search(world, Policy())
    assert 0.9 * world.limit < found.proof.peak < 0.98 * world.limit
    assert bool(found.verdict.plan) == has_a_plan
