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

from benchmarks.results import print_table
from examples.tiny import rig
from swiftguard.core import GIB
from swiftguard.emulator import Card
from tests.cuda import scenarios
from tests.emulator.workspace import EmulatedWorkspace, Workspace

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build/wheels"
SHORTENED = ("--max_steps", "8")  # a real card computes, and fragmentation shows by step 5
DESCRIBE = "import torch; card = torch.cuda.get_device_properties(0); print(card.name, card.total_memory, sep='\\n')"


class TooLarge(Exception):
    pass


class OutOfTime(Exception):
    pass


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
    """The result, and the workspace if it passed."""
    try:
        return "passed", scenario(card)
    except TooLarge:
        return "not run: the card is too small", None
    except OutOfTime:
        return "**out of time**", None
    except Exception:
        print(f"{scenario.__name__}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        return "**failed**", None


def figures(workspace):
    """Micro-batch, the recipe's peak, and the run's allocated and other memory."""
    if workspace is None:
        return "", "", "", ""
    (device,), recipe = workspace.devices(), workspace.recipe()
    sizes = recipe["memory"]["peak_gib"], device["allocated"] / GIB, device["outside"] / GIB
    return recipe["settings"]["batch_size"], *(f"{size:.2f}" for size in sizes)


def row(scenario, real, emulated):
    (result, on_card), (emulated_result, on_emulator) = real, emulated
    gap = f"{on_emulator.peak() / on_card.peak() - 1:+.1%}" if on_card and on_emulator else emulated_result
    return scenario.__name__.replace("_", " "), result, *figures(on_card), *figures(on_emulator)[2:], gap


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
    on_the_card = ["on the card", "batch", "recipe's peak", "allocated", "outside the allocator"]
    print_table(["scenario", *on_the_card, "emulated: allocated", "outside", "emulated peak against the card's"], rows)
    sys.exit(any(result.startswith("**") for result, _ in (*on_card, *on_emulator)))


if __name__ == "__main__":
    main()
