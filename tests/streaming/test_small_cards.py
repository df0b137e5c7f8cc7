"""Real ms-swift on emulated cards that cannot hold the model."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.emulator import Card
from tests.cuda.scenarios import assert_peak_holds
from tests.emulator import hollow
from tests.emulator.workspace import TINY, command
from tests.guard.checks import assert_same_training, starts
from tests.real.checks import two_ranks
from tests.streaming.adapters import assert_same_adapter

pytestmark = [pytest.mark.trainer(env="vision"), pytest.mark.extended]
SCRIPTS = Path(__file__).with_name("scripts")
EVERY_TWO_STEPS = ["--eval_strategy", "steps", "--eval_steps", 2, "--save_strategy", "steps", "--save_steps", 2]


class Kind(NamedTuple):
    flags: str
    room_mib: int = 180  # the tall model takes 184
    data: str = ""
    task: str = "sft"
    ranks: int = 1
    headroom: int = 3  # it must leave some layers resident, for the redone step to give up

    def command(self):
        data = ["--dataset", f"rows{self.data}.jsonl", "--val_dataset", f"held-out{self.data}.jsonl"]
        rest = [*EVERY_TWO_STEPS, *rig.batch(2 // self.ranks, 1), "--learning_rate", "1e-3", "--lora_rank", 2]
        rest += ["--adam_epsilon", "1e-4"]  # or Adam would blow up the rounding of a gradient that is nearly zero
        return ["swift", self.task, *TINY[2:], *data, *rest, *self.flags.split(), "--external_plugins", "gloo.py"]


KINDS = {
    "sft": Kind("--model ./tall"),
    "dpo": Kind("--model ./tall --rlhf_type dpo", data="-pairs", task="rlhf"),
    "qlora": Kind("--model ./taller --quant_method bnb --quant_bits 4", room_mib=100, headroom=1),
    "vision": Kind(
        "--model ./tall-vl --model_type qwen2_vl --template qwen2_vl --lora_rank 1", room_mib=280, data="-images"
    ),
    "ddp": Kind("--model ./tall --ddp_backend gloo", ranks=2),
}


def with_the_tall_models(workspace):
    rig.link_output(workspace.folder, SCRIPTS / "tall.py", env=rig.environment("vision"))
    (workspace.folder / "site").mkdir()  # ms-swift imports bitsandbytes before any plugin
    shutil.copy(SCRIPTS / "plain_bitsandbytes.py", workspace.folder / "site/sitecustomize.py")
    return workspace


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_it_is_the_resident_training_through_a_redone_step_and_a_resume(cards, kind):
    card = Card(1400, context_mib=1272 - kind.room_mib)  # transformers cannot load onto one of under 1.2 GiB
    resident, small = (with_the_tall_models(cards(*[own] * kind.ranks, shapes=False)) for own in (8, card))
    env = {"PYTHONPATH": f"site:{rig.ENVS / 'bitsandbytes'}", **(two_ranks() if kind.ranks > 1 else {})}
    env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # or so small a card would get a launch to try that
    succeeded(resident.plain(*kind.command(), env=env))
    result = succeeded(small.guarded("--recipe", "r.yaml", "--headroom", kind.headroom, *kind.command(), env=env))
    recipe = small.recipe()
    assert starts(result) == 2
    assert recipe["settings"]["streamed_layers"]
    assert_same_training(small.folder, resident.folder, 1e-5, rounding=1e-5)
    (wanted,) = resident.folder.glob("out/*/checkpoint-4")
    assert_same_adapter(*small.folder.glob("out/*/checkpoint-4"), wanted, 1e-5)

    if kind.ranks > 1:  # peft reads a checkpoint onto the first card, where every rank then has a context
        small.emulator.install(replace(card, mib=2 * card.mib), card)
    (checkpoint,) = small.folder.glob("out/*/checkpoint-2")
    again = ["--output_dir", "again", "--resume_from_checkpoint", checkpoint]
    plugins = ["--external_plugins", "gloo.py", SCRIPTS / "fill_the_card.py"]
    env |= {"GIVES_WAY": "1"} if kind.data == "-images" else {}  # its logits alone outweigh its resident layers
    result = succeeded(small.plain(*recipe["command"], *plugins, *again, env=env | recipe["env"]))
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
    flags = ["--max_length", 131072, "--external_plugins", "large_host.py"]  # its activations take 20 GB
    recipe = trains_in_two_launches(workspace, command("qwen2.5-7b", "rows.jsonl", 1, 2, *flags), 2)
    assert recipe["settings"]["streamed_layers"]
