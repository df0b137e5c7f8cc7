"""Real ms-swift on emulated cards that cannot hold the model."""

from pathlib import Path

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.emulator import Card
from tests.cuda.scenarios import assert_peak_holds
from tests.emulator import hollow
from tests.emulator.workspace import TINY, command
from tests.guard.checks import assert_same_training, starts
from tests.streaming.adapters import assert_same_adapter

pytestmark = [pytest.mark.trainer(env="vision"), pytest.mark.extended]
SCRIPTS = Path(__file__).with_name("scripts")
SMALL = Card(1400, context_mib=1092)  # leaves 180 MiB, and the tall model takes 184
EVERY_TWO_STEPS = ["--eval_strategy", "steps", "--eval_steps", 2, "--save_strategy", "steps", "--save_steps", 2]
TALL = [*TINY, "--model", "./tall", "--dataset", "rows.jsonl", "--val_dataset", "held-out.jsonl", *rig.batch(2, 1)]
TALL += [*EVERY_TWO_STEPS, "--learning_rate", "1e-3", "--lora_rank", 2]


def with_the_tall_model(workspace):
    rig.link_output(workspace.folder, SCRIPTS / "tall.py", env=rig.environment("vision"))
    return workspace


def test_it_is_the_resident_training_through_a_redone_step_and_a_resume(cards):
    resident, small = (with_the_tall_model(cards(card, shapes=False)) for card in (8, SMALL))
    succeeded(resident.plain(*TALL))
    result = succeeded(small.guarded("--recipe", "r.yaml", "--headroom", 3, *TALL))
    recipe = small.recipe()
    assert starts(result) == 2
    assert 1 < recipe["plan"]["streamed_layers"] < 12
    assert_same_training(small.folder, resident.folder, 1e-5)
    (wanted,) = resident.folder.glob("out/*/checkpoint-4")
    assert_same_adapter(*small.folder.glob("out/*/checkpoint-4"), wanted, 1e-5)

    (checkpoint,) = small.folder.glob("out/*/checkpoint-2")
    again = ["--output_dir", "again", "--resume_from_checkpoint", checkpoint]
    again += ["--external_plugins", SCRIPTS / "fill_the_card.py"]
    result = succeeded(small.plain(*recipe["command"], *again, env=recipe["env"]))
    assert "step 4 ran out of memory, and is done again with every layer streamed" in result.stderr
    assert_same_adapter(*small.folder.glob("again/*/checkpoint-4"), wanted, 1e-5)


def trains_in_two_launches(workspace, typed, steps):
    result = succeeded(workspace.guarded("--recipe", "r.yaml", *typed))
    recipe = workspace.recipe()
    assert starts(result) <= 2
    assert (recipe["evidence"], recipe["data_loss"]["rows"]) == ("worst-case", 0)
    assert len(rig.logged_steps(workspace.folder / "out")) == steps
    alone = succeeded(workspace.plain(*recipe["command"], "--output_dir", "alone", env=recipe["env"]))
    assert "ran out of memory" not in alone.stderr
    assert len(rig.logged_steps(workspace.folder / "alone")) == steps
    return recipe


@pytest.mark.parametrize(("model", "gib", "most"), [("14b", 24, 28), ("14b", 12, 48), ("32b", 24, 56)])
def test_a_model_that_is_larger_than_the_card_trains(cards, model, gib, most):
    workspace = cards(gib)
    workspace.write_rows("rows.jsonl", [*hollow.uneven(7, 400, 1500), 2048])
    recipe = trains_in_two_launches(workspace, command(f"qwen2.5-{model}", "rows.jsonl", 1, 4), 2)
    assert recipe["plan"]["streamed_layers"] <= most
    assert_peak_holds(workspace)


def test_a_row_of_100000_tokens_is_kept_on_24_gib(cards):
    workspace = cards(24)
    workspace.write_rows("rows.jsonl", [*hollow.uneven(3, 300, 1500), 100_003])
    recipe = trains_in_two_launches(workspace, command("qwen2.5-7b", "rows.jsonl", 1, 2, "--max_length", 131072), 2)
    assert recipe["settings"]["streamed_layers"]
