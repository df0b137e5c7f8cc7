"""The scenarios of tests/cuda on a real card, with real ms-swift, and beside them on the emulator.

It needs torch, transformers, peft, accelerate and pyarrow, and no network: `make gpu-wheels` downloads the rest
beforehand. A scenario that is too large for the card is left out.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from sysconfig import get_python_version
from typing import NamedTuple

from benchmarks.results import print_table
from examples.tiny import rig
from swiftguard.core import GIB
from swiftguard.emulator import Card
from tests.cuda import scenarios
from tests.emulator.workspace import EmulatedWorkspace, Workspace

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build/wheels"
SHORTENED = ("--max_steps", "8")  # a real card computes, and fragmentation shows by step 5
OUT_OF_TIME = "**out of time**"
DESCRIBE = "import torch; card = torch.cuda.get_device_properties(0); print(card.name, card.total_memory, sep='\\n')"


class TooLarge(Exception):
    pass


class OutOfTime(Exception):
    pass


class Outcome(NamedTuple):
    result: str
    workspace: Workspace | None  # if it passed
    seconds: float


class Timed(Workspace):
    shortened = SHORTENED
    deadline = None  # set once the check begins

    def plain(self, *argv, env=None):
        result = super().plain("timeout", max(1, round(self.deadline - time.monotonic())), *argv, env=env)
        if time.monotonic() > self.deadline - 1:
            raise OutOfTime
        return result


class Emulated(Timed, EmulatedWorkspace):
    pass


class Limited(Timed):
    """A part of a real card, as large as an emulated card of `gib` would be."""

    def __init__(self, folder, env, gib):
        super().__init__(folder, env | {"SWIFTGUARD_MEMORY_LIMIT": f"{Card(gib * 1024).usable_mib}MiB"})


def with_missing_wheels(folder):
    """The variables for this interpreter, with what it lacks installed in `folder`."""

    def is_missing(wheel):
        return next(metadata.distributions(name=wheel.name.partition("-")[0]), None) is None

    if missing := list(filter(is_missing, WHEELS.glob("*.whl"))):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", folder]
        if subprocess.run([*pip, *missing]).returncode:
            sys.exit(f"The wheels do not suit this Python. Run: make gpu-wheels GPU_PYTHON={get_python_version()}")
    elif next(metadata.distributions(name="ms_swift"), None) is None:
        sys.exit("ms-swift is missing. Run `make gpu-wheels` on a connected machine, and bring build/wheels along.")
    programs = [str(folder / "bin"), os.path.dirname(sys.executable)]
    return rig.offline(programs) | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, folder)))}


def attempt(scenario, card):
    began = time.monotonic()
    workspace = None
    try:
        workspace = scenario(card)
        result = "passed"
    except TooLarge:
        result = "not run: the card is too small"
    except OutOfTime:
        result = OUT_OF_TIME
    except Exception:
        print(f"{scenario.__name__}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        result = "**failed**"
    return Outcome(result, workspace, time.monotonic() - began)


def figures(workspace):
    """Micro-batch, the recipe's peak, and the run's allocated and other memory."""
    if workspace is None:
        return "", "", "", ""
    (device,), recipe = workspace.devices(), workspace.recipe()
    sizes = recipe["memory"]["peak_gib"], device["allocated"] / GIB, device["outside"] / GIB
    return recipe["settings"]["batch_size"], *(f"{size:.2f}" for size in sizes)


def row(scenario, real, emulated):
    on_card, on_emulator = real.workspace, emulated.workspace
    gap = f"{on_emulator.peak() / on_card.peak() - 1:+.1%}" if on_card and on_emulator else emulated.result
    name = scenario.__name__.replace("_", " ")
    return name, real.result, round(real.seconds), *figures(on_card), *figures(on_emulator)[2:], gap


def options_for_the_rest(chosen, on_card, on_emulator):
    outcomes = zip(chosen, on_card, on_emulator, strict=True)
    left = (scenario for scenario, real, emulated in outcomes if OUT_OF_TIME in (real.result, emulated.result))
    return " ".join(f"--only {scenario.__name__}" for scenario in left)


def main():
    names = {scenario.__name__: scenario for scenario in scenarios.ALL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=names)
    parser.add_argument("--seconds", type=int, default=525, help="after this long, what is left is not run")
    args = parser.parse_args()
    began, chosen = time.monotonic(), [names[name] for name in args.only or names]
    Timed.deadline = began + args.seconds
    device = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
    described = subprocess.run(
        [sys.executable, "-c", DESCRIBE], env=os.environ | device, capture_output=True, text=True
    )
    if described.returncode:
        sys.exit(f"{sys.executable} has no torch that sees a GPU. Name another: make gpu-check PYTHON=...")
    name, total = described.stdout.splitlines()[-2:]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(1, os.cpu_count() // 4)) as pool:
        env = with_missing_wheels(Path(folder, "packages"))

        def real(gib, shapes=True):
            if Card(gib * 1024).usable_mib << 20 > 1.02 * int(total):
                raise TooLarge
            return Limited(tempfile.mkdtemp(dir=folder), env | device, gib)

        def emulated(gib, shapes=True):
            return Emulated(tempfile.mkdtemp(dir=folder), Card(gib * 1024), shapes=shapes, env=env)

        on_emulator = pool.map(attempt, chosen, itertools.repeat(emulated))
        on_card = [attempt(scenario, real) for scenario in chosen]
        on_emulator = list(on_emulator)
        rows = list(map(row, chosen, on_card, on_emulator))

    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("torch", "transformers"))
    print(f"\n{name}, {int(total) / GIB:.1f} GiB; {versions}; {time.monotonic() - began:.0f} s. Sizes are in GiB.\n")
    on_the_card = ["on the card", "seconds", "batch", "recipe's peak", "allocated", "outside the allocator"]
    print_table(["scenario", *on_the_card, "emulated: allocated", "outside", "emulated peak against the card's"], rows)
    if rest := options_for_the_rest(chosen, on_card, on_emulator):
        print(f'\nFor the rest: make gpu-check PYTHON={sys.executable} ARGS="{rest}"')
    sys.exit(any(outcome.result.startswith("**") for outcome in (*on_card, *on_emulator)))


if __name__ == "__main__":
    main()
