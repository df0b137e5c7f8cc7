"""`--fastest`, from batch 1 with checkpointing, against a real run of every micro-batch with and without it.

The model is deep and narrow, so that a small batch wastes time on overhead, as it does on a GPU. The rows differ in
length, so that a large batch wastes it on padding.
"""

import random
import sys
from pathlib import Path
from statistics import median

import yaml

from benchmarks.attempts import SWIFTGUARD, reported
from benchmarks.results import print_table
from examples.tiny import build, rig
from swiftguard.search.space import divisors

WINDOW, STEPS = 12, 30
GRID = [(size, checkpointing) for checkpointing in (False, True) for size in divisors(WINDOW)]
COLUMNS = ("batch", "checkpointing", "rows a second", "spread", "of the best", "times chosen")
MODEL = "import build, pathlib; build.save_text_model(pathlib.Path('narrow'), hidden=64, layers=6, vocabulary=2048)"


def launch(folder, prefix, size, checkpointing):
    env, rng = rig.environment("peers"), random.Random(0)
    model = rig.ENVS / "tiny/narrow"
    if not (model / "tokenizer_config.json").exists():
        model.parent.mkdir(exist_ok=True)
        rig.run(["python", "-c", MODEL], model.parent, env | {"PYTHONPATH": str(rig.BUILD.parent)}, check=True)
    rows = [build.chat(rng, 6, int(rng.lognormvariate(3.5, 0.7))) for _ in range(WINDOW * STEPS)]
    build.save_rows(Path(folder, "rows.jsonl"), rows)
    flags = ["--model", model, "--dataset", "rows.jsonl", "--gradient_checkpointing", checkpointing]
    command = ["swift", "sft", *rig.TEXT[2:], *flags, *rig.batch(size, WINDOW // size), "--save_strategy", "no"]
    result = rig.run([*prefix, *command], folder, env)
    if result.returncode:
        sys.exit(result.stderr[-2000:])
    return result


def speed_of(folder, size, checkpointing):
    return {"rows a second": reported(launch(folder, [], size, checkpointing), "train_samples_per_second")}


def choice(folder):
    launch(folder, [*SWIFTGUARD, "search", "--fastest", "--recipe", "r.yaml"], 1, True)
    settings = yaml.safe_load(Path(folder, "r.yaml").read_text())["settings"]
    return {"chosen": [settings["batch_size"], settings["checkpointing"]]}


def compare(repeats, pool, results):
    choices = [pool.submit(results.get, "--fastest, 0", choice)]
    choices[0].result()  # alone, since it builds the model
    choices += [pool.submit(results.get, f"--fastest, {repeat}", choice) for repeat in range(1, repeats)]
    samples = {settings: [] for settings in GRID}
    for repeat in range(repeats):
        for settings in GRID:
            samples[settings].append(pool.submit(results.get, f"speed, {settings}, {repeat}", speed_of, *settings))
    speeds = {settings: [future.result()["rows a second"] for future in own] for settings, own in samples.items()}
    chosen = [tuple(future.result()["chosen"]) for future in choices]
    best = max(map(median, speeds.values()))

    def row(settings, own):
        share = f"{median(own) / best:.0%}"
        return *settings, f"{median(own):.1f}", f"{min(own):.1f}–{max(own):.1f}", share, chosen.count(settings)

    print("\n### --fastest\n")
    print_table(COLUMNS, [row(settings, own) for settings, own in speeds.items()])
