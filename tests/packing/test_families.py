"""Tiny models of many families get the typed gradient from packing, or are refused it."""

import json

import pytest

from examples.tiny import rig
from swiftguard.emulator import Card
from tests.emulator.workspace import EmulatedWorkspace
from tests.packing.conftest import ROOT, SCRIPTS, with_the_source

REAL_TOKENS = 257  # in the step of scripts/families.py, whose pieces may hold 140
PACKED = [
    *("llama", "gpt2", "window", "soft_capping", "sinks", "experts", "latent"),
    *("qwen2_vl", "qwen3_vl", "llava", "full", "reentrant", "left_padding"),
]
REFUSED = {
    "linear_attention": "carries state along the row",
    "convolutions": "carries state along the row",
    "balanced_experts": "the router's loss",
    "chunks": "neither causal nor a sliding window",
    "dynamic_rope": "positions follow the length",
    "images_seen_both_ways": "not given a plain mask",
    "a_leak_within_rounding": "changing one row would change another's loss",
    "labels_on_padding": "a label is predicted from padding",
}
BY_THE_KERNEL = ["llama", "window", "deep_window", "qwen2_vl"]
ON_THE_CARD = [*BY_THE_KERNEL, "soft_capping", "deep_soft_capping"]

on_the_cpu = pytest.mark.trainer(env="swift4")


def on_the_card(test):
    return pytest.mark.extended(pytest.mark.trainer(env="vision")(test))


def result_in(folder, case):
    result = json.loads((folder / f"{case}.json").read_text())
    assert "error" not in result, result["error"]
    return result


@pytest.fixture
def cpu(once):
    def make(folder):
        argv = ["python", SCRIPTS / "families.py", "cpu", *PACKED, *REFUSED]
        rig.succeeded(rig.run(argv, folder, with_the_source(rig.environment("swift4"))))

    return once("packed families", make)


@pytest.fixture
def card(once):
    def make(folder):
        workspace = EmulatedWorkspace(folder, Card(8192), shapes=False)
        argv = ["python", SCRIPTS / "families.py", "cuda", *ON_THE_CARD]
        rig.succeeded(workspace.plain(*argv, env=with_the_source(workspace.env)))

    return once("packed families on a card", make)


def assert_packed(result, tolerance):
    assert result["refusal"] == ""
    assert result["loss_gap"] < tolerance
    assert result["gap"] < tolerance
    assert result["tokens"] == REAL_TOKENS
    assert [moved > 0 for moved in result["moved"]] == [False, True, False, False]  # the logits, as row 2 is changed


@on_the_cpu
@pytest.mark.parametrize("case", PACKED)
def test_packed_rows_give_the_typed_gradient_and_never_see_each_other(cpu, case):
    assert_packed(result_in(cpu, case), 1e-5)


@on_the_cpu
def test_the_rows_of_two_micro_batches_fill_the_fewest_pieces(cpu):
    assert result_in(cpu, "llama")["pieces"] == 2


@on_the_cpu
@pytest.mark.parametrize("case", REFUSED)
def test_the_check_refuses_what_packing_would_change(cpu, case):
    assert REFUSED[case] in result_in(cpu, case)["refusal"]


@on_the_card
@pytest.mark.parametrize("case", ON_THE_CARD)
def test_on_a_card_in_bfloat16_the_kernel_runs_where_attention_is_plain(card, case):
    result = result_in(card, case)

    assert_packed(result, 0.03)
    assert (result["kernels"] > 0) == (case in BY_THE_KERNEL)


@on_the_card
@pytest.mark.parametrize("case", ["window", "soft_capping"])
def test_no_layer_makes_the_host_wait_for_the_card(card, case):
    shallow = result_in(card, case)

    assert len(shallow["waits_with_one_in_a_layer"]) > len(shallow["waits"])  # so the count would show it
    assert result_in(card, f"deep_{case}")["waits"] == shallow["waits"]


@on_the_card
@pytest.mark.parametrize("case", ["llama", "window", "soft_capping"])
def test_packing_itself_never_waits_for_the_card(card, case):
    assert [name for name in result_in(card, case)["waits"] if name.startswith(str(ROOT / "swiftguard"))] == []
