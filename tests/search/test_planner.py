"""The order of the knobs, one case at a time, on a simulated device."""

import random
from dataclasses import replace

import pytest

from swiftguard.core import GIB, MIB, Failure, Kind, Mode, Outcome, Phase, Policy, Status, Trial
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.search import plan
from tests.search.executor import search
from tests.search.simulation import PER_TOKEN, QWEN, World, job_of

BOTH = pytest.mark.parametrize("rehearse", [True, False])
LEAN = Settings(checkpointing=True)


def changes(result, world):
    """Beside the allocator, which goes with any change."""
    settings, original = result.verdict.settings, world.job.settings
    assert settings.expandable_segments
    return {knob: new for knob, (_, new) in settings.with_allocator_of(original).changes_from(original).items()}


def expandable(settings):
    return replace(settings, expandable_segments=True)


def with_long_row(length, count=144, position=112):
    return [length if row == position else 100 for row in range(count)]


def test_a_late_oom_takes_one_rehearsal_with_the_oom_last():
    world = World(job_of(Settings(12, 1, checkpointing=True)), with_long_row(4000))
    result = search(world, Policy())
    assert changes(result, world) == {"batch_size": 3, "grad_accum": 4}
    assert result.launches == 2
    assert result.ooms == [result.outcomes[-2]]
    assert result.ooms[0].trial.settings == expandable(world.job.settings)
    assert result.proof.evidence == "worst-case"


@BOTH
def test_every_divisor_is_a_candidate(rehearse):
    world = World(job_of(Settings(14, 1, checkpointing=True)), [1800] * 56)
    assert search(world, Policy(rehearse=rehearse)).verdict.settings == expandable(Settings(7, 2, checkpointing=True))


@BOTH
@pytest.mark.parametrize(
    ("world", "expected"),
    [
        (World(job_of(Settings()), [9000] * 8), {"checkpointing": True}),
        (World(job_of(replace(LEAN, eval_batch_size=8)), [100] * 2, eval_lengths=(3000,) * 8), {"eval_batch_size": 4}),
        (World(job_of(Settings(), ranks=4), [100] * 8, weights=40 * GIB), {"zero_stage": 3}),
        (World(job_of(Settings(), ranks=4), [100] * 8, trained=5 * GIB), {"zero_stage": 1}),
        (World(job_of(Settings(), ranks=2), [100] * 8, weights=60 * GIB), {"zero_stage": 3, "offload": True}),
        (World(job_of(Settings(2, 1)), [3000] * 8, fragmentation=3 * GIB), {}),
    ],
)
def test_only_the_knob_that_helps_changes(world, expected, rehearse):
    assert changes(search(world, Policy(rehearse=rehearse)), world) == expected


@BOTH
def test_a_failure_at_load_with_one_rank_stops_after_one_launch(rehearse):
    result = search(World(job_of(Settings(8, 1)), [100] * 8, weights=40 * GIB), Policy(rehearse=rehearse))
    assert (result.verdict.status, result.launches) == (Status.NO_FIT, 1)


def test_an_outlier_is_dropped_and_nothing_else_changes():
    world = World(job_of(Settings(4, 1, checkpointing=True), ranks=2), with_long_row(40_000))
    result = search(world, Policy())
    ((knob, length),) = changes(result, world).items()
    assert knob == "max_length"
    assert replace(world, lengths=[length] * 4).fits(result.verdict.settings), "any row that it lets through fits"
    assert not replace(world, lengths=[int(length * 1.05)] * 4).fits(expandable(world.job.settings))
    assert (result.proof.loss.rows, result.proof.loss.of, result.proof.loss.fate) == (1, 144, "dropped")
    assert result.launches == 2, "logits are the peak, so no launch goes to ZeRO"
    assert result.ooms[0].trial.settings == expandable(Settings(1, 4, checkpointing=True))


