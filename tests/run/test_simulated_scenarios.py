"""The examples that need GPUs, end to end on simulated ones."""

import shutil
from pathlib import Path

import pytest

from tests.fakes.machine import Card

SCENARIOS = Path(__file__).parents[2] / "examples" / "scenarios"


def play(machine, name, cards, gib):
    shutil.copytree(SCENARIOS / name, machine.folder, dirs_exist_ok=True)
    machine.install(*[Card(gib * 1024)] * cards)
    return machine.guard(f"--recipe r.yaml bash train.sh {cards}")


@pytest.mark.slow
@pytest.mark.parametrize("cards", [2, 1])
def test_just_too_big_is_sharded_or_offloaded(machine, cards):
    result = play(machine, "just-too-big", cards, 24)
    assert result.returncode == 0, result.stderr
    recipe = machine.recipe()
    assert recipe["settings"].get("offload", False) == (cards == 1)
    assert cards == 1 or recipe["settings"]["zero_stage"] == 3
    assert (recipe["effective_batch"], recipe["settings"]["max_length"]) == (8 * cards, 512)
    assert (machine.folder / "zero2.json").read_text() == (SCENARIOS / "just-too-big/zero2.json").read_text()
    assert machine.plain(*recipe["command"], env=recipe["env"]).returncode == 0


@pytest.mark.slow
def test_far_too_big_says_that_nothing_fits(machine):
    result = play(machine, "just-too-big", 1, 4)
    assert result.returncode == 123
    assert "it needs at least 4.00 GiB" in result.stderr


def test_fails_at_load_stops_after_one_launch(machine):
    result = play(machine, "fails-at-load", 1, 16)
    assert (result.returncode, len(machine.events("launch"))) == (123, 1), result.stderr
    verdict = result.stderr.partition("nothing fits")[2]
    assert all(words in verdict for words in ("load phase", "transformers 4.57.6", "CUDA_VISIBLE_DEVICE"))
