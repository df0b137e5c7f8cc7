"""The work in a step of Qwen2.5-7B with LoRA, counted on emulated cards. Run: python -m benchmarks.work

A step has 32 rows, of median 400 and at most 2,048 tokens. `--peer PLUGIN` also counts ms-swift under that plugin.
"""

import argparse
import json
from pathlib import Path

from benchmarks.results import Results, print_table
from examples.tiny import rig
from swiftguard.emulator import Card
from tests.emulator import hollow
from tests.emulator.workspace import EmulatedWorkspace, command

MODEL = "qwen2.5-7b"
ROWS = 32
STEPS = 3  # of the same rows, since a wider batch than any before is checked. The last is counted
LENGTHS = hollow.uneven(ROWS * STEPS, 400, 2048, seed=1)[-ROWS:] * STEPS
RANK = 8
COUNTER = Path(__file__).with_name("work_counter.py")
PASSING_CHECK = Path(__file__).with_name("passing_check.py")
FIXED = {"true": (1, 2, 4, 8), "false": (1, 2)}  # batches, with and without checkpointing


def least_flops():
    """No padding, no recomputation, no gradient of a frozen matrix, and only labelled positions at the head."""
    vocabulary, hidden, inner, layers, heads, key_heads = hollow.MODELS[MODEL]
    keys = hidden // heads * key_heads
    shapes = [(hidden, hidden)] * 2 + [(hidden, keys)] * 2 + [(hidden, inner)] * 3
    per_token = layers * sum(4 * rows * columns + 6 * RANK * (rows + columns) for rows, columns in shapes)
    lengths = LENGTHS[-ROWS:]
    labels = sum(0.9 * (length - hollow.TEMPLATE_TOKENS) for length in lengths)
    attention = layers * 3.5 * 4 * hidden * sum(length**2 for length in lengths)
    return per_token * sum(lengths) + 4 * vocabulary * hidden * labels + attention


def count(folder, gib, size, checkpointing, plugins=(), is_guarded=False):
    workspace = EmulatedWorkspace(folder, Card(gib * 1024))
    workspace.write_rows("rows.jsonl", LENGTHS)
    flags = [*rig.IN_ORDER, "--gradient_checkpointing", checkpointing, "--external_plugins", *plugins, COUNTER]
    typed = command(MODEL, "rows.jsonl", size, ROWS // size, *flags)
    rig.succeeded(workspace.guarded("--fastest", *typed) if is_guarded else workspace.plain(*typed))
    return json.loads(Path(folder, "work.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=lambda path: Path(path).resolve())
    parser.add_argument("--results", type=Path, help="keep each measurement in this file, and skip those it holds")
    options = parser.parse_args()
    results = Results(options.results)
    ways = {f"swiftguard, {gib} GiB": (gib, ROWS, "true", [PASSING_CHECK], True) for gib in (80, 24)}
    ways |= {"the peer": (80, ROWS, "true", [options.peer])} if options.peer else {}
    ways |= {f"batch {size}, checkpointing {on}": (80, size, on) for on, sizes in FIXED.items() for size in sizes}
    found = {name: results.get(name, count, *way) for name, way in ways.items()}
    rows = (
        (name, f"{own['flops'] / least_flops():.2f}", f"{own['calls']:,}", f"{own['copied'] / 2**30:.0f}", own["waits"])
        for name, own in found.items()
    )
    print_table(["", "FLOPs ÷ the least", "operator calls", "GiB copied", "waits for the card"], rows)


if __name__ == "__main__":
    main()
