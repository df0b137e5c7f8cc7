"""How soon swiftguard relaunches after an OOM, and what its own death leaves. Run: python -m benchmarks.recovery

The GPUs and the trainer are the stand-ins of tests/fakes, so a real trainer's time to exit is not in the figures.
"""

from __future__ import annotations

import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.overhead import describe_host, report, simulated_machine
from swiftguard.core import UserError
from swiftguard.store.journal import read_journal
from swiftguard.store.recipe import read_recipe
from tests.fakes.machine import Card, SimulatedMachine, wait_until

COMMAND = (
    "--no-rehearse --recipe r.yaml NPROC_PER_NODE=2 swift sft --model m --per_device_train_batch_size 6 "
    "--gradient_checkpointing false --save_steps 4"
)
KILLS = 100
CLEAN_UP_SECONDS = 5
READERS = {
    "journal.jsonl": read_journal,
    "r.yaml": read_recipe,
    "remembered/*.json": lambda p: json.loads(p.read_text()),
}


def reset(machine: SimulatedMachine, **workload: object) -> None:
    shutil.rmtree(machine.folder)
    machine.folder.mkdir()
    machine.forget_events()
    machine.workload(steps=12, heavy_step=10, **workload)


def relaunch_seconds(machine: SimulatedMachine, *, hangs: bool) -> float:
    reset(machine, hangs_after_oom=hangs)
    machine.guard(COMMAND, check=True)
    return float(machine.events("launch")[1]["time"] - machine.events("oom")[0]["time"])


def unreadable_files(folder: Path) -> int:
    count = 0
    for pattern, read in READERS.items():
        for path in folder.rglob(pattern):
            try:
                read(path)
            except (UserError, ValueError):
                count += 1
    return count


def seeded_kills(machine: SimulatedMachine) -> int:
    """Each run starts anew, and is killed at a random share of the time that a whole one takes."""
    reset(machine)
    started = time.monotonic()
    machine.guard(COMMAND, check=True)
    whole, moments = time.monotonic() - started, random.Random(0)
    kills = orphans = unreadable = not_finished = 0
    while kills < KILLS:
        reset(machine)
        process = machine.start(COMMAND, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            process.wait(moments.uniform(0, whole))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        else:
            continue
        kills += 1
        try:
            wait_until(lambda: not machine.processes(), CLEAN_UP_SECONDS)
        except TimeoutError:
            for orphan in machine.processes():
                orphans += 1
                orphan.kill()
        unreadable += unreadable_files(machine.folder)
        if kills % 10 == 0:
            not_finished += machine.guard(COMMAND).returncode != 0
    report(f"orphans after {KILLS} kills", orphans, "", "none")
    report(f"unreadable files after {KILLS} kills", unreadable, "", "none")
    report(f"runs that did not finish when started again, of {KILLS // 10}", not_finished, "", "none")
    return orphans + unreadable + not_finished


def main() -> int:
    describe_host()
    with simulated_machine() as machine:
        machine.install(Card(), Card())
        report(
            "from the OOM to the next launch, when ranks exit", relaunch_seconds(machine, hangs=False), "s", "under 10"
        )
        report(
            "from the OOM to the next launch, when ranks hang", relaunch_seconds(machine, hangs=True), "s", "under 60"
        )
        return int(seeded_kills(machine) > 0)


if __name__ == "__main__":
    sys.exit(main())
