"""`--fastest`, from batch 1 with checkpointing, against a real run of every micro-batch with and without it."""

import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks.attempts import SWIFTGUARD
from benchmarks.results import print_table
from examples.tiny import build, rig
from swiftguard.probe.cost import divisors

STEPS = 20
COLUMNS = ("batch", "checkpointing", "rows a second", "whole runs", "of the best", "times chosen")
SWEEP = """
import json, sys
from swift.pipelines import sft_main

for arguments in json.loads(sys.argv[1]):
    sft_main(arguments)
"""


@dataclass(frozen=True)
class Workload:
    model: str  # a kind that build.py knows
    window: int
    answer_length: Callable

    @property
    def grid(self):
        return [(size, checkpointing) for checkpointing in (False, True) for size in divisors(self.window)]

    def arguments(self, size, checkpointing):
        settings = [*rig.batch(size, self.window // size), "--gradient_checkpointing", str(checkpointing)]
        output = ["--save_strategy", "no", "--output_dir", f"out-{size}-{checkpointing}"]
        return ["--model", f"./{self.model}", *rig.TEXT[2:], "--dataset", "rows.jsonl", *settings, *output]

    def launch(self, folder, argv):
        rig.lay_out(folder, self.model)
        rng = random.Random(0)
        rows = [build.chat(rng, 6, self.answer_length(rng)) for _ in range(self.window * STEPS)]
        build.save_rows(Path(folder, "rows.jsonl"), rows)
        result = rig.run(argv, folder, rig.environment("peers"))
        if result.returncode:
            sys.exit(result.stderr[-2000:])


WORKLOADS = {  # a small batch wastes time on overhead, and a large one on padding
    "uneven rows": Workload("narrow", 12, lambda rng: int(rng.lognormvariate(3.5, 0.7))),
    "short rows": Workload("deep", 8, lambda rng: rng.randint(4, 30)),
}


def sweep(folder, workload, repeat):
    """Every setting trains on the same rows, in an order that differs from one repeat to the next."""
    grid = workload.grid
    order = random.Random(repeat).sample(grid, len(grid))
    workload.launch(folder, ["python", "-c", SWEEP, json.dumps([workload.arguments(*settings) for settings in order])])
    return {"settings": len(grid), "seconds a step": [step_seconds(folder, *settings) for settings in grid]}


def step_seconds(folder, size, checkpointing):
    """ms-swift logs the running mean. The first step warms up, and is left out."""
    (log,) = Path(folder).glob(f"out-{size}-{checkpointing}/*/logging.jsonl")
    means = [entry["train_speed(s/it)"] for entry in map(json.loads, log.read_text().splitlines()) if "loss" in entry]
    return [later - earlier for earlier, later in pairwise(step * mean for step, mean in enumerate(means, 1))]


def choice(folder, workload):
    command = ["swift", "sft", *workload.arguments(1, True)]
    workload.launch(folder, [*SWIFTGUARD, "search", "--fastest", "--recipe", "r.yaml", *command])
    settings = yaml.safe_load(Path(folder, "r.yaml").read_text())["settings"]
    return {"chosen": [settings["batch_size"], settings["checkpointing"]]}


def compare(name, repeats, pool, results):
    workload, grid = WORKLOADS[name], WORKLOADS[name].grid
    sweeps = [pool.submit(results.get, f"{name}, sweep, {n}", sweep, workload, n) for n in range(repeats)]
    choices = [pool.submit(results.get, f"{name}, --fastest, {n}", choice, workload) for n in range(repeats)]
    runs = dict(zip(grid, zip(*(future.result()["seconds a step"] for future in sweeps), strict=True), strict=True))
    chosen = [tuple(future.result()["chosen"]) for future in choices]

    def speed(seconds):
        return workload.window * len(seconds) / sum(seconds)

    # Other work on the host only ever adds time, so each step counts with its least time over the repeats.
    speeds = {settings: speed([min(step) for step in zip(*own, strict=True)]) for settings, own in runs.items()}

    def row(settings):
        whole_runs = sorted(map(speed, runs[settings]))
        spread, share = f"{whole_runs[0]:.1f}–{whole_runs[-1]:.1f}", speeds[settings] / max(speeds.values())
        return *settings, f"{speeds[settings]:.1f}", spread, f"{share:.1%}", chosen.count(settings)

    print(f"\n### --fastest, {name}\n")
    print_table(COLUMNS, map(row, grid))
