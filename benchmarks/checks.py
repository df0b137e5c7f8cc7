"""What the checks cost in a long run. Every step is split, which is the most that they can be asked to do."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.results import print_table
from examples.tiny import rig
from swiftguard.core import Command
from swiftguard.runtime.shared.plan import Budget, Plan
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files.plans import with_plan
from swiftguard.store.files import write_side_files

LOSSES = {"own": ("the trainer's own", 0.02), "users": ("a script's", 0.10)}
# 16 rows are ms-swift's usual step. A check costs the same however large the step is, so 8 rows are the harder case.
CASES = (("users", 16), ("users", 8), ("own", 8))
COLUMNS = ("loss", "rows a step", "the run", "before step 1", "during the run", "share", "aim")


def measure(case, steps):
    loss, rows = case
    with tempfile.TemporaryDirectory() as folder:
        command = Command(("python", str(Path(__file__).with_name("check_timer.py")), loss, str(rows), str(steps)))
        command = with_plan(command, {}, Path(folder), RecipePlan(Plan("scaled", Budget(rows=2))))
        write_side_files(command.files)
        result = rig.succeeded(rig.run(command.argv, folder, rig.environment("swift4") | command.env))
    assert "swiftguard:" not in result.stderr, result.stderr  # a refusal would end the checks
    return json.loads(result.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        found = list(pool.map(measure, CASES, [options.steps] * len(CASES)))
    rows = []
    is_met = True
    for (loss, size), own in zip(CASES, found, strict=True):
        name, aim = LOSSES[loss]
        share = own["during"] / own["all"]
        is_met &= share < aim
        times = (f"{own[part]:.1f} s" for part in ("all", "before", "during"))
        rows.append((name, str(size), *times, f"{share:.1%}", f"{aim:.0%}"))
    print_table(COLUMNS, rows)
    return int(not is_met)


if __name__ == "__main__":
    raise SystemExit(main())
