"""`--fastest`, from batch 1 with checkpointing, against a real run of every micro-batch with and without it.

The model is deep and narrow, so that a small batch wastes time on overhead, as it does on a GPU. The rows differ in
length, so that a large batch wastes it on padding.
"""

import json
import random
import sys
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks.attempts import SWIFTGUARD
from benchmarks.results import print_table
from examples.tiny import build, rig
from swiftguard.search.space import divisors

WINDOW, STEPS = 12, 20
GRID = [(size, checkpointing) for checkpointing in (False, True) for size in divisors(WINDOW)]
COLUMNS = ("batch", "checkpointing", "rows a second", "whole runs", "of the best", "times chosen")
MODEL = "import build, pathlib; build.save_text_model(pathlib.Path('narrow'), hidden=64, layers=6, vocabulary=2048)"
SWEEP = """
import json, sys
from swift.pipelines import sft_main

for arguments in json.loads(sys.argv[1]):
    sft_main(arguments)
"""


def arguments(size, checkpointing):
    model = ["--model", str(rig.ENVS / "tiny/narrow"), *rig.TEXT[2:]]
    settings = [*rig.batch(size, WINDOW // size), "--gradient_checkpointing", str(checkpointing)]
    output = ["--save_strategy", "no", "--output_dir", f"out-{size}-{checkpointing}"]
    return [*model, "--dataset", "rows.jsonl", *settings, *output]


def launch(folder, argv):
    rng = random.Random(0)
    rows = [build.chat(rng, 6, int(rng.lognormvariate(3.5, 0.7))) for _ in range(WINDOW * STEPS)]
    build.save_rows(Path(folder, "rows.jsonl"), rows)
    result = rig.run(argv, folder, rig.environment("peers"))
    if result.returncode:
        sys.exit(result.stderr[-2000:])


def sweep(folder, repeat):
    """Every setting trains on the same rows, in an order that differs from one repeat to the next."""
    order = random.Random(repeat).sample(GRID, len(GRID))
    launch(folder, ["python", "-c", SWEEP, json.dumps([arguments(*settings) for settings in order])])
    return {"settings": len(GRID), "seconds a step": [step_seconds(folder, *settings) for settings in GRID]}


def step_seconds(folder, size, checkpointing):
    """ms-swift logs the running mean. The first step warms up, and is left out."""
    (log,) = Path(folder).glob(f"out-{size}-{checkpointing}/*/logging.jsonl")
    means = [entry["train_speed(s/it)"] for entry in map(json.loads, log.read_text().splitlines()) if "loss" in entry]
    return [later - earlier for earlier, later in pairwise(step * mean for step, mean in enumerate(means, 1))]


def choice(folder):
    launch(folder, [*SWIFTGUARD, "search", "--fastest", "--recipe", "r.yaml", "swift", "sft", *arguments(1, True)])
    settings = yaml.safe_load(Path(folder, "r.yaml").read_text())["settings"]
    return {"chosen": [settings["batch_size"], settings["checkpointing"]]}


def speed(seconds):
    return WINDOW * len(seconds) / sum(seconds)


def compare(repeats, pool, results):
    models = rig.ENVS / "tiny"
    if not (models / "narrow/tokenizer_config.json").exists():
        models.mkdir(exist_ok=True)
        env = rig.environment("peers") | {"PYTHONPATH": str(rig.BUILD.parent)}
        rig.run(["python", "-c", MODEL], models, env, check=True)
    sweeps = [pool.submit(results.get, f"sweep, {repeat}", sweep, repeat) for repeat in range(repeats)]
    choices = [pool.submit(results.get, f"--fastest, {repeat}", choice) for repeat in range(repeats)]
    runs = dict(zip(GRID, zip(*(future.result()["seconds a step"] for future in sweeps), strict=True), strict=True))
    chosen = [tuple(future.result()["chosen"]) for future in choices]
    # Other work on the host only ever adds time, so each step counts with its least time over the repeats.
    speeds = {settings: speed([min(step) for step in zip(*own, strict=True)]) for settings, own in runs.items()}

    def row(settings):
        whole_runs = sorted(map(speed, runs[settings]))
        spread, share = f"{whole_runs[0]:.1f}–{whole_runs[-1]:.1f}", speeds[settings] / max(speeds.values())
        return *settings, f"{speeds[settings]:.1f}", spread, f"{share:.0%}", chosen.count(settings)

    print("\n### --fastest\n")
    print_table(COLUMNS, map(row, GRID))
