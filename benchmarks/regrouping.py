"""A whole run under `--fastest` on long-tailed rows, against the best fixed settings of an exhaustive search."""

import time
from pathlib import Path
from statistics import median

from benchmarks import fastest
from benchmarks.attempts import SWIFTGUARD, training_seconds
from benchmarks.results import print_table
from examples.tiny import rig

NAME = "long-tailed rows"
STEPS = 420  # about two minutes at the best fixed settings
COLUMNS = ("", "runs", "whole run", "÷ best fixed", "spread", "its steps", "÷ best fixed", "spread", "gap in loss")


def whole_run(folder, settings, guard):
    workload, began = fastest.WORKLOADS[NAME], time.monotonic()
    workload.launch(folder, [*guard, "swift", "sft", *workload.arguments(*settings)], STEPS)
    losses = [loss for _, loss in rig.logged_steps(next(Path(folder).glob("out-*")))]
    return {"whole": time.monotonic() - began, "steps": training_seconds(folder), "losses": losses}


def compare(best, repeats, pool, results):
    ways = {"best fixed settings": (best, []), "--fastest": ((1, True), [*SWIFTGUARD, "--fastest"])}
    cases = [(way, repeat) for repeat in range(repeats) for way in ways]
    measured = list(pool.map(lambda c: results.get(f"{NAME}, whole, {c[0]}, {c[1]}", whole_run, *ways[c[0]]), cases))
    fixed = measured[::2]

    def cells(runs, part):
        ratios = [run[part] / its[part] for run, its in zip(runs, fixed, strict=True)]
        return (
            f"{median(run[part] for run in runs):.0f} s",
            f"{median(ratios):.2f}",
            f"{min(ratios):.2f}–{max(ratios):.2f}",
        )

    def row(way, runs):
        gap = max(abs(mine - its) for run in runs for mine, its in zip(run["losses"], fixed[0]["losses"], strict=True))
        return way, len(runs), *cells(runs, "whole"), *cells(runs, "steps"), f"{gap:.0e}"

    print(f"\n### A whole run, {NAME}\n")
    print_table(COLUMNS, map(row, ways, (fixed, measured[1::2])))
