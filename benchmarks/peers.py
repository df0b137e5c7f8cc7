"""The time from typing a command to a finished, correct run: swiftguard beside what people would use instead.

Real ms-swift on the CPU under RLIMIT_DATA, one core a run. The limit is the right settings, launched directly.
`--only fastest` holds `--fastest` against an exhaustive search instead.
"""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from examples.tiny import build, rig
from swiftguard.search.space import divisors

SWIFTGUARD = [sys.executable, "-m", "swiftguard"]
WINDOW = 12
STEPS = 120
OOM = "can't allocate memory"


@dataclass(frozen=True)
class Workload:
    data: str
    right: tuple = (WINDOW, 1, 1)  # batch, accumulation, eval batch
    typed: tuple = (WINDOW, 1, 1)
    validation: str = ""
    right_env: dict = field(default_factory=dict)
    env: str = "peers"
    limit_mib: int = 2600
    steps: int = STEPS

    def command(self, settings, *more):
        size, accumulation, eval_size = settings
        model = rig.VISION if self.env == "vision" else rig.TEXT
        evaluation = ["--val_dataset", self.validation, "--per_device_eval_batch_size", eval_size] * bool(
            self.validation
        )
        data = ["--dataset", self.data, *rig.IN_ORDER, *evaluation]
        return ["swift", "sft", *model, *data, *rig.batch(size, accumulation), "--output_dir", "out", *more]


WORKLOADS = {
    "late OOM": Workload("at-80.jsonl", right=(3, 4, 1)),
    "fits": Workload("plain.jsonl"),
    "OOM at step 1": Workload("at-0.jsonl", right=(3, 4, 1)),
    "OOM in evaluation": Workload("plain.jsonl", (WINDOW, 1, 2), (WINDOW, 1, 8), "validation.jsonl"),
    "large images": Workload(
        "many-images.jsonl",
        (1, 8, 1),
        (1, 8, 1),
        right_env={"MAX_PIXELS": "1003520"},
        env="vision",
        limit_mib=3200,
        steps=130,
    ),
}


