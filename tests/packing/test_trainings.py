"""Real trainers under a plan with packing, each against the same training with no swiftguard."""

import json

import pytest

from examples.tiny import rig
from swiftguard.runtime.shared.plan import Budget, Plan
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from tests.packing.conftest import SCRIPTS, with_the_source, write_side_files
from tests.same_training.comparing import FLOAT32, gaps

RECIPE = RecipePlan(Plan(budget=Budget(rows=4), packing=True))
# The runs of a group share a process. Each has its environment, and the folders of tests/envs over that.
GROUPS = {
    ("swift4",): ["sft:packed", "sft:recipe-backward", "sft_with_no_room:packed"],
    ("swift4", "extended"): [
        *("dpo:packed", "ranks_sft:packed", "trl_sft:packed", "script:recipe", "script_hybrid:packed"),
        *("sft:chunked", "sft:packed-forward", "sft:packed-backward", "sft_in_one_batch:packed", "pretraining:packed"),
        *("dpo:chunked", "dpo:recipe", "trl_dpo:packed", "script:packed"),
        *("ranks_sft:recipe", "ranks_sft:recipe-backward", "ranks_dpo:packed", "ranks_dpo:packed-forward"),
        *("ranks_zero2:packed", "ranks_zero2:packed-forward", "ranks_zero3:packed"),
    ],
    ("swift4", "extended", "trl"): ["trl_sft:recipe", "trl_dpo:recipe"],
    ("swift4", "extended", "bitsandbytes"): ["qlora:packed"],
    ("vision", "extended"): ["images:packed", "images:recipe"],
}
# On several ranks these are merged by the tokens of all: see "Limits" in docs/guard.md.
MEANS_OF_EACH_RANK = ("logits/chosen", "logits/rejected")


def runs(is_wanted):
    return pytest.mark.parametrize(
        "run",
        [
            pytest.param(run, marks=[pytest.mark.trainer(env=group[0]), *[pytest.mark.extended] * (len(group) > 1)])
            for group, own in GROUPS.items()
            for run in own
            if is_wanted(run)
        ],
    )


@pytest.fixture
def trained(once, run):
    """The record of the run's last rank, once that has been compared with the typed run's."""
    group, own = next((group, own) for group, own in GROUPS.items() if run in own)
    typed_runs = sorted({f"{each.partition(':')[0]}:typed" for each in own})

    def make(folder):
        write_side_files(RECIPE, folder / "plan")
        if group[0] == "vision":
            rig.lay_out(folder, "vision")
        env = with_the_source(rig.environment(group[0]), *group[2:]) | {"DS_ACCELERATOR": "cpu"}
        rig.succeeded(rig.run(["python", SCRIPTS / "trainings.py", *typed_runs, *own], folder, env))

    training, way = run.split(":")
    folder = once(["packed trainings", *group], make) / training
    typed, found = (record_in(folder / each, int("ranks" in run)) for each in ("typed", way))
    left_out = MEANS_OF_EACH_RANK if training == "ranks_dpo" else ()
    compared = [name for name in (*typed["numbers"], "weights") if name not in left_out]
    return found | {"gaps": gaps(typed, found, **FLOAT32, only=compared), "logged": typed["numbers"].keys()}


def record_in(folder, rank):
    assert (folder / f"result-{rank}.json").exists(), (folder / "log.txt").read_text()[-3000:]
    return json.loads((folder / f"result-{rank}.json").read_text())


@runs(lambda run: True)
def test_the_weights_and_every_logged_number_are_the_typed_ones(trained):
    assert trained["logged"] >= {"loss", "grad_norm"}
    assert trained["gaps"] == []


@runs(lambda run: "-" not in run and "hybrid" not in run)
def test_no_padding_is_run(trained):
    assert trained["complaints"] == []
    assert trained["tokens"]["run"] == trained["tokens"]["real"]


@runs(lambda run: run in ("sft:packed", "ranks_sft:packed", "ranks_zero2:packed", "ranks_zero3:packed"))
def test_rows_leave_their_micro_batches(trained):
    assert [len(step) for step in trained["pieces"]] == [1, 1, 1]
    assert max(max(trained["pieces"])) <= 4


@runs(lambda run: "-" in run)
def test_after_an_error_in_packing_the_run_goes_on_without_it(trained):
    (complaint,) = trained["complaints"]

    assert "packing" in complaint
    assert "broken on purpose" in complaint


@runs(lambda run: "hybrid" in run)
def test_where_it_is_refused_pieces_hold_rows_of_like_length(trained):
    (complaint,) = trained["complaints"]

    assert "carries state along the row" in complaint
    assert trained["tokens"]["real"] < trained["tokens"]["run"]
    assert trained["tokens"]["run"] < trained["tokens"]["typed"]
