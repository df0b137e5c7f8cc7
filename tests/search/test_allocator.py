"""When expandable segments are turned on, and what the evidence is called without them."""

from dataclasses import replace

import pytest

from swiftguard.core import GIB, MIB, Failure, Kind, Mode, Outcome, Phase, Policy, Status, Trial
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.search import plan, rejects_expandable
from tests.search.executor import search
from tests.search.simulation import World, job_of

TYPED = Settings(2, 1, checkpointing=True)
EXPANDABLE = replace(TYPED, expandable_segments=True)
KEPT = Policy(keep=("expandable_segments",))


@pytest.mark.parametrize(("weights_gib", "length"), [(4, 3000), (4, 5000), (16, 100), (20, 100)])
def test_a_typed_command_that_fits_gets_them_and_nothing_else(weights_gib, length):
    result = search(World(job_of(TYPED), [length] * 8, weights=weights_gib * GIB), Policy())
    assert (result.verdict.settings, result.proof.evidence, result.launches) == (EXPANDABLE, "worst-case", 1)
    assert not result.ooms


def test_the_cpu_never_gets_them():
    result = search(World(job_of(TYPED, on_cpu=True, on_cuda=False), [9000] * 8), Policy())
    assert (result.verdict.settings, result.proof.evidence) == (TYPED.with_batch(1), "worst-case")


@pytest.mark.parametrize(
    ("typed_batch", "length", "batch", "evidence"),
    [(2, 3000, 2, "worst-case"), (2, 5000, 2, "first-steps"), (8, 3000, 2, "worst-case"), (2, 9000, 1, "first-steps")],
)
def test_kept_off_the_evidence_covers_fragmentation_or_says_that_it_does_not(typed_batch, length, batch, evidence):
    result = search(World(job_of(replace(TYPED, batch_size=typed_batch)), [length] * 16), KEPT)
    assert not any(outcome.trial.settings.expandable_segments for outcome in result.outcomes)
    assert (result.proof.settings.batch_size, result.proof.evidence) == (batch, evidence)


@pytest.mark.parametrize("gives_sizes", [True, False], ids=["sizes", "no sizes, as on MIG"])
@pytest.mark.parametrize("has_probe", [True, False])
def test_they_are_tried_before_data_is_lost(gives_sizes, has_probe):
    world = World(job_of(TYPED.with_batch(1)), [100] * 40 + [14_000], fragmentation=3 * GIB)
    result = search(replace(world, gives_sizes=gives_sizes, has_probe=has_probe), Policy(rehearse=False))
    assert (result.verdict.status, result.verdict.settings) == (Status.FINISHED, EXPANDABLE.with_batch(1))
    assert result.launches == 2


def test_a_bisection_never_goes_below_a_batch_that_has_passed():
    world = World(job_of(Settings(32, 4, checkpointing=True)), [900] * 512, fragmentation=3 * GIB)
    result = search(world, Policy(rehearse=False, train=False))
    sizes = [(outcome.trial.settings.batch_size, outcome.passed) for outcome in result.outcomes]
    assert sizes == [(32, False), (4, True), (16, True), (8, True)], "16 has no headroom"


@pytest.mark.parametrize(
    "facts",
    [
        {"failure": Failure(Kind.OTHER_ERROR, message="RuntimeError: CUDA driver error: operation not supported")},
        {"unprobed": "the probe failed (RuntimeError: pidfd_getfd: Operation not permitted)"},
        {"failure": Failure(Kind.OTHER_ERROR, message="NVML_SUCCESS == nvmlInit_v2_() INTERNAL ASSERT FAILED")},
        {"resolved": TYPED},
    ],
    ids=["no virtual memory", "no sharing between processes", "no NVML", "the script sets the allocator itself"],
)
def test_where_they_do_not_work_the_command_goes_on_without_them(facts):
    job = job_of(TYPED)
    first = plan(job, Policy(), [])
    assert first.settings == EXPANDABLE
    assert plan(job, Policy(), [Outcome(first, 1, **facts)]).settings == TYPED


def test_any_other_error_is_not_blamed_on_them():
    job = job_of(TYPED)
    failed = Outcome(plan(job, Policy(), []), 1, Failure(Kind.OTHER_ERROR, message="ValueError: no such column"))
    assert not rejects_expandable(job, failed)


def test_a_driver_error_in_mid_run_is_not_blamed_on_them():
    world = World(job_of(TYPED), [5000] * 8)
    outcomes = search(world, Policy()).outcomes
    crash = Failure(Kind.OTHER_ERROR, step=500, message="RuntimeError: CUDA driver error: unspecified launch failure")
    assert outcomes[-1].trial == Trial(Mode.REAL, EXPANDABLE)
    outcomes[-1] = replace(outcomes[-1], failure=crash, exit_code=1, step=500)
    assert plan(world.job, Policy(), outcomes).status is Status.FAILED


def test_free_memory_counts_towards_fragmentation():
    job = job_of(TYPED)
    sizes = {"requested": 2 * GIB, "reserved_unused": 1536 * MIB}

    def after(free):
        failure = Failure(Kind.GPU_OOM, Phase.BACKWARD, 4, free=free, **sizes)
        return plan(job, Policy(rehearse=False), [Outcome(Trial(Mode.REAL, TYPED), 1, failure, 1)]).settings

    assert (after(GIB), after(100 * MIB)) == (EXPANDABLE, EXPANDABLE.with_batch(1))
