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
from swiftguard.runtime.shared.cost import divisors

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
    rows_per_step: int
    answer_length: Callable

    @property
    def grid(self):
        return [(size, checkpointing) for checkpointing in (False, True) for size in divisors(self.rows_per_step)]

    def arguments(self, size, checkpointing):
        settings = [*rig.batch(size, self.rows_per_step // size), "--gradient_checkpointing", str(checkpointing)]
        output = ["--save_strategy", "no", "--output_dir", f"out-{size}-{checkpointing}"]
        return ["--model", f"./{self.model}", *rig.TEXT[2:], "--dataset", "rows.jsonl", *settings, *output]

    def launch(self, folder, argv, steps=STEPS):
        rig.lay_out(folder, self.model)
        rng = random.Random(0)
        rows = [build.chat(rng, 6, self.answer_length(rng)) for _ in range(self.rows_per_step * steps)]
        build.save_rows(Path(folder, "rows.jsonl"), rows)
        result = rig.run(argv, folder, rig.environment("peers"))
        if result.returncode:
            sys.exit(result.stderr[-2000:])


WORKLOADS = {  # a small batch wastes time on overhead, and a large one on padding
    "long-tailed rows": Workload("narrow", 12, lambda rng: int(rng.lognormvariate(3.5, 0.7))),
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


def swept(name, repeats, pool, results):
    """For each setting, the seconds of each step in each repeat."""
    workload = WORKLOADS[name]
    sweeps = pool.map(
        lambda n: results.get(f"{name}, sweep, {n}", sweep, workload, n)["seconds a step"], range(repeats)
    )
    return dict(zip(workload.grid, zip(*sweeps, strict=True), strict=True))


def least_seconds(runs):
    """Other work on the host only ever adds time, so each step counts with its least time over the repeats."""
    return [min(step) for step in zip(*runs, strict=True)]


def best_settings(name, repeats, pool, results):
    runs = swept(name, repeats, pool, results)
    return min(runs, key=lambda settings: sum(least_seconds(runs[settings])))


def compare(name, repeats, pool, results):
    workload, runs = WORKLOADS[name], swept(name, repeats, pool, results)
    choices = pool.map(lambda n: results.get(f"{name}, --fastest, {n}", choice, workload), range(repeats))
    chosen = [tuple(found["chosen"]) for found in choices]

    def speed(seconds):
        return workload.rows_per_step * len(seconds) / sum(seconds)

    speeds = {settings: speed(least_seconds(own)) for settings, own in runs.items()}

    def row(settings):
        whole_runs = sorted(map(speed, runs[settings]))
        spread, share = f"{whole_runs[0]:.1f}–{whole_runs[-1]:.1f}", speeds[settings] / max(speeds.values())
        return *settings, f"{speeds[settings]:.1f}", spread, f"{share:.1%}", chosen.count(settings)

    print(f"\n### --fastest, {name}\n")
    print_table(COLUMNS, map(row, runs))
