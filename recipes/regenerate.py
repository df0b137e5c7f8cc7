"""Measure the recipes in this folder again, with real ms-swift. `make recipes` runs it."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.tiny import rig
from swiftguard.emulator import Card
from swiftguard.store.recipe import read_recipe, write_recipe
from tests.emulator import hollow
from tests.emulator.workspace import EmulatedWorkspace

HERE = Path(__file__).resolve().parent
CARDS_GIB = [
    (f"Qwen/Qwen2.5-{size}", gib) for size, cards in (("7B", (24, 40, 80)), ("14B", (48, 80))) for gib in cards
]
LONGEST = 8192
LORA = (
    f"--model_type qwen2 --template qwen {rig.OFFLINE} --tuner_type lora --torch_dtype bfloat16 --dataset train.jsonl "
    f"--max_length {LONGEST} --num_train_epochs 1 --output_dir out"
)


def on_the_cpu(folder):
    rig.lay_out(folder)
    plan = shutil.copy(HERE / "plan.yaml", folder)
    night = [sys.executable, "-m", "swiftguard", "nightly", "--address", "local", plan]
    if subprocess.run(night, env=rig.environment("swift4")).returncode:
        sys.exit("the night failed, so its recipes were left as they are")
    for path in (folder / "nightly/recipes").glob("*.yaml"):
        yield path.name, with_relative_paths(read_recipe(path).document)


def with_relative_paths(recipe):
    """So that its side files are written wherever it is used."""
    side_dir = rf'{re.escape(recipe["workdir"])}/[^":]*\.files/'
    anywhere = {key: value for key, value in recipe.items() if key != "written_to"}
    return json.loads(re.sub(side_dir, "recipe.files/", json.dumps(anywhere)))


def on_emulated_cards(folder):
    for model, gib in CARDS_GIB:
        short_name = Path(model).name.lower()
        workspace = EmulatedWorkspace(folder / f"{short_name}-{gib}", Card(gib * 1024))
        # The hollow model lies where the hub's name points, so that the command is one that a user can run.
        (workspace.folder / model).parent.mkdir()
        (workspace.folder / model).symlink_to(workspace.folder / short_name)
        workspace.write_rows("train.jsonl", [*hollow.uneven(63, 600, 4096), LONGEST - 8])
        typed = ["swift", "sft", "--model", model, *LORA.split(), *rig.batch(4, 4)]
        rig.succeeded(workspace.guarded("search", "--recipe", "r.yaml", *typed))
        recipe = with_relative_paths(workspace.recipe())
        write_recipe(workspace.folder / "recipe.yaml", recipe)
        rig.succeeded(workspace.guarded("export", "recipe.yaml", "--output", "train.sh"))
        rig.succeeded(workspace.plain("bash", "train.sh"))
        yield f"{short_name}-lora--emulated-{gib}gib.yaml", recipe


def main():
    parts = {"cpu": on_the_cpu, "emulated": on_emulated_cards}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    os.environ.pop("PYTHONPATH", None)  # a recipe would keep it
    for part in [only] if only else parts:
        with tempfile.TemporaryDirectory() as folder:
            measured = dict(parts[part](Path(folder)))
        for old in HERE.glob(f"*--{part}-*.yaml"):
            old.unlink()
        for name, recipe in measured.items():
            write_recipe(HERE / name, {**recipe, "workdir": "."})


if __name__ == "__main__":
    main()