def test_nothing_fits_says_how_much_would():
    world = World(job_of(LEAN), with_long_row(40_000))
    verdict = search(world, Policy(keep=("max_length",))).verdict
    assert verdict.status is Status.NO_FIT
    assert verdict.peak == pytest.approx(1.04 * (world.resident(LEAN) + 40_000 * 1.25 * MIB), rel=0.01)
    assert verdict.parts.logits > verdict.parts.activations


def test_a_loss_over_the_budget_is_refused():
    world = World(job_of(LEAN), [100] * 9 + [40_000])
    assert search(world, Policy()).verdict.status is Status.NO_FIT
    assert search(world, Policy(max_data_loss=0.1)).verdict.status is Status.FINISHED


def test_a_loss_that_cannot_be_counted_exceeds_the_budget():
    world = World(job_of(LEAN), with_long_row(40_000, position=0), has_probe=False)
    assert search(world, Policy()).verdict.status is Status.NO_FIT
    assert search(world, Policy(max_data_loss=1)).verdict.loss.rows is None


@pytest.mark.parametrize("knob", ["max_pixels", "max_length"])
def test_a_cap_is_the_largest_that_fits_with_headroom(knob):
    pictured = World(job_of(LEAN, pixel_control=QWEN), [100] * 40, images={7: 16_000 * PER_TOKEN}, per_pair=4000)
    truncated = World(job_of(LEAN, truncation="right"), with_long_row(40_000), per_pair=4000)
    world = pictured if knob == "max_pixels" else truncated
    result = search(world, Policy())
    assert set(changes(result, world)) == {knob}
    assert 0.85 * world.limit < result.proof.peak <= 0.9 * world.limit
    assert result.launches == 2


def crowded(knob, **facts):
    """The weights take most of the device, so a little memory is worth much data."""
    pictured = World(job_of(LEAN, pixel_control=QWEN), [100] * 40, images={7: 16_000 * PER_TOKEN})
    packed = World(job_of(LEAN, truncation="right", packing=True), with_long_row(40_000))
    return replace(pictured if knob == "max_pixels" else packed, **{"weights": 19 * GIB, **facts})


@pytest.mark.parametrize("knob", ["max_pixels", "max_length"])
@pytest.mark.parametrize("drift_mib", [-1000, -450, -100, 100, 450])
def test_a_cap_stays_when_its_own_launch_reads_a_little_differently(knob, drift_mib):
    steady = search(crowded(knob), Policy())
    drifting = search(crowded(knob, drift=(0, drift_mib * MIB)), Policy())
    assert drifting.verdict.settings == steady.verdict.settings != LEAN
    assert drifting.launches == steady.launches == 2


def test_a_cap_without_headroom_stays_when_the_floor_then_seems_to_have_it():
    steady = search(crowded("max_pixels", weights=20_900 * MIB), Policy())
    drifting = search(crowded("max_pixels", weights=20_900 * MIB, drift=(0, -450 * MIB)), Policy())
    assert steady.proof.peak > 0.9 * steady.proof.limit
    assert (drifting.verdict.settings, drifting.launches) == (steady.verdict.settings, 2)


@pytest.mark.parametrize("knob", ["max_pixels", "max_length"])
def test_a_cap_goes_down_when_its_own_launch_runs_out(knob):
    class Heavier(World):
        def measurement(self, trial, number):
            is_capped = trial.launch.data_limits != LEAN.data_limits
            return World.measurement(replace(self, weights=self.weights + is_capped * 2 * GIB), trial, number)

    result = search(Heavier(**vars(crowded(knob))), Policy())
    steady = search(crowded(knob), Policy())
    assert result.verdict.status is Status.FINISHED
    assert getattr(result.verdict.settings, knob) < getattr(steady.verdict.settings, knob)


