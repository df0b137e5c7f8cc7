"""Real ms-swift under `swiftguard --fastest`, beside every fixed batch and ms-swift's own fast options.

With a GPU: Qwen2.5-7B of random weights, in this Python and with no network, as for `make gpu-check`. Otherwise
SmolLM2-135M and a tiny vision model, on one core. All ways train on the same rows in the same order.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check import DESCRIBE, with_missing_wheels
from benchmarks.results import Results, print_table
from examples.tiny import pretrained, rig
from swiftguard.runtime.shared.cost import divisors
from tests.emulator import hollow

TIMER = Path(__file__).with_name("speed_timer.py")
ITS_OWN = ("--padding_free true --attn_impl flash_attn", "--use_liger_kernel true")
WORDS = "the a small large red quiet dog river house sees finds follows near under and then".split()  # noqa: SIM905
# Each run is a fork, so that the imports are paid for once. A batch that fails rules out the larger ones of its kind.
SWEEP = """
import json, os, sys, time
import swift.pipelines

task, deadline, kinds = json.loads(sys.argv[1])
for runs in kinds:
    for arguments in runs:
        if time.time() > deadline:
            sys.exit()
        if not os.fork():
            getattr(swift.pipelines, f"{task}_main")(arguments)
            os._exit(0)
        if os.wait()[1]:
            break
