"""Time and peak memory of diagnosing large logs, ordinary and hostile.

python benchmarks/diagnose_speed.py [--megabytes 1000] [--live] [SHAPE ...]
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from swiftguard.diagnose import Scanner

MEGABYTE = 1_000_000
PIPE_READ = 64 << 10

FRAMES = (
    "Traceback (most recent call last):\n"
    '  File "/env/transformers/trainer.py", line 3806, in compute_loss\n'
    "    outputs = model(**inputs)\n"
)
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.64 GiB\n"
)


def bar(step: int, name: str = "Train") -> str:
    return f"\r{name}:  12%|█▏        | {step}/900000000 [07:44<1:00:23,  5.60s/it]"


def training(step: int) -> str:
    metrics = f"{{'loss': 1.28, 'memory(GiB)': 44.7, 'global_step/max_steps': '{step}/900000000'}}\n"
    return bar(step) + (metrics if step % 5 == 0 else "")


SHAPES: dict[str, Callable[[int], str]] = {
    "ordinary": lambda n: f"[2025-04-09 11:31:02,415] [INFO] [loader.py:211] read shard {n} of the dataset from disk\n",
    "meaningless": lambda n: random.Random(n).randbytes(4096).decode("latin-1"),
    "training": training,
    "evaluation": lambda n: bar(n, "Val"),
    "one-line": lambda n: "all work and no newline " * 100,
    "tracebacks": lambda n: f"{FRAMES}ValueError: row {n}\n",
    "ooms": lambda n: OOM,
    "caught-ooms": lambda n: bar(n) + FRAMES + OOM,
    "quoted-ooms": lambda n: f"<|im_start|>user\n{OOM}<|im_end|>\n",
    "warnings": lambda n: f"WARNING caught {OOM}",
    "blank-lines": lambda n: "\n" * 4096,
}


def chunks(shape: str, size: int) -> Iterator[bytes]:
    """Chunks that take no time to make: a 4 MB stretch repeats, its steps starting again as after a restart."""
    stretch, number = bytearray(), 0
    while len(stretch) < 4 * MEGABYTE:
        stretch += SHAPES[shape](number).encode()
        number += 1
    pieces = [bytes(stretch[at : at + PIPE_READ]) for at in range(0, len(stretch), PIPE_READ)]
    return (piece for _ in range(max(1, size // len(stretch))) for piece in pieces)


def time_live(shape: str, size: int) -> str:
    scanner, fed, alarms = Scanner(), 0, 0
    output = chunks(shape, size)
    started = time.process_time()
    for chunk in output:
        scanner.feed(chunk)
        alarms += scanner.alarm
        fed += len(chunk)
    fed_at = time.process_time()
    kind = scanner.failure.kind.value
    return f"{fed / MEGABYTE / (fed_at - started):6.0f} MB/s, then {time.process_time() - fed_at:.2f} s to say {kind}"


def time_command(shape: str, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "train.log")
        with log.open("wb") as file:
            file.writelines(chunks(shape, size))
        started = time.perf_counter()
        command = [sys.executable, "-m", "swiftguard", "diagnose", "--json", str(log)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout
            kind = json.load(process.stdout)["kind"]
            usage = os.wait4(process.pid, 0)[2]
        return f"{time.perf_counter() - started:6.1f} s {usage.ru_maxrss / 1024:5.0f} MiB  {kind}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--live", action="store_true", help="feed a Scanner as the supervisor does; CPU time")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"no such shape: {', '.join(sorted(unknown))}")
    measure = time_live if options.live else time_command
    for shape in options.shapes or SHAPES:
        print(f"{shape:12} {measure(shape, options.megabytes * MEGABYTE)}", flush=True)


if __name__ == "__main__":
    main()