@pytest.mark.slow
@pytest.mark.parametrize("hidden_share", [0.02, 0.03, 0.1])
@pytest.mark.parametrize("seed", range(8))
def test_a_cap_is_the_largest_even_if_light_measurements_show_no_growth(seed, hidden_share):
    rng = random.Random(seed)
    world = crowded("max_pixels", per_token=0, per_logit=0, per_pair=rng.randint(5000, 40_000))
    world = replace(world, weights=rng.randint(15_000, 20_000) * MIB, hidden=int(hidden_share * world.limit))
    result = search(world, Policy())
    larger = replace(expandable(LEAN), max_pixels=int(result.verdict.settings.max_pixels * 1.15))
    assert not replace(world, limit=0.9 * world.limit).fits(larger)
    if hidden_share < 0.1:  # beyond that a measurement may run out, which costs a launch
        assert result.launches == 2


def test_an_oom_just_under_the_prediction_is_not_crept_away_from():
    world = crowded("max_pixels", weights=21_200 * MIB, per_pair=4000, drift=(-600 * MIB,))
    result = search(world, Policy())
    assert result.verdict.status is Status.FINISHED
    assert result.launches <= 4


@pytest.mark.parametrize(("tokens", "is_capped"), [(3000, False), (16_000, True)])
def test_dropping_a_long_row_leaves_the_images_all_the_room(tokens, is_capped):
    job = job_of(LEAN, pixel_control=QWEN)
    world = World(job, with_long_row(60_000), images={7: tokens * PER_TOKEN}, per_pair=400)
    proof = search(world, Policy()).proof
    assert (proof.loss.rows, proof.loss.images_scaled) == (1, is_capped)
    assert len(world.rows(proof.settings)) == len(world.lengths) - 1
    assert not is_capped or 0.85 * world.limit < proof.peak <= 0.9 * world.limit


def test_no_launch_goes_to_a_stage_whose_model_state_alone_is_too_large():
    world = World(job_of(LEAN, ranks=8), [100] * 16, weights=16 * GIB, trained=16 * GIB)
    result = search(world, Policy())
    assert changes(result, world) == {"zero_stage": 3}
    assert result.launches == 2


def test_headroom_yields_to_data():
    world = World(job_of(Settings(2, 1, checkpointing=True)), with_long_row(14_500))
    result = search(world, Policy())
    assert changes(result, world) == {"batch_size": 1, "grad_accum": 2}
    assert result.proof.peak > 0.9 * world.limit


def test_a_late_failure_resumes_with_no_short_trial():
    world = World(job_of(Settings(12, 1, checkpointing=True)), with_long_row(4000), saves_every=4)
    result = search(world, Policy(rehearse=False))
    assert [outcome.trial.mode for outcome in result.outcomes] == [Mode.REAL, Mode.REAL]
    assert result.outcomes[0].checkpoint == 8


@pytest.mark.parametrize("facts", [{}, {"order_follows_batch": True}])
def test_a_knob_that_a_checkpoint_does_not_survive_gives_a_recipe_and_stops(facts):
    world = World(
        job_of(Settings(4, 1, checkpointing=True), **facts), with_long_row(8000 if facts else 40_000), saves_every=4
    )
    result = search(world, Policy(rehearse=False))
    assert result.verdict.status is Status.CANNOT_RESUME
    assert world.fits(result.verdict.settings)


def test_a_recipe_after_a_checkpoint_starts_from_what_the_trainer_resolved():
    world = World(job_of(Settings(4, 1)), with_long_row(40_000), saves_every=4)
    resolved, policy = Settings(2, 3, checkpointing=True), Policy(rehearse=False)
    failed = world.launch(Trial(Mode.REAL, resolved), 1, None)
    outcomes = [replace(failed, trial=Trial(Mode.REAL, world.job.settings), resolved=resolved)]
    while (trial := plan(world.job, policy, outcomes)).mode is Mode.REAL:
        outcomes.append(world.launch(trial, len(outcomes) + 1, failed.checkpoint))
    assert (trial.mode, trial.settings) == (Mode.SURVEY, expandable(resolved))