"""


@dataclass(frozen=True)
class Workload:
    length: Callable[[random.Random], float]  # of an answer
    rows_per_step: int = 8
    kind: str = "text"  # or pairs, or images
    steps: int = 4
    warm_up: int = 1

    @property
    def task(self):
        return "rlhf" if self.kind == "pairs" else "sft"

    def write_rows(self, folder, seed):
        draw = random.Random(seed)
        with open(folder / "rows.jsonl", "w") as file:
            for _ in range(self.rows_per_step * self.steps):
                answer, other = (" ".join(draw.choices(WORDS, k=max(2, int(self.length(draw))))) for _ in range(2))
                prompt = "<image>Say some words." if self.kind == "images" else "Say some words."
                row = {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}
                extras = {"pairs": {"rejected_response": other}, "images": {"images": [str(folder / "small.png")]}}
                print(json.dumps(row | extras.get(self.kind, {})), file=file)


CPU = {
    "long-tailed rows": Workload(lambda draw: min(400, draw.lognormvariate(3.4, 0.9))),
    "short rows": Workload(lambda draw: draw.randint(4, 30)),
    "long rows": Workload(lambda draw: draw.randint(250, 600), rows_per_step=2),
    "equal rows": Workload(lambda _: 48),
    "DPO": Workload(lambda draw: min(200, draw.lognormvariate(3, 0.9)), rows_per_step=4, kind="pairs"),
    "images": Workload(lambda draw: min(400, draw.lognormvariate(3.4, 0.9)), kind="images", steps=12),
}
# Its rows come twice and the second time counts, since cuDNN plans its attention anew for each shape.
CARD = Workload(lambda _: 0, rows_per_step=32, steps=4, warm_up=2)


def on_the_cpu(folder, workload, seed):
    """The environment, and the flags for the model."""
    workload.write_rows(folder, seed)
    if workload.kind == "images":
        rig.lay_out(folder, "vision")
        return rig.environment("vision"), [*rig.VISION, "--attn_impl", "sdpa"]
    return rig.environment("swift4"), [*rig.TEXT, "--model", str(pretrained.smollm2())]


def on_the_card(folder, workload, seed):
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    env = with_missing_wheels(folder / "packages") | {"CUDA_VISIBLE_DEVICES": device, "HOLLOW_WEIGHTS": "1"}
    rig.link_output(folder, Path(hollow.__file__), env=env)
    lengths = hollow.uneven(workload.rows_per_step * workload.warm_up, 400, 2048, seed=seed)
    hollow.write_rows(folder / "rows.jsonl", lengths)
    model = "--model ./qwen2.5-7b --model_type qwen2 --template qwen --torch_dtype bfloat16"
    return env, f"{model} {rig.OFFLINE} --logging_steps 1 --num_train_epochs 2".split()


def measure(folder, workload, lay_out, seed, deadline):
    """The times of each way that ran."""
    folder = Path(folder)
    env, model = lay_out(folder, workload, seed)
    shutil.copy(TIMER, folder)

    def arguments(size, more=""):
        name = f"batch {size} {more}".strip()
        data = ["--dataset", "rows.jsonl", *rig.IN_ORDER, *rig.batch(size, workload.rows_per_step // size)]
        output = ["--save_strategy", "no", "--output_dir", f"out/{name}", "--external_plugins", TIMER.name]
        return [*model, *data, *output, *more.split(), *(["--rlhf_type", "dpo"] if workload.kind == "pairs" else [])]

    typed = ["swift", workload.task, *arguments(workload.rows_per_step), "--output_dir", "out/swiftguard"]
    guarded = rig.succeeded(rig.run([sys.executable, "-m", "swiftguard", "--fastest", *typed], folder, env))
    print(*(line for line in guarded.stderr.splitlines() if "for speed:" in line), file=sys.stderr)
    without = "--gradient_checkpointing false"
    kinds = ["", without, *(f"{own} {more}" for more in ("", without) for own in (" ".join(ITS_OWN), *ITS_OWN))]
    runs = [[arguments(size, more) for size in reversed(divisors(workload.rows_per_step))] for more in kinds]
    rig.run(["python", "-c", SWEEP, json.dumps([workload.task, deadline, runs])], folder, env)
    times = {path.parent.name: json.loads(path.read_text()) for path in folder.glob("out/*/times.json")}
    return {"ways": len(times), "times": times, "is_cut_short": time.time() > deadline}


def row_of(name, workload, times):
    ours = times.pop("swiftguard")
    reference = times["batch 1"]
    tokens = sum(reference["tokens"][workload.warm_up : workload.steps])
    speeds = {way: tokens / sum(own["steps"][workload.warm_up :]) for way, own in times.items()}
    speed = tokens / sum(ours["steps"][workload.warm_up :])

    def against(is_wanted):
        best = max(filter(is_wanted, speeds), key=speeds.get, default=None)
        return f"{speed / speeds[best]:.2f} ({best})" if best else "does not run"

    return (
        name,
        f"{speed:,.0f}",
        against(lambda way: "--" not in way),
        against(lambda way: "padding_free" not in way and "liger" not in way),
        against(lambda way: "padding_free" in way or "liger" in way),
        f"{ours['before']:.1f} s",
        f"{sum(ours['checks']):.1f} s",
        f"{max(abs(mine - its) for mine, its in zip(ours['losses'], reference['losses'], strict=True)):.0e}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(CPU))
    parser.add_argument("--seed", type=int, default=1, help="of the rows")
    parser.add_argument("--seconds", type=int, default=520, help="on a GPU: after this long, no further way begins")
    parser.add_argument("--results", type=Path, help="keep each measurement in this file, and skip those it holds")
    options = parser.parse_args()
    results = Results(options.results)
    card = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True)
    if card.returncode:
        workloads, lay_out, deadline = {name: CPU[name] for name in options.only or CPU}, on_the_cpu, 1e18
    else:
        workloads, lay_out, deadline = {card.stdout.splitlines()[-2]: CARD}, on_the_card, time.time() + options.seconds
    rows = []
    for name, workload in workloads.items():
        found = results.get(f"{name}, seed {options.seed}", measure, workload, lay_out, options.seed, deadline)
        rows.append(row_of(f"{name} (out of time)" if found["is_cut_short"] else name, workload, dict(found["times"])))
    against = "÷ best batch", "÷ best, checkpointing or not", "÷ best with padding-free or Liger"
    print_table(["", "tokens a second", *against, "planning", "checks", "gap in loss"], rows)


if __name__ == "__main__":
    main()
