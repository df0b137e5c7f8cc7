"""The order in which Megatron's and vLLM's knobs are turned, within the default number of trials."""

from dataclasses import replace

import pytest

from swiftguard.core import GIB, Mode, Policy, Status
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.search.candidates import Candidates
from tests.search.big_jobs import BESIDE_VLLM, MEGATRON, MegatronWorld, VllmWorld, megatron_job, vllm_job
from tests.search.executor import search
from tests.search.simulation import OTHER_SWITCHES, job_of

FOUR_ROWS = replace(MEGATRON, batch_size=4)


def changes(world, policy=None):
    result = search(world, policy or Policy())
    assert result.verdict.status is Status.FINISHED
    typed = world.job.settings
    for settings in (outcome.trial.settings for outcome in result.outcomes):
        assert settings.rows_per_step == typed.rows_per_step * (settings.tensor_parallel or 1)
    changed = result.verdict.settings.changes_from(typed)
    return {knob: new for knob, (_, new) in changed.items() if knob not in ("grad_accum", "expandable_segments")}


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ({"lengths": [2500] * 32}, {"batch_size": 2}),
        ({"lengths": [8000] * 32}, {"batch_size": 2, "recompute": "full"}),
        ({"lengths": [40_000] * 32}, {"batch_size": 1, "recompute": "full", "tensor_parallel": 2}),
        ({"weights": 30 * GIB}, {"tensor_parallel": 2}),
        ({"weights": 60 * GIB}, {"tensor_parallel": 4}),
        ({"weights": 10 * GIB, "trained": 20 * GIB}, {"tensor_parallel": 2, "offload": True}),
        ({"weights": 10 * GIB, "trained": 20 * GIB, "heads": 2}, {"tensor_parallel": 2, "offload": True}),
        ({"eval_lengths": (5000,) * 4}, {"batch_size": 2}),
    ],
)
def test_megatron_changes_the_first_knobs_that_help(device, expected):
    assert changes(MegatronWorld(megatron_job(FOUR_ROWS), **{"lengths": [100] * 32} | device)) == expected


def test_after_a_checkpoint_megatron_keeps_the_order_of_its_rows():
    world = MegatronWorld(megatron_job(FOUR_ROWS), [100] * 28 + [2500] * 4, saves_every=2)
    assert changes(world) == {"recompute": "full"}


def test_megatron_loses_uncounted_rows_only_if_that_is_allowed():
    world = MegatronWorld(megatron_job(model_max_length=200_000), [200_000] + [100] * 31)
    assert search(world, Policy(max_trials=30)).verdict.status is Status.NO_FIT
    assert "max_length" in changes(world, Policy(max_trials=30, max_data_loss=1))


def test_a_micro_batch_divides_what_it_must():
    job = megatron_job(replace(MEGATRON, batch_size=4, grad_accum=3), batch_divides=4)
    assert changes(MegatronWorld(job, [2000] * 36)) == {"batch_size": 2}


@pytest.mark.parametrize("typed", [0.1, 0.95])
@pytest.mark.parametrize("needs", [3, 9, 15])
def test_vllms_share_is_found_from_either_side(typed, needs):
    world = VllmWorld(
        vllm_job(replace(BESIDE_VLLM, batch_size=4, vllm_memory=typed)), [100] * 16, vllm_needs=needs * GIB
    )
    found = changes(world)
    assert found.pop("vllm_memory") * 24 >= needs
    assert found.keys() <= ({"batch_size"} if needs == 15 else set())  # the batch yields to a share that starts


def test_the_batch_yields_before_vllm_does():
    world = VllmWorld(vllm_job(replace(BESIDE_VLLM, batch_size=4)), [800] * 16)
    assert changes(world) == {"batch_size": 2}


@pytest.mark.parametrize("ranks", [1, 8])
def test_vllm_sleeps_where_no_share_suits_both(ranks):
    world = VllmWorld(vllm_job(replace(BESIDE_VLLM, batch_size=2), ranks=ranks), [4500] * 16, vllm_needs=11 * GIB)
    assert changes(world) == {"batch_size": 1, "vllm_sleep": "on"}


def test_an_oom_on_waking_costs_no_batch():
    typed = replace(BESIDE_VLLM, batch_size=4, vllm_memory=0.8, vllm_sleep="vllm-only")
    world = VllmWorld(vllm_job(typed), [100] * 16, trained=GIB, vllm_needs=19 * GIB)
    assert changes(world) == {"vllm_sleep": "on"}


def test_a_sleeping_vllm_is_not_blamed_for_an_oom_in_training():
    world = VllmWorld(vllm_job(replace(BESIDE_VLLM, vllm_sleep="vllm-only")), [9000] * 16)
    result = search(world, Policy())
    assert (result.verdict.status, [outcome.trial.mode for outcome in result.outcomes]) == (Status.NO_FIT, [Mode.REAL])


@pytest.mark.parametrize(("gathered", "wanted"), [(30, {"sync_in_parts": "on"}), (0, {"batch_size": 2})])
def test_the_weights_are_gathered_in_parts_only_after_an_oom_there(gathered, wanted):
    job = vllm_job(replace(BESIDE_VLLM, batch_size=4, sync_in_parts="off"))
    assert changes(VllmWorld(job, [100 if gathered else 800] * 16, gathered=gathered * GIB)) == wanted


def test_a_teacher_is_never_both_offloaded_and_streamed():
    job = job_of(Settings(teacher_offload="off"), offers=OTHER_SWITCHES)
    candidates = Candidates(job, Policy())
    setups = [*candidates.setups(job.settings), *candidates.shardings(job.settings)]
    assert {(own.teacher_offload, own.streamed_layers) for own in setups} == {
        ("off", False),
        ("on", False),
        ("off", True),
    }