def test_spent_trials_are_not_called_no_fit():
    world = World(job_of(Settings(12, 1)), with_long_row(9000), saves_every=4)
    assert search(world, Policy(rehearse=False, max_trials=1)).verdict.status is Status.OUT_OF_TRIALS


def test_the_size_requested_rules_out_batches():
    job = job_of(Settings(16, 1, checkpointing=True))
    oom = Failure(Kind.GPU_OOM, Phase.LOSS, requested=120 * GIB, capacity=24 * GIB, free=4 * GIB)
    assert (
        plan(job, Policy(rehearse=False), [Outcome(Trial(Mode.REAL, job.settings), 1, oom, 1)]).settings.batch_size <= 2
    )


def test_another_error_rules_out_one_candidate_but_ends_the_typed_command():
    job, policy = job_of(Settings(8, 1, checkpointing=True)), Policy(rehearse=False)
    error, original = Failure(Kind.OTHER_ERROR), Trial(Mode.REAL, job.settings)
    assert plan(job, policy, [Outcome(original, 1, error, 3)]).status is Status.FAILED
    outcomes = [Outcome(original, 1, Failure(Kind.GPU_OOM, Phase.FORWARD), 1)]
    outcomes.append(Outcome(plan(job, policy, outcomes), 2, error, 3))
    assert plan(job, policy, outcomes).settings.batch_size not in (8, outcomes[1].trial.settings.batch_size)


def test_a_knob_that_did_not_apply_makes_the_trial_prove_nothing():
    job, policy = job_of(Settings(8, 1)), Policy(rehearse=False)
    oom = Failure(Kind.GPU_OOM, Phase.FORWARD, requested=GIB, reserved_unused=0)
    outcomes = [Outcome(Trial(Mode.REAL, job.settings), 1, oom, 1)]
    trial = plan(job, policy, outcomes)
    outcomes.append(Outcome(trial, 2, resolved=replace(trial.settings, batch_size=8)))
    assert plan(job, policy, outcomes).settings == expandable(replace(job.settings, checkpointing=True))


def test_fastest_looks_upward():
    world = World(job_of(Settings(1, 8, checkpointing=True)), [200] * 64)
    assert search(world, Policy(fastest=True)).verdict.settings == expandable(Settings(8, 1))


def test_fastest_takes_no_batch_that_is_mostly_padding():
    world = World(job_of(Settings(1, 8)), [3000, *[100] * 7] * 8, per_token=MIB // 8, per_logit=0)
    assert search(world, Policy(fastest=True)).verdict.settings == expandable(Settings(1, 8))


def test_settings_that_passed_are_kept_even_if_they_read_over_the_limit():
    world = World(job_of(Settings(2, 1, checkpointing=True)), with_long_row(15_200))
    measure = world.measurement

    def with_a_high_reading(trial, number):
        outcome = measure(trial, number)
        high = [replace(m, peaks=(m.peaks[0] + GIB,), resident=(m.resident[0] + GIB,)) for m in outcome.measures]
        return replace(outcome, measures=tuple(high))

    world.measurement = with_a_high_reading
    assert changes(search(world, Policy()), world) == {"batch_size": 1, "grad_accum": 2}


def test_fragmentation_is_cured_before_data_is_lost():
    world = World(job_of(LEAN), with_long_row(15_460), fragmentation=500 * MIB)
    assert changes(search(world, Policy()), world) == {}


def test_offload_is_tried_when_deepspeed_runs_out_as_it_starts():
    job = job_of(Settings(zero_stage=2), ranks=2)
    outcomes = [Outcome(Trial(Mode.REAL, job.settings), 1, Failure(Kind.GPU_OOM, Phase.LOAD), 1)]
    trial = plan(job, Policy(rehearse=False, keep=("zero_stage",)), outcomes)
    assert trial.settings == expandable(Settings(zero_stage=2, offload=True))
