"""What supervision costs: start-up, watching, passing output on, and `explain`. Run: python -m benchmarks.overhead

The GPU and the trainer are the stand-ins of tests/fakes, so a real driver's own time to answer is not in the figures.
"""

from __future__ import annotations

import compileall
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

import swiftguard
from tests.fakes.machine import MIB, SWIFTGUARD, SimulatedMachine, build_environment

SFT = "swift sft --model m --per_device_train_batch_size 2"
REPEATS = 11
SETTLE_SECONDS = 20  # a young launch is sampled more often
WATCH_SECONDS = 15
OUTPUT_MIB = 1024


@contextlib.contextmanager
def simulated_machine() -> Iterator[SimulatedMachine]:
    compileall.compile_dir(Path(swiftguard.__file__).parent, quiet=2)  # as an installation does
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield SimulatedMachine(folder, build_environment(folder / "environment"))


def report(what: str, value: float, unit: str, target: str) -> None:
    print(f"{what:<58}{value:>9.2f} {unit:<6}{target}", flush=True)


def describe_host() -> None:
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}, Python {sys.version.split()[0]}")


def timed(machine: SimulatedMachine, *argv: str) -> tuple[float, float]:
    """The median wall time and CPU time."""
    walls, before = [], os.times()
    for _ in range(REPEATS):
        started = time.perf_counter()
        machine.plain(*argv, check=True, timeout=None)
        walls.append(time.perf_counter() - started)
    return median(walls), (sum(os.times()[2:4]) - sum(before[2:4])) / REPEATS


def own_processes(pid: int) -> list[psutil.Process]:
    """The supervisor, its keepers and their signal watchers, and in a script the swiftguard that has taken over."""
    root = psutil.Process(pid)
    return [root, *(child for child in root.children(recursive=True) if child.cmdline()[:1] == [sys.executable])]


def start_up(machine: SimulatedMachine) -> None:
    (bare, bare_cpu), (wall, cpu) = timed(machine, "true"), timed(machine, *SWIFTGUARD, "true")
    report("added to a trivial command", wall - bare, "s", f"under 0.3 (CPU time {cpu - bare_cpu:.2f})")
    wall, cpu = timed(machine, *SWIFTGUARD, "explain", *SFT.split())
    report("explain of a direct command", wall, "s", f"under 0.5 (CPU time {cpu:.2f})")
    imports = machine.plain(sys.executable, "-X", "importtime", *SWIFTGUARD[1:], "explain", *SFT.split()).stderr
    report("torch modules that explain imports", imports.count(" torch"), "", "none")


def watching(machine: SimulatedMachine) -> None:
    machine.workload(steps=10_000, step_seconds=0.5)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    running = {line: machine.start(f"--no-rehearse {line}", **quiet) for line in (SFT, "bash train.sh")}
    time.sleep(SETTLE_SECONDS)
    watched = {line: own_processes(process.pid) for line, process in running.items()}

    def cpu_seconds(line: str) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in watched[line])

    before = {line: cpu_seconds(line) for line in running}
    time.sleep(WATCH_SECONDS)
    for line, process in running.items():
        share = 100 * (cpu_seconds(line) - before[line]) / WATCH_SECONDS
        report(f"watching `{line[:13].rstrip(' -m')}`, two steps a second", share, "% core", " under 1")
        process.terminate()
        process.wait()


def passing_output(machine: SimulatedMachine, name: str, line: str) -> None:
    machine.workload(steps=8, chatter=OUTPUT_MIB // 8)
    process = machine.start(f"--no-rehearse {line}", stderr=subprocess.DEVNULL)
    size = len(os.read(process.stdout.fileno(), MIB))
    started, resident, measured = time.perf_counter(), 0, 0
    while data := os.read(process.stdout.fileno(), MIB):
        size += len(data)
        if size - measured > 200 * MIB:
            measured = size
            resident = max(resident, sum(own.memory_info().rss for own in own_processes(process.pid)))
    seconds = time.perf_counter() - started
    if process.wait() or size < OUTPUT_MIB * MIB:
        sys.exit(f"{name}: exit code {process.returncode} after {size:,} bytes")
    report(f"1 GiB of output from {name}", size / seconds / 1e6, "MB/s", "100 or more")
    report("  all of swiftguard's processes, resident", resident / MIB, "MiB", "under 100")


def main() -> None:
    describe_host()
    with simulated_machine() as machine:
        machine.write("train.sh", f"{SFT}\n")
        start_up(machine)
        passing_output(machine, "an unknown command", "python -c 'import simulated_trainer as t; t.script()'")
        passing_output(machine, "a training command", SFT)
        passing_output(machine, "a training command in a script", "bash train.sh")
        watching(machine)


if __name__ == "__main__":
    main()
