"""The longest completion that GRPO trains, for Qwen2.5-7B with LoRA on emulated cards.

Completions grow with each step until the run fails. Generation is a stand-in, and so takes no memory.
"""

import argparse
import json
from pathlib import Path

from benchmarks.results import Results, print_table
from swiftguard.emulator import Card
from tests.emulator.workspace import EmulatedWorkspace, command

PLUGIN = Path(__file__).with_name("growing_completions.py")
CARDS = (24, 80)
MOST = 1 << 20
GRPO = "--rlhf_type grpo --reward_funcs noted --num_generations 2 --beta 0.04 --max_steps 100"


def longest(folder, gib, first, growth, is_guarded):
    workspace = EmulatedWorkspace(folder, Card(gib * 1024))
    workspace.write_rows("rows.jsonl", [100] * 100)
    limits = ["--max_length", MOST, "--max_completion_length", MOST, "--external_plugins", PLUGIN]
    typed = command("qwen2.5-7b", "rows.jsonl", 1, 2, *GRPO.split(), *limits, task="rlhf")
    env = {"FIRST_LENGTH": str(first), "GROWTH": str(growth)}
    done = workspace.guarded("--no-rehearse", *typed, env=env) if is_guarded else workspace.plain(*typed, env=env)
    assert Path(folder, "longest.json").exists(), done.stderr[-5000:]
    return {"tokens": json.loads(Path(folder, "longest.json").read_text())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="keep each measurement in this file, and skip those it holds")
    results = Results(parser.parse_args().results)
    rows = []
    for gib in CARDS:
        typed = results.get(f"{gib} GiB, as typed", longest, gib, 100 * gib, 1.1, False)["tokens"]
        guarded = results.get(f"{gib} GiB, guarded", longest, gib, 4 * typed, 1.2, True)["tokens"]
        rows.append((f"{gib} GiB", f"{typed:,}", f"{guarded:,}", f"{guarded / typed:.1f}"))
    print_table(["", "as typed", "guarded", "times"], rows)


if __name__ == "__main__":
    main()
