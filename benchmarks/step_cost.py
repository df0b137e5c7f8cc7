"""What the guard adds to a step. Two runs differ by more than that, so it is timed within one.

The timer is a callback, so each step of the run that gets a plan is also compared, as under any callback of a user's.
"""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.attempts import WORKLOADS, Attempt
from benchmarks.results import print_table
from examples.tiny.rig import succeeded

COLUMNS = ("workload", "steps", "a step", "the guard", "share")
STEPS = 40


def timed_steps(folder, name):
    attempt = Attempt(replace(WORKLOADS[name], steps=STEPS), folder)
    succeeded(attempt.guarded(flags=["--external_plugins", Path(__file__).with_name("step_timer.py")]))
    steps = json.loads(Path(folder, "steps.json").read_text())
    return {"steps": len(steps), **{part: median(step[part] for step in steps) for part in ("step", "guard")}}


def compare(pool, results):
    def row(name):
        count, step, guard = results.get(f"{name}, cost of a step", timed_steps, name).values()
        return name, count, f"{step * 1000:.0f} ms", f"{guard * 1000:.2f} ms", f"{guard / step:.2%}"

    print("\n### What the guard adds to a step\n")
    print_table(COLUMNS, pool.map(row, ("fits", "late OOM")))
