"""Steps that all ranks take back together, each against the run alone. See scripts/forks.py."""

import pytest

from examples.tiny import rig
from tests.sharded import cases

pytestmark = pytest.mark.trainer(env="swift4")

EVERY_STEP = [1, 2, 3, 4, 5, 6]
KINDS = """
    zero1 zero2 zero3 fsdp2 ddp+large zero2+offload zero3+offload zero2+lora zero3+lora+checkpointing fsdp2+lora
    zero2+dpo zero3+dpo+lora fsdp2+dpo ddp+dpo ddp+large+checkpointing oldest+zero2 oldest+zero3
""".split()  # noqa: SIM905
IN_CI = ("zero3+lora+checkpointing",)
# Memory is short on rank 1 in the evaluation after step 4, and in the last backward pass of step 5.
TAKEN = [[4, 1, "evaluation", 2, 0], [5, 1, "backward", 2, 1]]
NOTHING_FITS = [[3, 1, "forward", 0, 0]]
CASES = {
    "alone": {"is_guarded": False},
    "fits": {"faults": "seeded"},
    "seeded": {"faults": "seeded", "counts_of": "fits"},
    "saved": {"faults": NOTHING_FITS},
    "alone-without-dropout": {"is_guarded": False, "dropout": 0},
    "taken": {"faults": TAKEN, "dropout": 0, "may_change": True},
}


@pytest.fixture(params=[pytest.param(kind, marks=[] if kind in IN_CI else pytest.mark.extended) for kind in KINDS])
def runs(request, once):
    kind = request.param.removeprefix("oldest+")
    layers = [] if kind == request.param else [rig.ENVS / "deepspeed-oldest"]
    own = [{"name": name, "kind": kind, **case} for name, case in CASES.items()]
    folder = once(["sharded", request.param], lambda folder: cases.run(folder, own, *layers))
    return {name: cases.Run(folder / name) for name in CASES}


def test_what_fits_stays_bit_for_bit(runs):
    assert runs["fits"].launches == 1, runs["fits"].output
    assert runs["fits"].weights == runs["alone"].weights
    assert runs["fits"].numbers == runs["alone"].numbers


def test_an_oom_at_any_allocation_ends_with_the_undisturbed_weights(runs):
    assert runs["seeded"].launches == 1, runs["seeded"].output
    assert len(runs["seeded"].events("fault")) >= len(EVERY_STEP)
    assert runs["seeded"].weights == runs["alone"].weights


def test_when_memory_is_taken_from_one_rank_every_step_runs_once(runs):
    taken = runs["taken"]
    assert taken.launches == 1, taken.output
    assert taken.steps == EVERY_STEP
    assert "step 5 ran out of memory" in taken.said
    assert "an evaluation ran out of memory" in taken.said
    assert taken.losses == pytest.approx(runs["alone-without-dropout"].losses, abs=1e-4)


def test_when_nothing_fits_the_last_step_is_saved(runs):
    saved = runs["saved"]
    assert saved.launches == 2, saved.output
    assert saved.steps == EVERY_STEP
    assert saved.weights == runs["alone"].weights


@pytest.mark.extended
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"faults": [[3, 1, "backward", 0, 0]], "sabotage": "stalls"}, "did not recover in time"),
        ({"faults": [[3, 1, "backward", 0, 0]], "sabotage": "forgets"}, "the ranks differ in"),
        ({"faults": [[3, 1, "update", 0, 0]]}, "can't allocate memory"),
    ],
)
@pytest.mark.parametrize("kind", ["zero2", "zero3"])
def test_in_doubt_nothing_is_saved_and_it_starts_again(tmp_path, kind, case, words):
    runs = cases.run(
        tmp_path, [{"name": "alone", "kind": kind, "is_guarded": False}, {"name": "own", "kind": kind, **case}]
    )
    assert words in runs["own"].output
    assert runs["own"].launches == 2
    assert runs["own"].steps == [1, 2, *EVERY_STEP]
    assert runs["own"].weights == runs["alone"].weights
