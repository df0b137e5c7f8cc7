"""The time from typing a command to a finished, correct run: swiftguard beside what people would use instead.

The limit is the right settings, launched directly. `--fastest` is held against an exhaustive search.
"""

import argparse
import json
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import median

import yaml

from benchmarks.attempts import WINDOW, WORKLOADS, Attempt, Run, Workload, reported
from swiftguard.search.space import divisors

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
ROOMY = Workload("plain.jsonl", typed=(1, WINDOW, 1), limit_mib=8000)
GRID = [(size, checkpointing) for checkpointing in (False, True) for size in divisors(WINDOW)]
COLUMNS = ("method", "runs", "time ÷ limit", "spread", "launches", "steps wasted", "effective batch", "gap in loss")


class Results:
    """Measurements by name. With a file, a benchmark that was stopped goes on where it was."""

    def __init__(self, path):
        self._path, self._lock = path, threading.Lock()
        self._values = dict(map(json.loads, path.read_text().splitlines())) if path and path.exists() else {}

    def get(self, name, measure, *arguments):
        if name not in self._values:
            with tempfile.TemporaryDirectory() as folder:
                self._values[name] = value = measure(folder, *arguments)
            print(f"{name}: {value.get('seconds', value)}", file=sys.stderr, flush=True)
            if self._path:
                with self._lock, self._path.open("a") as file:
                    print(json.dumps([name, value]), file=file)
        return self._values[name]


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
    start_up = median(run.seconds - run.training_seconds for run in limit)
    print(f"\n### {name}: the limit is {seconds:.0f} s, of which {start_up:.0f} s are start-up and exit\n")
    for cells in (
        COLUMNS,
        ["---"] * len(COLUMNS),
        *(row(method, own, seconds, limit[0]) for method, own in runs.items()),
    ):
        print(f"| {' | '.join(map(str, cells))} |")


def row(method, runs, seconds, reference):
    """Apart from the time, each cell is the worst of the runs."""
    ratios = [run.seconds / seconds for run in runs]
    failures = sum(not run.finished for run in runs)
    batches = {run.effective_batch for run in runs} - {None, reference.effective_batch}
    comparable = [run.losses for run in runs if len(run.losses) == len(reference.losses)]
    gaps = [abs(mine - its) for losses in comparable for mine, its in zip(losses, reference.losses, strict=True)]
    return (
        method,
        f"{len(runs)}, {failures} failed" if failures else len(runs),
        f"{median(ratios):.2f}",
        f"{min(ratios):.2f}–{max(ratios):.2f}" if len(runs) > 1 else "",
        max(run.launches for run in runs),
        max(run.wasted for run in runs),
        f"{reference.effective_batch} → {min(batches)}" if batches else "held" * (failures < len(runs)),
        f"{max(gaps):.0e}".replace("0e+00", "0") if gaps else "",
    )


def speed_of(folder, size, checkpointing):
    more = ["--gradient_checkpointing", checkpointing, "--max_steps", 25, "--save_strategy", "no"]
    result = Attempt(ROOMY, folder).launch(ROOMY.command((size, WINDOW // size, 1), *more))
    return {"rows a second": reported(result, "train_samples_per_second")}


def choice_of_fastest(folder):
    Attempt(ROOMY, folder).guarded("search", "--fastest", "--recipe", "r.yaml")
    settings = yaml.safe_load(Path(folder, "r.yaml").read_text())["settings"]
    return {knob: settings[knob] for knob in ("batch_size", "checkpointing")}


def fastest(options, pool, results):
    repeats = range(options.repeats)
    choices = [pool.submit(results.get, f"--fastest, {repeat}", choice_of_fastest) for repeat in repeats]
    samples = {
        (settings, repeat): pool.submit(results.get, f"speed, {settings}, {repeat}", speed_of, *settings)
        for repeat in repeats
        for settings in GRID
    }
    speeds = {settings: [samples[settings, n].result()["rows a second"] for n in repeats] for settings in GRID}
    best = max(map(median, speeds.values()))
    chosen = [tuple(choice.result().values()) for choice in choices]
    print("\n### --fastest\n\n| batch | checkpointing | rows a second | spread | of the best | times chosen |")
    print("|---" * 6 + "|")
    for settings, own in speeds.items():
        cells = (*settings, f"{median(own):.1f}", f"{min(own):.1f}–{max(own):.1f}", f"{median(own) / best:.1%}")
        print(f"| {' | '.join(map(str, cells))} | {chosen.count(settings)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["compare", "fastest"])
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="of the limit, swiftguard and the exhaustive search")
    parser.add_argument("--peer-repeats", type=int, default=3, help="of the other methods")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side; give each a core")
    parser.add_argument("--results", type=Path, help="keep each measurement in this file, and skip those it holds")
    options = parser.parse_args()
    results = Results(options.results)
    with ThreadPoolExecutor(options.jobs) as pool:
        if options.only != "fastest":
            compare(options, pool, results)
        if options.only != "compare":
            fastest(options, pool, results)


if __name__ == "__main__":
    main()
