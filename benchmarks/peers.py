"""The time from typing a command to a finished, correct run: swiftguard beside what people would use instead.

The limit is the right settings, launched directly.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from statistics import median

from benchmarks import step_cost
from benchmarks.attempts import WORKLOADS, Attempt, Run
from benchmarks.results import Results, print_table

LIMIT = "right settings, directly"
METHODS = {
    LIMIT: Attempt.direct,
    "swiftguard": Attempt.swiftguard,
    "swiftguard, remembered": Attempt.remembered,
    "swiftguard --no-rehearse": Attempt.no_rehearsal,
    "auto_find_batch_size": Attempt.auto_find,
    "halving by hand": Attempt.halving,
    "Lightning Tuner": Attempt.lightning,
}
REPEATED = tuple(METHODS)[:3]
COLUMNS = (
    "method",
    "runs",
    "time ÷ limit",
    "spread",
    "overhead",
    "launches",
    "steps wasted",
    "effective batch",
    "gap in loss",
)


def applies(workload, method):
    if workload == "fits":
        return method not in ("halving by hand", "auto_find_batch_size")  # with no OOM, both are the direct run
    return method != "swiftguard, remembered" and (workload, method) != ("large images", "Lightning Tuner")


def attempt(folder, workload, method):
    return asdict(METHODS[method](Attempt(WORKLOADS[workload], folder)))


def compare(options, pool, results):
    names = options.workload or list(WORKLOADS)
    cases = [
        (name, method, repeat)
        for repeat in range(max(options.repeats, options.peer_repeats))
        for name in names
        for method in METHODS
        if applies(name, method) and repeat < (options.repeats if method in REPEATED else options.peer_repeats)
    ]
    measured = list(pool.map(lambda case: Run(**results.get(", ".join(map(str, case)), attempt, *case[:2])), cases))
    for name in names:
        runs = {}
        for (workload, method, _), run in zip(cases, measured, strict=True):
            if workload == name:
                runs.setdefault(method, []).append(run)
        report(name, runs)


def report(name, runs):
    limit = runs[LIMIT]
    if not all(run.finished for run in limit):
        sys.exit(f"{name}: the right settings did not finish on this machine, so there is no limit")
    seconds = median(run.seconds for run in limit)
    start_up, training = median(run.start_up for run in limit), median(run.training_seconds for run in limit)
    print(f"\n### {name}\n\nThe limit is {seconds:.0f} s: {start_up:.0f} s to start, {training:.0f} s of training.\n")
    print_table(COLUMNS, [row(method, own, limit) for method, own in runs.items()])


def row(method, runs, limit):
    """Times are medians, and counts the worst of the runs. Overhead is all but the training that was kept."""
    overheads = [run.seconds - run.training_seconds for run in runs if run.finished and run.training_seconds]
    # Each against the limit of its own round, since a machine's speed drifts.
    ratios, reference = [run.seconds / its.seconds for run, its in zip(runs, cycle(limit))], limit[0]
    failures = sum(not run.finished for run in runs)
    batches = {run.effective_batch for run in runs} - {None, reference.effective_batch}
    comparable = [run.losses for run in runs if len(run.losses) == len(reference.losses)]
    gaps = [abs(mine - its) for losses in comparable for mine, its in zip(losses, reference.losses, strict=True)]
    return (
        method,
        f"{len(runs)}, {failures} failed" if failures else len(runs),
        f"{median(ratios):.2f}",
        f"{min(ratios):.2f}–{max(ratios):.2f}" if len(runs) > 1 and method != LIMIT else "",
        f"{median(overheads):.1f} s" if overheads else "",
        max(run.launches for run in runs),
        max(run.wasted for run in runs),
        f"{reference.effective_batch} → {min(batches)}" if batches else "held" * (failures < len(runs)),
        f"{max(gaps):.0e}".replace("0e+00", "0") if gaps else "",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["compare", "step"])
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="of the limit and of swiftguard")
    parser.add_argument("--peer-repeats", type=int, default=3, help="of the other methods")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side; give each a core")
    parser.add_argument("--results", type=Path, help="keep each measurement in this file, and skip those it holds")
    options = parser.parse_args()
    results = Results(options.results)
    with ThreadPoolExecutor(options.jobs) as pool:
        if options.only in (None, "compare"):
            compare(options, pool, results)
        if options.only in (None, "step"):
            step_cost.compare(pool, results)


if __name__ == "__main__":
    main()
