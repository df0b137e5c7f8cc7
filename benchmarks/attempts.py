"""The workloads of `peers.py`, and each way of getting one to its end: real ms-swift on the CPU, under RLIMIT_DATA."""

import json
import random
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from examples.tiny import build, rig

SWIFTGUARD = [sys.executable, "-m", "swiftguard"]
ROWS_PER_STEP = 12
STEPS = 160  # which take about five times as long as a start-up
OOM = "can't allocate memory"


@dataclass(frozen=True)
class Workload:
    data: str
    right: tuple = (ROWS_PER_STEP, 1, 1)  # batch, accumulation, eval batch
    typed: tuple = (ROWS_PER_STEP, 1, 1)
    validation: str = ""
    right_env: dict = field(default_factory=dict)
    env: str = "peers"
    limit_mib: int = 2600
    steps: int = STEPS
    options: tuple = ()  # swiftguard's
    long_row_at: int | None = None  # percent of the run

    @property
    def rows_per_step(self):
        return self.typed[0] * self.typed[1]

    def command(self, settings, *more):
        size, accumulation, eval_size = settings
        model = rig.VISION if self.env == "vision" else rig.TEXT
        evaluation = ["--val_dataset", self.validation, "--per_device_eval_batch_size", eval_size]
        data = ["--dataset", self.data, *rig.IN_ORDER, *evaluation * bool(self.validation)]
        return ["swift", "sft", *model, *data, *rig.batch(size, accumulation), "--output_dir", "out", *more]

    def prepare(self, folder):
        rig.lay_out(folder, "vision" if self.env == "vision" else "text")
        count = self.steps * self.rows_per_step
        if self.env == "vision":
            pictured = [json.loads(line) for line in (folder / "images.jsonl").read_text().splitlines()]
            small = [row for row in pictured if "small" in row["images"][0]]
            rows = (pictured + small * self.steps)[:count]
        elif self.long_row_at is None:
            rows = build.short_rows(random.Random(0), count)
        else:
            rows = build.with_long_row(count, count * self.long_row_at // 100, 480)
        build.save_rows(folder / self.data, rows)


WORKLOADS = {
    "late OOM": Workload("long-row-at-80.jsonl", right=(3, 4, 1), long_row_at=80),
    "OOM at step 1": Workload("long-row-at-0.jsonl", right=(3, 4, 1), long_row_at=0),
    "OOM in evaluation": Workload("plain.jsonl", (ROWS_PER_STEP, 1, 2), (ROWS_PER_STEP, 1, 8), "validation.jsonl"),
    "large images": Workload(
        "many-images.jsonl",
        (1, 8, 1),
        (1, 8, 1),
        right_env={"MAX_PIXELS": "1219904"},
        env="vision",
        limit_mib=3200,
        steps=210,
        options=("--keep", "attention"),  # so that a pixel cap, and with it a second launch, is needed
    ),
    "fits": Workload("plain.jsonl"),
}


@dataclass
class Run:
    seconds: float
    finished: bool
    launches: int
    wasted: int  # steps that were taken, and are not part of a finished run
    effective_batch: int | None
    losses: list
    training_seconds: float | None = None  # of the last launch, by the trainer's own clock
    start_up: float | None = None  # seconds before training began, in a direct launch


class Attempt:
    """One method on one workload, in a folder of its own."""

    def __init__(self, workload, folder):
        self.workload, self.folder = workload, Path(folder)
        self.env = rig.environment(workload.env)
        self.launches, self.seconds = 0, 0.0
        workload.prepare(self.folder)

    def launch(self, argv, env=None, limited=True):
        began = time.monotonic()
        result = rig.run(argv, self.folder, self.env | (env or {}), self.workload.limit_mib * limited)
        self.seconds += time.monotonic() - began
        self.launches += len(re.findall(r"swiftguard: launch \d", result.stderr)) or 1
        return result

    def ended(self, result):
        steps, finished = rig.logged_steps(self.folder / "out"), result.returncode == 0
        restart = max((position for position, (step, _) in enumerate(steps) if step == 1), default=0)
        losses = [loss for _, loss in steps[restart:] if finished]
        effective = round(self.workload.rows_per_step * self.workload.steps / len(losses)) if finished else None
        runtime = training_seconds(self.folder) if finished else None
        return Run(self.seconds, finished, self.launches, len(steps) - len(losses), effective, losses, runtime)

    def direct(self):
        began = time.time()
        run = self.ended(self.launch(self.workload.command(self.workload.right), self.workload.right_env))
        for state in self.folder.glob("out/*/checkpoint-*/trainer_state.json"):  # written as training ends
            run.start_up = state.stat().st_mtime - began - run.training_seconds
        return run

    def guarded(self, *options, flags=()):
        limit = ["--memory-limit", f"{self.workload.limit_mib}MiB", *self.workload.options]
        command = self.workload.command(self.workload.typed, *flags)
        return self.launch([*SWIFTGUARD, *options, *limit, *command], limited=False)

    def swiftguard(self):
        return self.ended(self.guarded())

    def no_rehearsal(self):
        return self.ended(self.guarded("--no-rehearse"))

    def remembered(self):
        self.guarded("search")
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
        workload, script = self.workload, Path(__file__).with_name("lightning_tuner.py")
        size, _, eval_size = workload.typed
        result = self.launch(["python", script, workload.data, workload.validation, size, eval_size])
        if result.returncode and OOM not in result.stderr:
            raise RuntimeError(result.stderr[-2000:])
        tuning, _, training = result.stdout.partition("tuned")
        sizes, finished = re.findall(r"step at batch (\d+)", training), result.returncode == 0
        wasted = tuning.count("step at batch") + len(sizes) * (not finished)
        return Run(self.seconds, finished, 1, wasted, int(sizes[-1]) if sizes else None, [])


def training_seconds(folder):
    """Of the last launch's steps, by ms-swift's running mean."""
    log = max(Path(folder).glob("out*/*/logging.jsonl"), key=lambda log: log.stat().st_mtime)
    last = [entry for entry in map(json.loads, log.read_text().splitlines()) if "loss" in entry][-1]
    return last["train_speed(s/it)"] * int(last["global_step/max_steps"].partition("/")[0])
