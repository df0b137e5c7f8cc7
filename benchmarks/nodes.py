"""What a death or a polluted store does to a job on two nodes. Run: python -m benchmarks.nodes

The nodes meet on loopback. The GPUs and the trainer are the stand-ins of tests/fakes, whose ranks wait for
each other with no limit, as ms-swift's do. Each run has a late OOM on node 1, and so two launches and a resume.
"""

import argparse
import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.overhead import describe_host
from benchmarks.results import print_table
from swiftguard.core import Meeting
from swiftguard.nodes.links import key_of
from swiftguard.nodes.messages import MOST_BYTES
from swiftguard.nodes.store import SocketStore
from tests.fakes.machine import build_environment, wait_until
from tests.fakes.nodes import SimulatedNodes

COMMAND = (
    "--no-rehearse --recipe r.yaml NPROC_PER_NODE=1 swift sft --model m --per_device_train_batch_size 6 "
    "--gradient_accumulation_steps 1 --gradient_checkpointing false --save_steps 4 --save_on_each_node true"
)
STEP_SECONDS, RUN_SECONDS = 0.4, 6  # the steps of both launches take a little longer than that
HANG_SECONDS, CLEAN_UP_SECONDS = 120, 10
VICTIMS = ("supervisor", "trainer") * 3 + ("whole node",)
MALFORMED = ("", "null", "[]", "{", '{"token": 1}', "[" * 100_000, "\x80\x04cos\nsystem\n.", '{"round": NaN}')


@contextlib.contextmanager
def started(environment, *options):
    with tempfile.TemporaryDirectory() as name, contextlib.closing(SimulatedNodes(Path(name), environment)) as nodes:
        nodes.workload(steps=12, heavy_step=10, heavy_rank=1, step_seconds=STEP_SECONDS)
        nodes.start(*(f"{own} {COMMAND}" for own in options or [""]))
        yield nodes


def processes_of(nodes, place, victim):
    if victim == "supervisor":
        return [psutil.Process(nodes.running[place].pid)]
    word = {"trainer": "bin/swift", "whole node": ""}[victim]
    return [process for process in nodes[place].processes() if word in " ".join(process.cmdline())]


def kill_one(environment, seed):
    """The victim, whether a node hung, the orphans, the seconds until both had ended, and whether both finished."""
    chance, victim = random.Random(seed), VICTIMS[seed % len(VICTIMS)]
    with started(environment) as nodes:
        wait_until(lambda: all(machine.events("launch") for machine in nodes.machines), 300)
        place, found = chance.randrange(2), []
        time.sleep(chance.uniform(0, RUN_SECONDS))
        while not found:  # between two launches there is no trainer
            assert nodes.running[place].poll() is None, f"the run of seed {seed} ended before the kill"
            with contextlib.suppress(psutil.Error):
                found = processes_of(nodes, place, victim)
        for process in found if victim == "whole node" else [chance.choice(found)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        killed = time.monotonic()
        try:
            codes = nodes.finish(HANG_SECONDS)
        except subprocess.TimeoutExpired:
            codes = None
        seconds = time.monotonic() - killed
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not nodes.processes(), CLEAN_UP_SECONDS)
        is_named = codes is not None and f"node {place}" in nodes.said[1 - place].partition("launch 1")[2]
        print(f"seed {seed}: {victim} of node {place}: {codes} after {seconds:.0f} s", file=sys.stderr, flush=True)
        return victim, codes is None, len(nodes.processes()), seconds, codes == [0, 0], codes != [0, 0] and is_named


def kills(environment, count, workers):
    with ProcessPoolExecutor(workers) as pool:
        results = list(pool.map(kill_one, itertools.repeat(environment), range(count)))
    rows = []
    for victim in dict.fromkeys(result[0] for result in results):
        _, hangs, orphans, seconds, finished, named = zip(*(r for r in results if r[0] == victim), strict=True)
        rows.append((victim, len(hangs), sum(hangs), sum(orphans), sum(finished), sum(named), f"{max(seconds):.0f} s"))
    print_table(("killed", "runs", "hangs", "orphans", "both finished", "ended, and named it", "longest to end"), rows)
    return sum(hung + orphans for _, hung, orphans, *_ in results)


def with_pollution(environment, texts_for):
    """Node 1 keeps its batch size. Returns exit codes, each node's launches, what the store held, and the writes."""
    with started(environment, "", "--keep batch_size") as nodes:
        meeting = Meeting("127.0.0.1", nodes.port, 2, 1, 1)
        store = SocketStore(meeting.host, meeting.port + 1, key_of(meeting, {}), hosts=False)
        keys = [f"swiftguard/{nodes.port}/{place}/{slot}" for place in (0, 1) for slot in ("beat", 0, 1)]
        chance, seen, writes = random.Random(0), {}, 0
        with contextlib.closing(store):
            while all(process.poll() is None for process in nodes.running):
                for key, text in store.exchange({}, keys, {}).items():
                    seen.setdefault(key.split("/", 2)[2], []).append(text)
                key = chance.choice(keys)
                if texts := texts_for(key.split("/", 2)[2]):
                    writes += bool(store.exchange({key: chance.choice(texts)}, keys[:1] + keys[3:4], {}))
                time.sleep(0.1)
        codes = nodes.finish(HANG_SECONDS)
        paths = ("resume_from_checkpoint", "output_dir")  # which differ from run to run
        flags = [[launch["flags"] for launch in machine.events("launch")] for machine in nodes.machines]
        commands = [[{n: v for n, v in launch.items() if n not in paths} for launch in node] for node in flags]
        return codes, commands, seen, writes


def pollution(environment):
    clean = with_pollution(environment, lambda _: ())
    kinds = {
        "malformed": lambda _: MALFORMED,
        "oversized": lambda _: ["x" * (MOST_BYTES + 1)],
        "stale: of an earlier run": clean[2].get,
    }
    rows = []
    for name, texts_for in kinds.items():
        codes, commands, _, writes = with_pollution(environment, texts_for)
        sizes = {launch["per_device_train_batch_size"] for node in commands for launch in node}
        rows.append((name, writes, codes, commands == clean[1], sizes == {"6"}))
    print_table(("messages", "written", "exit codes", "the same commands", "--keep held"), rows)
    return sum(row[2:] != ([0, 0], True, True) for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--workers", type=int, default=3, help="runs at a time")
    arguments = parser.parse_args()
    describe_host()
    with tempfile.TemporaryDirectory() as name:
        environment = build_environment(Path(name))
        faults = pollution(environment)
        print()
        return int(faults + kills(environment, arguments.kills, arguments.workers) > 0)


if __name__ == "__main__":
    sys.exit(main())