def prepare(folder, workload):
    rig.lay_out(folder, "vision" if workload.env == "vision" else "text")
    rows = STEPS * WINDOW
    build.save_rows(folder / "at-80.jsonl", build.with_long_row(rows, rows * 4 // 5, 480))
    build.save_rows(folder / "at-0.jsonl", build.with_long_row(rows, 0, 480))
    build.save_rows(folder / "plain.jsonl", build.short_rows(random.Random(0), rows))
    if workload.env == "vision":
        pictured = [json.loads(line) for line in (folder / "images.jsonl").read_text().splitlines()]
        small = [row for row in pictured if "small" in row["images"][0]]
        build.save_rows(folder / "many-images.jsonl", (pictured + small * workload.steps)[: workload.steps * 8])


@dataclass
class Run:
    seconds: float
    finished: bool
    launches: int
    steps: int  # all that were taken, kept or not
    effective_batch: int | None
    losses: list


class Attempt:
    """One method on one workload, in a folder of its own."""

    def __init__(self, workload, folder):
        self.workload, self.folder = workload, folder
        self.env = rig.environment(workload.env)
        self.launches, self.seconds = 0, 0.0
        prepare(folder, workload)

    def launch(self, argv, env=None, limited=True):
        began = time.monotonic()
        result = rig.run(argv, self.folder, self.env | (env or {}), self.workload.limit_mib * limited)
        self.seconds += time.monotonic() - began
        self.launches += len(re.findall(r"swiftguard: launch \d", result.stderr)) or 1
        return result

    def ended(self, result):
        steps = rig.logged_steps(self.folder / "out")
        restart = max((position for position, (step, _) in enumerate(steps) if step == 1), default=0)
        final = steps[restart:] if result.returncode == 0 else []
        size, accumulation, _ = self.workload.typed
        effective = round(size * accumulation * self.workload.steps / final[-1][0]) if final else None
        return Run(
            self.seconds, result.returncode == 0, self.launches, len(steps), effective, [loss for _, loss in final]
        )

    def direct(self):
        return self.ended(self.launch(self.workload.command(self.workload.right), self.workload.right_env))

    def swiftguard(self, *options):
        limit = ["--memory-limit", f"{self.workload.limit_mib}MiB"]
        return self.ended(
            self.launch([*SWIFTGUARD, *options, *limit, *self.workload.command(self.workload.typed)], limited=False)
        )

    def no_rehearsal(self):
        return self.swiftguard("--no-rehearse")

    def remembered(self):
        self.swiftguard("search")
        self.launches, self.seconds = 0, 0.0
        return self.swiftguard()

    def auto_find(self):
        return self.ended(self.launch(self.workload.command(self.workload.typed, "--auto_find_batch_size", "true")))

    def halving(self):
        """A person who reads the traceback: the eval batch if it names evaluation, the pixels once the batch is 1."""
        (size, accumulation, eval_size), pixels = self.workload.typed, 12_845_056
        env = {}
        while OOM in (result := self.launch(self.workload.command((size, accumulation, eval_size)), env)).stderr:
            if "evaluation_loop" in result.stderr:
                eval_size //= 2
            elif size > 1:
                size, accumulation = size // 2, accumulation * 2
            else:
                pixels //= 2
                env = {"MAX_PIXELS": str(pixels)}
        return self.ended(result)

    def lightning(self):
        workload = self.workload
        script = Path(__file__).with_name("lightning_tuner.py")
        result = self.launch(
            ["python", script, workload.data, workload.validation, workload.typed[0], workload.typed[2]]
        )
        sizes = re.findall(r"step at batch (\d+)", result.stdout)
        return Run(self.seconds, result.returncode == 0, 1, len(sizes), int(sizes[-1]) if sizes else None, [])


METHODS = {
    "right settings, directly": Attempt.direct,
    "swiftguard": Attempt.swiftguard,
    "swiftguard, remembered": Attempt.remembered,
    "swiftguard --no-rehearse": Attempt.no_rehearsal,
    "auto_find_batch_size": Attempt.auto_find,
    "halving by hand": Attempt.halving,
    "Lightning Tuner": Attempt.lightning,
}
REPEATED = tuple(METHODS)[:3]


def applies(workload, method):
    if workload == "fits":
        return method not in ("halving by hand", "auto_find_batch_size")  # with no OOM, both are the direct run
    return method != "swiftguard, remembered" and (workload, method) != ("large images", "Lightning Tuner")


def measure(case):
    workload, method = case
    with tempfile.TemporaryDirectory() as folder:
        run = METHODS[method](Attempt(WORKLOADS[workload], Path(folder)))
    print(f"{workload}, {method}: {run.seconds:.0f} s{'' if run.finished else ', failed'}", file=sys.stderr, flush=True)
    return run


def report(name, runs):
    limit = runs["right settings, directly"]
    seconds = statistics.median(run.seconds for run in limit)
    print(f"\n### {name}: the limit is {seconds:.0f} s\n")
    print("| method | runs | time ÷ limit | spread | launches | steps wasted | effective batch | largest gap in loss |")
    print("|---|---|---|---|---|---|---|---|")
    for method, own in runs.items():
        ratios, last = [run.seconds / seconds for run in own], own[-1]
        spread = f"{min(ratios):.2f}–{max(ratios):.2f}" if len(own) > 1 else ""
        comparable = len(last.losses) == len(limit[0].losses)
        gap = (
            f"{max(abs(a - b) for a, b in zip(last.losses, limit[0].losses, strict=True)):.0e}" if comparable else "n/a"
        )
        kept = len(last.losses) if last.losses or not last.finished else -(-STEPS * WINDOW // last.effective_batch)
        ratio = f"{statistics.median(ratios):.2f}" if last.finished else f"failed at {ratios[-1]:.2f}"
        held = "held" if last.effective_batch == limit[0].effective_batch else last.effective_batch or ""
        print(
            "", method, len(own), ratio, spread, last.launches, last.steps - kept, held, gap, "", sep=" | ", flush=True
        )


def compare(options, pool):
    for name in options.workload or WORKLOADS:
        rounds = [
            (name, method)
            for repeat in range(options.repeats)
            for method in METHODS
            if applies(name, method) and (repeat < options.peer_repeats or method in REPEATED)
        ]
        yield name, [(method, pool.submit(measure, (name, method))) for _, method in rounds]


def fastest(options, pool):
    workload = Workload("plain.jsonl", limit_mib=8000)

    def rows_a_second(settings):
        size, checkpointing = settings
        with tempfile.TemporaryDirectory() as folder:
            more = ["--gradient_checkpointing", checkpointing, "--max_steps", 25, "--save_strategy", "no"]
            result = Attempt(workload, Path(folder)).launch(workload.command((size, WINDOW // size, 1), *more))
        return float(re.search(r"'train_samples_per_second': '?([\d.]+)", result.stdout)[1])

    with tempfile.TemporaryDirectory() as folder:
        search = [*SWIFTGUARD, "search", "--fastest", "--recipe", "r.yaml", *workload.command((1, WINDOW, 1))]
        Attempt(workload, Path(folder)).launch(search)
        chosen = yaml.safe_load(Path(folder, "r.yaml").read_text())["settings"]
    grid = [(size, checkpointing) for checkpointing in (False, True) for size in divisors(WINDOW)]
    samples = list(pool.map(rows_a_second, grid * options.peer_repeats))
    speeds = {settings: statistics.median(samples[position :: len(grid)]) for position, settings in enumerate(grid)}
    for (size, checkpointing), speed in speeds.items():
        print(f"batch {size}, checkpointing {checkpointing}: {speed:.1f} rows/s")
    choice = chosen["batch_size"], chosen["checkpointing"]
    share = speeds[choice] / max(speeds.values())
    print(f"--fastest chose {choice}: {share:.1%} of the best")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["compare", "fastest"])
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="of the limit and of swiftguard")
    parser.add_argument(
        "--peer-repeats", type=int, default=3, help="of the other methods, and of the exhaustive search"
    )
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side; give each a core")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, futures in list(compare(options, pool)) if options.only != "fastest" else ():
            report(name, {method: [f.result() for m, f in futures if m == method] for method in dict(futures)})
        if options.only != "compare":
            fastest(options, pool)


if __name__ == "__main__":
    main()
