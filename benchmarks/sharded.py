"""Seeded OOMs at random allocations, on two and three ranks of the CPU. Run: python -m benchmarks.sharded

Each step of a run fails once, and one in three on a second rank too. Each rank's weights after each step must be those
of the run without swiftguard, bit for bit.

With --cost: what the guard adds to a step of SmolLM2-135M that needs no help.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from statistics import median

from benchmarks.results import Results, print_table
from examples.tiny import build, pretrained, rig
from tests.guard.checks import zero_flags
from tests.real.checks import CPU_DEEPSPEED, two_ranks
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


def time_steps(folder, stage):
    """Real ms-swift with LoRA on two ranks, each with a batch of two short rows."""
    Path(folder, "sitecustomize.py").write_text(CPU_DEEPSPEED)
    rows = [{"messages": [{"role": "assistant", "content": build.words(random.Random(row), 30)}]} for row in range(32)]
    build.save_rows(Path(folder, "rows.jsonl"), rows)
    command = ["swift", "sft", *rig.TEXT, "--model", pretrained.smollm2(), "--dataset", "rows.jsonl", *rig.batch(2, 1)]
    command += [*zero_flags(stage), "--external_plugins", Path(__file__).with_name("step_timer.py")]
    env = rig.environment("swift4") | two_ranks() | {"DS_ACCELERATOR": "cpu", "PYTHONPATH": folder}
    rig.succeeded(rig.run([sys.executable, "-m", "swiftguard", "--no-rehearse", *command], folder, env))
    steps = json.loads(Path(folder, "steps.json").read_text())
    return {part: median(step[part] for step in steps) for part in ("step", "guard")}


def print_the_cost(results):
    times = {f"ZeRO-{stage}": results.get(f"cost, stage {stage}", time_steps, stage).values() for stage in (2, 3)}
    rows = [(name, f"{step:.2f} s", f"{own * 1000:.1f} ms", f"{own / step:.2%}") for name, (step, own) in times.items()]
    print_table(["", "a step", "the guard", "share"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="keep each measurement in this file, and skip those it holds")
    parser.add_argument("--cost", action="store_true")
    options = parser.parse_args()
    results = Results(options.results)
    if options.cost:
        print_the_cost(results)
        return 0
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
