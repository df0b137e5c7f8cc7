"""What the savers gain and cost: the longest row on emulated cards, and the time of a step on the CPU.

Run: python -m benchmarks.savers [--only rows|time] [--jobs 2] [--results FILE]
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.results import Results, print_table
from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from swiftguard.emulator import Card
from tests.emulator.workspace import EmulatedWorkspace, command

HERE = Path(__file__).parent
CARDS_GIB = (24, 40, 80)
LONGEST = {"sft": 131_072, "dpo": 65_536}  # Qwen2.5's own limit, and half of it for each row of a pair
TASKS = {"sft": ["sft"], "dpo": ["rlhf", "--rlhf_type", "dpo"]}
PAIRS_OF_STEPS = 6
WIDE = "from examples.tiny import build; build.save_text_model(build.Path('wide'), hidden=1024, layers=1)"
TIMED = {  # the saver, the model, the task, the row's tokens and further flags
    "chunked_loss, SFT, hidden size 96": ("chunked_loss", "tiny", "sft", 1500, []),
    "chunked_loss, SFT, hidden size 1,024": ("chunked_loss", "wide", "sft", 1000, []),
    "chunked_loss, SFT, hidden size 96, a tuned head": ("chunked_loss", "tiny", "sft", 1500, ["--tuner_type", "full"]),
    "chunked_loss, DPO, hidden size 96": ("chunked_loss", "tiny", "dpo", 750, []),
    "attention": ("attention", "deep", "sft", 1500, ["--attn_impl", "eager"]),
    "tiled_mlp": ("tiled_mlp", "deep", "sft", 1500, []),
}


def seven_billion(folder, gib, task, *flags):
    workspace, (subcommand, *kind) = EmulatedWorkspace(folder, Card(gib * 1024)), TASKS[task]
    workspace.write_rows("rows.jsonl", [LONGEST[task], 300], pairs=task == "dpo")
    flags = [*kind, *rig.IN_ORDER, "--max_length", LONGEST[task] + 8, "--truncation_strategy", "left", *flags]
    return workspace, command("qwen2.5-7b", "rows.jsonl", 1, 1, *flags, task=subcommand)


def as_typed(folder, gib, task):
    workspace, typed = seven_billion(folder, gib, task, "--external_plugins", HERE / "longest_row.py")
    succeeded(workspace.plain(*typed))
    return {"tokens": json.loads((workspace.folder / "longest.json").read_text())}


def under_swiftguard(folder, gib, task):
    """The row is cut to the length that swiftguard confirms, with no headroom. The recipe then trains alone."""
    workspace, typed = seven_billion(folder, gib, task, "--external_plugins", "large_host.py")
    succeeded(workspace.guarded("search", "--recipe", "r.yaml", "--headroom", "0", "--max-data-loss", "100", *typed))
    recipe = workspace.recipe()
    alone = workspace.plain(*recipe["command"], env=recipe["env"])
    return {
        "tokens": min(recipe["settings"]["max_length"], LONGEST[task]),
        "finished": alone.returncode == 0,
        "peak_gib": recipe["memory"]["peak_gib"],
    }


def rows(pool, results):
    cases = list(product(CARDS_GIB, TASKS, (as_typed, under_swiftguard)))
    found = list(pool.map(lambda c: results.get(f"{c[0]} GiB, {c[1]}, {c[2].__name__}", c[2], *c[:2]), cases))
    columns = ("emulated card", "task", "as typed", "under swiftguard", "its peak", "the recipe alone")
    table = []
    for (gib, task, _), typed, ours in zip(cases[::2], found[::2], found[1::2], strict=True):
        tokens = f"{ours['tokens']:,}" + ", the whole row" * (ours["tokens"] == LONGEST[task])
        alone = "finished" if ours["finished"] else "**failed**"
        table.append((f"{gib} GiB", task.upper(), f"{typed['tokens']:,}", tokens, f"{ours['peak_gib']} GiB", alone))
    print_table(columns, table)


def timed(folder, saver, model, task, length, flags):
    folder, rng = Path(folder), random.Random(0)
    env = rig.environment("swift4") | {"SAVER": saver, "PYTHONPATH": str(HERE.parent)}
    rig.lay_out(folder, "text", "deep")
    if model == "wide":
        succeeded(rig.run(["python", "-c", WIDE], folder, env))
    row = build.chat(rng, 6, length - 20) | (
        {"rejected_response": build.words(rng, length - 20)} if task == "dpo" else {}
    )
    build.save_rows(folder / "rows.jsonl", [row] * (2 * PAIRS_OF_STEPS + 2))
    typed = ["swift", *TASKS[task], *rig.TEXT, "--model", model, "--dataset", "rows.jsonl", *rig.batch(1, 1), *flags]
    succeeded(rig.run([*typed, "--save_strategy", "no", "--external_plugins", HERE / "saver_timer.py"], folder, env))
    return json.loads((folder / "times.json").read_text())


def time(pool, results):
    table = []
    for name, found in zip(TIMED, pool.map(lambda name: results.get(name, timed, *TIMED[name]), TIMED), strict=True):
        costs = sorted(on / off - 1 for off, on in zip(found["without"], found["with"], strict=True))
        spread = f"{costs[0]:+.0%} to {costs[-1]:+.0%}"
        table.append((name, f"{median(found['without']):.2f} s", f"{median(costs):+.0%}", spread))
    print_table(("saver", "a step without", "with it", "spread"), table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rows", "time"])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        for part in (time, rows):
            if options.only in (None, part.__name__):
                part(pool, Results(options.results))


if __name__ == "__main__":
    main()
