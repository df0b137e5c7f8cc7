"""Whether recipes hold on CUDA: seeded tight jobs are searched on emulated cards, and each recipe then runs alone.

Run: python -m benchmarks.cuda_recipes [--fastest] [--jobs 2] [--results FILE]

Under --fastest the check is made to pass, since the card has no numbers, so that every job gets a plan for speed. The
peak in such a recipe is that of the heaviest piece that the plan allows, which a run need not meet.
"""

import argparse
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.results import Results, print_table
from benchmarks.work import PASSING_CHECK
from examples.tiny import rig
from swiftguard.core import GIB
from swiftguard.emulator import Card
from tests.emulator import hollow
from tests.emulator.workspace import EmulatedWorkspace, command
from tests.real.checks import two_ranks

STEPS = 50
TOLERANCE = 0.02
CARDS_GIB = (16, 24, 32, 40, 48, 80)
BILLIONS = {"qwen-1.8b": 1.84, "qwen2.5-3b": 3.4, "qwen-7b": 7.72, "qwen2.5-7b": 7.62, "qwen2.5-14b": 14.77}
SPREADS = {"even": 0.15, "cut at max_length": 0.8, "long tail": 0.8}
LAYOUTS = ("one card",) * 4 + ("two ranks", "split model")


@dataclass(frozen=True)
class Case:
    seed: int
    model: str
    tuner: str
    layout: str
    cards_gib: tuple[int, ...]
    spread: str
    batch: int
    accumulation: int
    longest: int
    keeps_allocator: bool

    def lengths(self):
        count = STEPS * self.batch * self.accumulation * (2 if self.layout == "two ranks" else 1)
        if self.spread == "cut at max_length":
            return hollow.uneven(count, self.longest / 3, self.longest, spread=SPREADS[self.spread], seed=self.seed)
        lengths = hollow.uneven(count, 1000, 1 << 30, spread=SPREADS[self.spread], seed=self.seed)
        return [max(64, length * self.longest // max(lengths)) for length in lengths]


def draw(seed, *, keeps_allocator):
    """A rough formula, which owes nothing to swiftguard, chooses the longest row so that the card is nearly full."""
    rng = random.Random(seed)
    tuner, layout = rng.choice(["lora", "lora", "full"]), LAYOUTS[seed % len(LAYOUTS)]
    for attempt in itertools.count():  # the cards take turns, but one that no model suits gives way to the next
        (model,) = rng.choices(list(BILLIONS), BILLIONS.values())  # the small ones suit more cards
        card = CARDS_GIB[(seed // 5 + attempt // 30) % len(CARDS_GIB)]
        vocabulary, hidden, _, layers, *_ = hollow.MODELS[model]
        copies = 1.01 if tuner == "lora" else 5 if layout == "two ranks" else 4
        static = 2e9 * BILLIONS[model] * copies / (2 if layout == "split model" else 1) + 0.6 * GIB
        # Half of the jobs fit as typed, but only just. In the others, half the batch does.
        is_too_large = keeps_allocator or rng.random() < 0.5
        fill = rng.uniform(0.55, 0.7) if keeps_allocator else rng.uniform(0.84, 0.93 if is_too_large else 0.97)
        fitting = rng.choice([1, 2, 4, 8])
        longest = int((fill * card * GIB - static) / (12 * vocabulary + 2 * hidden * layers) / fitting)
        if 700 <= longest <= 16_000:
            break
    cards = (card,) if layout == "one card" else (card, rng.choice([size for size in CARDS_GIB if size >= card][:2]))
    batch, accumulation = (2 * fitting, 1) if is_too_large else (fitting, rng.choice([1, 2]))
    return Case(
        seed, model, tuner, layout, cards, rng.choice(list(SPREADS)), batch, accumulation, longest, keeps_allocator
    )


def measure(folder, case, fastest):
    workspace = EmulatedWorkspace(folder, *(Card(size * 1024) for size in case.cards_gib))
    workspace.write_rows("rows.jsonl", case.lengths())
    flags = ["--tuner_type", case.tuner, *(["--external_plugins", "peaks.py", PASSING_CHECK] if fastest else [])]
    typed = command(case.model, "rows.jsonl", case.batch, case.accumulation, *flags)
    env = {}
    if case.layout == "two ranks":
        typed, env = [*typed, "--ddp_backend", "gloo"], two_ranks()
    options = ["--keep", "expandable_segments"] if case.keeps_allocator else ["--fastest"] if fastest else []
    search = workspace.guarded("search", "--recipe", "r.yaml", *options, *typed, env=env)
    if search.returncode:
        return {"result": f"the search ended with {search.returncode}", "log": search.stderr[-3000:]}
    recipe = workspace.recipe()
    workspace.guarded("export", "r.yaml", "--output", "train.sh")
    alone = workspace.plain("bash", "train.sh")
    steps = len(rig.logged_steps(workspace.folder / "out"))
    result = "finished" if alone.returncode == 0 and steps >= STEPS else f"stopped after {steps} steps"
    return {
        "result": "out of memory" if "out of memory" in alone.stderr else result,
        "changes": {knob: new for knob, new in recipe["settings"].items() if new != recipe["original"][knob]},
        "evidence": recipe["evidence"],
        "plan": recipe.get("plan"),
        "launches": len(recipe["trials"]),
        "log": search.stderr[-3000:] if len(recipe["trials"]) > 1 else alone.stderr[-3000:] if alone.returncode else "",
        "rows_lost": recipe["data_loss"]["rows"],
        **recipe["memory"],
        "run_gib": workspace.peak() / GIB if result == "finished" else None,
    }


def error(found):
    return found["peak_gib"] / found["run_gib"] - 1


def summary(name, measured):
    finished = [found for found in measured if found["result"] == "finished"]
    errors = sorted(map(error, finished)) or [float("nan")]
    fills = sorted(found["run_gib"] / found["limit_gib"] for found in finished) or [float("nan")]
    return [
        name,
        len(measured),
        len(finished),
        sum(bool((found["plan"] or {}).get("packing")) for found in finished),
        sum(found["launches"] == 1 for found in finished),
        sum(abs(value) <= TOLERANCE for value in errors),
        f"{errors[0]:+.1%} to {errors[-1]:+.1%}",
        f"{fills[0]:.0%} to {fills[-1]:.0%}, median {median(fills):.0%}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tight", type=int, default=60, help="the number of tight jobs")
    parser.add_argument("--kept", type=int, default=6, help="and of jobs with --keep expandable_segments")
    parser.add_argument("--fastest", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path)
    args = parser.parse_args()
    results = Results(args.results)
    cases = [draw(seed, keeps_allocator=False) for seed in range(args.tight)]
    cases += [draw(1000 + seed, keeps_allocator=True) for seed in range(0 if args.fastest else args.kept)]

    def measured_once(case):
        return results.get(f"{case}, fastest" if args.fastest else repr(case), measure, case, args.fastest)

    with ThreadPoolExecutor(args.jobs) as pool:
        measured = dict(zip(cases, pool.map(measured_once, cases), strict=True))
    tight = {case: found for case, found in measured.items() if not case.keeps_allocator}
    groups = {"all tight jobs": list(tight.values())}
    for case, found in sorted(tight.items(), key=lambda pair: (pair[0].tuner, pair[0].layout)):
        groups.setdefault(f"{case.tuner}, {case.layout}", []).append(found)
    groups["`--keep expandable_segments`"] = [found for case, found in measured.items() if case.keeps_allocator]
    columns = ["emulated", "jobs", "finished", "packed", "in one launch", "peak within 2%"]
    columns += ["recipe's peak against the run's", "card filled"]
    print_table(columns, [summary(name, group) for name, group in groups.items() if group])
    for case, found in measured.items():
        if found["result"] != "finished" or abs(error(found)) > TOLERANCE or found["rows_lost"] or found.get("log"):
            print(f"\n{case}\n{found}")


if __name__ == "__main__":
    main()
