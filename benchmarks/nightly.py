"""What a night costs beyond its trainers: a real local Ray with declared GPUs, and a stand-in trainer that sleeps.

python -m benchmarks.nightly [--only throughput|memory] [--sleep 20] [--searches N] [--slots 16]
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_OVER_IDEAL = 1.25
MOST_DRIVER_MIB = 500
TARGETS = 4


def lay_out(folder: Path, searches: int, sleep: float) -> None:
    trainer = folder / "swift"
    trainer.write_text(f"#!/bin/sh\necho >> launches\nexec sleep {sleep}\n")
    trainer.chmod(0o755)
    command = "./swift sft --model m --per_device_train_batch_size 4 --dataset"
    plan = {
        "format": 1,
        "targets": [{"name": f"target-{number}", "gpus": 1} for number in range(TARGETS)],
        "jobs": [{"name": f"job-{n}", "command": f"{command} data-{n}"} for n in range(searches // TARGETS)],
    }
    (folder / "plan.yaml").write_text(json.dumps(plan))


def night(searches: int, slots: int, sleep: float) -> tuple[float, float]:
    """Seconds from the command's start to its exit, and the driver's peak resident MiB."""
    env = {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES")}
    env["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": slots, "CPU": slots})
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder, peak = Path(name), 0
        lay_out(folder, searches, sleep)
        started = time.monotonic()
        argv = [sys.executable, "-m", "swiftguard", "nightly", str(folder / "plan.yaml")]
        with subprocess.Popen(argv, env=env, stdout=log, stderr=log) as driver:
            while driver.poll() is None:
                with contextlib.suppress(OSError, TypeError):
                    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{driver.pid}/status").read_text())[1])
                time.sleep(0.05)
        seconds = time.monotonic() - started
        if driver.returncode:
            log.seek(0)
            sys.exit(f"the night failed:\n{log.read()[-3000:]}")
        fitted = sum(
            e["status"] == "fits" for e in json.loads((folder / "nightly/results.json").read_text())["results"]
        )
        launches = len((folder / "launches").read_text())
        if not fitted == launches == searches:
            sys.exit(f"{searches} searches took {launches} launches, and {fitted} fitted")
    return seconds, peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["throughput", "memory"])
    parser.add_argument("--sleep", type=float, default=20, help="seconds a trainer sleeps in the throughput half")
    parser.add_argument("--searches", type=int, help="default: 200 for throughput, 2000 for memory")
    parser.add_argument("--slots", type=int, default=16)
    options = parser.parse_args()
    if options.searches and options.searches % TARGETS:
        parser.error(f"--searches must be a multiple of {TARGETS}")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start", flush=True)
    missed = False
    if options.only != "memory":
        searches = options.searches or 200
        seconds, _ = night(searches, options.slots, options.sleep)
        ideal = searches * options.sleep / options.slots
        missed |= seconds > MOST_OVER_IDEAL * ideal
        print(
            f"{searches} searches of {options.sleep:g} s on {options.slots} slots: {seconds:.1f} s with Ray's start, "
            f"{seconds / ideal:.2f} times the ideal {ideal:.0f} s (at most {MOST_OVER_IDEAL})",
            flush=True,
        )
    if options.only != "throughput":
        searches = options.searches or 2000
        seconds, peak = night(searches, options.slots, 0)
        missed |= peak > MOST_DRIVER_MIB
        print(f"{searches} searches: the driver's peak is {peak:.0f} MiB (at most {MOST_DRIVER_MIB}); {seconds:.0f} s")
    sys.exit(missed)


if __name__ == "__main__":
    main()
