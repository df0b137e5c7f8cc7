"""Seeded SIGTERMs to real trainers on the CPU, each followed by --resume. Run: python -m benchmarks.preemption

A run is stopped several times, and all that it has logged must equal the log of an unbroken run, bit for bit.
A signal goes to swiftguard or to every process, at a random moment of a random step, or of the start-up.
"""

import argparse
import json
import random
import re
import statistics
import sys
import time
from pathlib import Path

from benchmarks.overhead import describe_host
from benchmarks.results import Results, print_table
from tests.preemption.jobs import Job
from tests.real.checks import processes_in

SIGNALS_IN_A_RUN = 5
STEPS = 48
COMMON = ["--max_steps", STEPS, "--dataloader_num_workers", 1, "--save_strategy", "steps", "--save_steps", 10]
SCRIPT = [*COMMON, "--eval_strategy", "steps", "--eval_steps", 7, "--save_total_limit", 1]
SWIFT = [*COMMON, "--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2]
SWIFT += ["--split_dataset_ratio", 0.1, "--eval_strategy", "steps", "--eval_steps", 7]
SETUPS = {
    "one rank": {"script": (SCRIPT, {}), "ms-swift": (SWIFT, {"swift": True})},
    "ZeRO": {
        "ms-swift, stage 2": (SWIFT, {"swift": True, "ranks": 2, "zero": 2}),
        "script, stage 3": (SCRIPT, {"ranks": 2, "zero": 3}),
        "script, stage 2": (SCRIPT, {"ranks": 2, "zero": 2}),
    },
}
PACE = 0.03  # seconds that the script adds to each forward pass, so that a signal can fall anywhere in a step


def job_of(folder, group, name):
    flags, kind = SETUPS[group][name]
    return Job(folder, *flags, **kind)


def unbroken(folder, group, name):
    logged = job_of(folder, group, name).unbroken()
    return {"lines": len(logged), "logged": logged}


def interrupted(folder, group, name, seed, signals, expected):
    job, draw = job_of(folder, group, name), random.Random(f"{group} {seed}")
    stops = []
    for _ in range(signals):
        step = job.step() + draw.randint(1, 6)
        job.start("--no-rehearse", pace=PACE)
        if draw.random() < 0.1:
            job.wait_until(lambda: "launch" in job.said)
            time.sleep(draw.uniform(0, 3))
        else:
            job.wait_until(lambda step=step: job.step() >= step)
            time.sleep(draw.uniform(0, 0.1))
        sent = time.monotonic()
        job.terminate(everyone=draw.random() < 0.5)
        code = job.finish()
        named = re.search(r"the newest checkpoint is \S+checkpoint-(\d+)", job.said)
        is_right = code == 143 and int(named[1] if named else 0) == job.step() and not processes_in(job.folder)
        stops.append((is_right, time.monotonic() - sent))
        if not is_right:
            print(job.said, file=sys.stderr)
    job.start("--no-rehearse")
    return {"equal": job.finish() == 0 and job.logged() == expected, "stops": stops}


def cost(folder, ranks):
    """Of the points at which a step could stop, timed inside a run that gets no signal."""
    job = Job(folder, "--max_steps", 300, ranks=ranks)
    job.start("--no-rehearse", timed=True)
    assert job.finish() == 0, job.said
    points = json.loads((job.folder / "times.json").read_text())
    return {"microseconds": round(1e6 * sum(map(statistics.median, points.values())))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=25, help="for each of the two groups")
    parser.add_argument("--only", choices=[*SETUPS, "cost"])
    parser.add_argument("--results", type=Path, help="a file that keeps them, so that a later call goes on")
    options = parser.parse_args()
    describe_host()
    results, runs = Results(options.results), {}
    for group in filter(lambda group: options.only in (None, group), SETUPS):
        for seed, done in enumerate(range(0, options.signals, SIGNALS_IN_A_RUN)):
            name = list(SETUPS[group])[seed % len(SETUPS[group])]
            expected = results.get(f"{group}, {name}, unbroken", unbroken, group, name)["logged"]
            signals = min(SIGNALS_IN_A_RUN, options.signals - done)
            run = results.get(f"{group}, seed {seed}, {signals}", interrupted, group, name, seed, signals, expected)
            runs.setdefault(f"{group}: {name}", []).append(run)
    rows, faults = [], 0
    for name, own in runs.items():
        right, seconds = zip(*(stop for run in own for stop in run["stops"]), strict=True)
        equal = sum(run["equal"] for run in own)
        rows.append((name, len(right), sum(right), f"{equal} of {len(own)}", f"{max(seconds):.1f} s"))
        faults += len(right) - sum(right) + len(own) - equal
    columns = (
        "",
        "SIGTERMs",
        "exit 143, last logged step saved",
        "runs that equal the unbroken one",
        "longest to exit",
    )
    print_table(columns, rows)
    for ranks in (1, 2) if options.only in (None, "cost") else ():
        print(f"a step of two micro-batches, {ranks} rank(s): {results.get(f'cost {ranks}', cost, ranks)}")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
