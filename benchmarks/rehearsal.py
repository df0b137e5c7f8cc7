"""How far a rehearsal can be trusted, on real ms-swift on the CPU, and how long its scan of the data takes.

accuracy: every micro-batch of each workload is first trained in full with no limit, and its peak is sampled from
outside. That is the exhaustive search. Then swiftguard runs the workload under several limits.
scan: the time that the probe takes to find the worst batches, on a data set that ms-swift has already tokenised.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from examples.tiny import build, rig
from swiftguard.core import MIB, Mode
from swiftguard.runtime.shared.cost import divisors
from swiftguard.runtime.shared.plan import SAVER_FACTS
from swiftguard.store.runs import StateFolder, read_run

ENV = "peers"
HEADROOM = 0.10
SWIFTGUARD = [sys.executable, "-m", "swiftguard"]
# The exhaustive search has only the batch to turn, and so has swiftguard here.
ONLY_THE_BATCH = [word for knob in (*SAVER_FACTS, "attention", "checkpointing") for word in ("--keep", knob)]
LIMITS = (2000, 2300, 2600, 3000, 3500, 4200)
WORKLOADS = {  # name: rows_per_step, flags
    "logits, one long row": (12, ["--dataset", "late.jsonl"]),
    "logits, long prompts": (8, ["--dataset", "prompts.jsonl"]),
    "activations, eager attention": (
        8,
        ["--model", "./deep", "--dataset", "spread.jsonl", "--attn_impl", "eager", "--gradient_checkpointing", "false"],
    ),
    "full fine-tune": (6, ["--dataset", "spread.jsonl", "--tuner_type", "full"]),
}
CACHE = """
import datasets, numpy, sys
small = datasets.load_from_disk("exported/train")
small.select(numpy.arange(int(sys.argv[1])) % len(small)).save_to_disk(sys.argv[2])
"""


def prepare(folder):
    rig.lay_out(folder, "text", "deep")
    rng = random.Random(7)
    build.save_rows(
        folder / "prompts.jsonl", [build.chat(rng, int(rng.paretovariate(0.8) * 10) % 450, 20) for _ in range(32)]
    )
    build.save_rows(
        folder / "spread.jsonl", [build.chat(rng, 8, min(500, int(rng.lognormvariate(4, 1)))) for _ in range(24)]
    )


def command(workload, size, output_dir):
    rows_per_step, flags = WORKLOADS[workload]
    return ["swift", "sft", *rig.TEXT, *flags, *rig.batch(size, rows_per_step // size), "--output_dir", output_dir]


def sampled_peak(argv, folder, env):
    """The largest data segment of the command's child, which is the trainer, read every two milliseconds."""
    peak = 0
    with subprocess.Popen(argv, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
                    peak = max(peak, int(Path(f"/proc/{child}/statm").read_text().split()[5]) * 4096)
            except OSError:
                pass
            time.sleep(0.002)
    assert process.returncode == 0, argv
    return peak


def guarded(workload, limit, folder, env):
    state = Path(tempfile.mkdtemp(dir=folder))
    argv = command(workload, WORKLOADS[workload][0], state / "out")
    rig.run([*SWIFTGUARD, "--memory-limit", f"{limit}MiB", "--state-dir", state, *ONLY_THE_BATCH, *argv], folder, env)
    return read_run(StateFolder(state).runs()[-1])


def confirmation(run):
    """Of the settings that the training began with. The verdict's peak may be a plan's, which is only a bound."""
    first = next(own.trial.settings for own in run.outcomes if own.trial.mode is Mode.REAL)
    return next(own for own in run.outcomes if own.trial.mode is Mode.CONFIRM and own.trial.settings == first)


def has_run_out(run):
    """In the training itself, whether the step was redone or the launch."""
    is_redone = bool(run.verdict.tally and run.verdict.tally.redone)
    return is_redone or any(own.trial.mode is Mode.REAL and own.failure for own in run.outcomes)


def accuracy(folder, env, pool):
    prepare(folder)
    pairs = [(name, size) for name, (rows_per_step, _) in WORKLOADS.items() for size in divisors(rows_per_step)]
    peaks = dict(
        zip(pairs, pool.map(lambda p: sampled_peak(command(*p, f"out-{id(p)}"), folder, env), pairs), strict=True)
    )
    cases = [(name, limit) for name in WORKLOADS for limit in LIMITS]
    print("workload | limit MiB | batch | exhaustive | real MiB | predicted | confirmed | launches", flush=True)
    predicted, confirmed, agreed, ooms = [], [], 0, 0
    for (name, limit), run in zip(cases, pool.map(lambda case: guarded(*case, folder, env), cases), strict=True):
        rows_per_step = WORKLOADS[name][0]
        fitting = (
            n
            for n in divisors(rows_per_step)
            if peaks[name, n] <= limit * MIB * (1 if n == rows_per_step else 1 - HEADROOM)
        )
        best = next(fitting, 1)
        is_short = has_run_out(run)
        ooms += is_short
        if is_short or run.exit_code or run.verdict.evidence != "worst-case":
            why = "after an OOM" if is_short else run.verdict.evidence
            print(f"{name} | {limit} | {run.verdict.status.value}, {why}", flush=True)
            continue
        outcome = confirmation(run)
        chosen = outcome.trial.settings.batch_size
        real = peaks[name, chosen]
        confirmed.append(outcome.peak / real - 1)
        forecast = "none"  # a command that fits as typed is run whole at once
        if outcome.trial.predicted:
            predicted.append(outcome.trial.predicted / real - 1)
            forecast = f"{predicted[-1]:+.1%}"
        agreed += best == chosen
        figures = f"{real // MIB} | {forecast} | {confirmed[-1]:+.1%} | {run.outcomes[-1].launch - 1}"
        print(f"{name} | {limit} | {chosen} | {best} | {figures}", flush=True)
    print(f"{len(cases)} combinations; {ooms} real runs ran out of memory; the exhaustive batch in {agreed}")
    for name, errors in (("predicted", predicted), ("confirmed", confirmed)):
        sizes = list(map(abs, errors))
        print(f"{name} peak: median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


def scan(folder, env):
    rig.lay_out(folder)
    model = rig.TEXT[:6]
    export = ["swift", "export", *model, "--use_hf", "true", "--dataset", "late.jsonl", "--to_cached_dataset", "true"]
    rig.run([*export, "--output_dir", "exported"], folder, env, check=True)
    for rows in (100_000, 1_000_000):
        rig.run(["python", "-c", CACHE, rows, f"rows-{rows}"], folder, env, check=True)
        argv = [
            "swift",
            "sft",
            *rig.TEXT,
            "--cached_dataset",
            f"rows-{rows}",
            *rig.batch(4, 4),
            "--num_train_epochs",
            "3",
        ]
        rig.run([*SWIFTGUARD, "search", "--state-dir", f"state-{rows}", *argv], folder, env, check=True)
        survey = read_run(StateFolder(folder / f"state-{rows}").runs()[-1]).outcomes[0].survey
        print(
            f"{survey.train.size:,} rows, 3 epochs, {len(survey.train.worst)} batch sizes: {survey.seconds:.1f} s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "scan"])
    parser.add_argument("--jobs", type=int, default=2, help="launches side by side, for the accuracy part")
    options = parser.parse_args()
    env = rig.environment(ENV)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        if options.only != "scan":
            accuracy(Path(folder), env, pool)
        if options.only != "accuracy":
            scan(Path(folder), env)


if __name__ == "__main__":
    main()
