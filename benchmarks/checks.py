"""What the checks cost in a long run. Every step is split, which is the most that they can be asked to do."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.results import print_table
from examples.tiny import rig
from swiftguard.core import Command
from swiftguard.frameworks import overrides
from swiftguard.runtime.protocol import Budget, Plan
from swiftguard.store.files import write_side_files

LOSSES = {"own": ("the trainer's own", 0.02), "users": ("a script's", 0.10)}
COLUMNS = ("loss", "the run", "before step 1", "during the run", "share", "aim")


def measure(loss, steps):
    with tempfile.TemporaryDirectory() as folder:
        command = Command(("python", str(Path(__file__).with_name("check_timer.py")), loss, str(steps)))
        command = overrides.with_plan(command, {}, Path(folder), Plan("scaled", Budget(rows=2)))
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
        found = list(pool.map(measure, LOSSES, [options.steps] * len(LOSSES)))
    rows = []
    is_met = True
    for (name, aim), own in zip(LOSSES.values(), found, strict=True):
        share = own["during"] / own["all"]
        is_met &= share < aim
        rows.append(
            (name, *(f"{own[part]:.1f} s" for part in ("all", "before", "during")), f"{share:.1%}", f"{aim:.0%}")
        )
    print_table(COLUMNS, rows)
    return int(not is_met)


if __name__ == "__main__":
    raise SystemExit(main())
