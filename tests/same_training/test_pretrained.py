"""A real model, whose large activations make bfloat16 far noisier than a random one's. It is downloaded once."""

import json
import random

import pytest

from examples.tiny import pretrained, rig
from examples.tiny.rig import succeeded
from tests.guard.checks import logged
from tests.real.checks import changed

# A CPU without bfloat16 instructions is a hundred times slower in it. A card, too, adds in float32 and rounds once.
PRODUCTS = """
import torch

def product(left, right):
    wide = torch.promote_types(left.dtype, torch.float32)
    return torch.mm(left.to(wide), right.to(wide), out=torch.empty(0, dtype=wide)).to(left.dtype)

LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("mm", product, "CPU")
"""
WORDS = "the a small large red quiet dog river house sees finds follows near under and then".split()  # noqa: SIM905


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_smollm2_in_bfloat16_is_split(trainer):
    model = pretrained.smollm2()
    draw = random.Random(0)
    with (trainer.folder / "rows.jsonl").open("w") as file:
        for place in range(12):
            answer = " ".join(draw.choices(WORDS, k=200 if place % 4 == 1 else draw.randint(5, 30)))
            turns = [{"role": "user", "content": "Say some words."}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns}), file=file)
    command = ["swift", "sft", *rig.TEXT, "--model", model, "--torch_dtype", "bfloat16", "--bf16", "true"]
    command += ["--dataset", "rows.jsonl", *rig.batch(4, 1), *rig.IN_ORDER, "--gradient_checkpointing", "false"]
    command += ["--external_plugins", "products.py"]
    (trainer.folder / "products.py").write_text(PRODUCTS)
    (trainer.folder / "alone").mkdir()
    succeeded(trainer.plain(*command, "--output_dir", "alone/out"))
    succeeded(trainer.guarded("--memory-limit", "3300MiB", "--recipe", "r.yaml", *command, "--output_dir", "out"))
    recipe = trainer.recipe()
    assert changed(recipe).keys() == {"batch_size", "grad_accum"}
    assert recipe["guard"]["steps_split"] == 3
    found, wanted = ([loss for (loss,) in logged(own, "loss")] for own in (trainer.folder, trainer.folder / "alone"))
    assert found == pytest.approx(wanted, rel=0.005)
