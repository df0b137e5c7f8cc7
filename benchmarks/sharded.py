"""Seeded OOMs at random allocations, on two and three ranks of the CPU. Run: python -m benchmarks.sharded

Each step of a run fails once, and one in three on a second rank too. Each rank's weights after each step must be those
of the run without swiftguard, bit for bit.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.results import Results, print_table
from tests.sharded import cases

STEPS = 15
SETUPS = {
    2: (
        "zero1",
        "zero2+offload",
        "zero2+dpo",
        "zero3",
        "zero3+lora+checkpointing",
        "fsdp2",
        "ddp+large",
        "ddp+dpo",
        "zero2+bf16",
    ),
    3: ("zero2", "zero3", "zero3+dpo+lora", "fsdp2+lora"),
}


def measure(folder, kind, ranks):
    common = {"kind": kind, "ranks": ranks, "steps": STEPS}
    alone = {"name": "alone", "faults": "seeded", "is_guarded": False, **common}
    runs = cases.run(folder, [alone, {"name": "seeded", "faults": "seeded", "counts_of": "alone", **common}])
    seeded = runs["seeded"]
    return {
        "ooms": len(seeded.events("fault")),
        "relaunches": max(event["launch"] for event in seeded.events("launch")) - 1,
        "is_undisturbed": bool(seeded.launches) and seeded.weights == runs["alone"].weights,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="keep each measurement in this file, and skip those it holds")
    results = Results(parser.parse_args().results)
    rows = [
        (kind, ranks, *results.get(f"{kind}, {ranks} ranks", measure, kind, ranks).values())
        for ranks, kinds in SETUPS.items()
        for kind in kinds
    ]
    *_, ooms, relaunches, are_undisturbed = zip(*rows, strict=True)
    total = "all", "", sum(ooms), sum(relaunches), all(are_undisturbed)
    print_table(["", "ranks", "OOMs", "relaunches", "undisturbed weights"], [*rows, total])
    return int(not all(are_undisturbed))


if __name__ == "__main__":
    sys.exit(main())
