"""Whether `swiftguard size` is right: each command then runs alone, on emulated cards 3% larger and 10% smaller.

Run: python -m benchmarks.size [--results FILE] [--only NAME ...]
"""

import argparse
import hashlib
import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import Results, print_table
from examples.tiny import rig
from swiftguard.emulator import Card
from tests.emulator import hollow
from tests.emulator.workspace import EmulatedWorkspace, command

LARGER, SMALLER = 1.03, 0.90
STEPS = 4
WRITER = Path(__file__).with_name("hollow_vision.py")
VISION = "--model ./vision/model --model_type qwen2_vl --template qwen2_vl --dataset images.jsonl"
FULL = "--tuner_type full"
EVALUATES = "--split_dataset_ratio 0.3 --eval_strategy epoch --per_device_eval_batch_size"


class Case(NamedTuple):
    model: str
    batch: int
    accumulation: int
    longest: int  # tokens of a row, or pixels of an image
    flags: str = ""
    ranks: int = 1
    task: str = "sft"


CASES = {
    "7B LoRA": Case("qwen2.5-7b", 2, 2, 4096),
    "2B vision LoRA": Case("vision", 2, 1, 2_000_000),
    "1.8B full, two ranks": Case("qwen-1.8b", 2, 2, 2048, FULL, ranks=2),
    "7B full": Case("qwen2.5-7b", 1, 2, 2048, FULL),
    "7B LoRA DPO": Case("qwen2.5-7b", 1, 2, 3000, task="rlhf", flags="--rlhf_type dpo"),
    "2B vision full, trained tower": Case("vision", 1, 2, 1_000_000, f"{FULL} --freeze_vit false"),
    "1.8B LoRA, a large eval batch": Case("qwen-1.8b", 1, 2, 4096, f"{EVALUATES} 4"),
    "14B LoRA": Case("qwen2.5-14b", 1, 1, 8192),
    "1.8B LoRA, no checkpointing": Case("qwen-1.8b", 4, 1, 1024, "--gradient_checkpointing false"),
    "1.8B LoRA, eager": Case("qwen-1.8b", 1, 2, 8192, "--attn_impl eager"),
    "1.8B full, unfused AdamW": Case("qwen-1.8b", 1, 1, 512, f"{FULL} --optim adamw_torch"),
    "7B LoRA, two ranks": Case("qwen2.5-7b", 2, 1, 2048, ranks=2),
    "1.8B LoRA, short rows": Case("qwen-1.8b", 1, 2, 256),
    "1.8B full DPO": Case("qwen-1.8b", 2, 1, 1024, f"{FULL} --rlhf_type dpo", task="rlhf"),
    "1.8B full, float32": Case("qwen-1.8b", 2, 2, 1024, f"{FULL} --torch_dtype float32 --fp16 false"),
    "3B LoRA, one row of 30,000": Case("qwen2.5-3b", 1, 1, 30_000),
    "7B LoRA of rank 128, batch 8": Case("qwen-7b", 8, 1, 1024, "--lora_rank 128"),
    "1.8B full, Adafactor": Case("qwen-1.8b", 4, 2, 2048, f"{FULL} --optim adafactor"),
    "1.8B LoRA, float16, cut rows": Case(
        "qwen-1.8b", 4, 1, 8192, "--torch_dtype float16 --max_length 2048 --truncation_strategy right"
    ),
    "2B vision LoRA, two ranks": Case("vision", 1, 2, 1_000_000, ranks=2),
}


def lay_out_vision(workspace):
    def make(built):
        argv = ["python3", WRITER, workspace.folder / "tiny-vl", built / "model"]
        subprocess.run(argv, env=rig.environment("vision"), check=True)

    rig.lay_out(workspace.folder, "vision")
    built = rig.built_once(f"models/hollow-vision-{hashlib.sha256(WRITER.read_bytes()).hexdigest()[:8]}", make)
    (workspace.folder / "vision").symlink_to(built)


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(folder, case):
    workspace = EmulatedWorkspace(folder, Card(1024))
    flags, env = case.flags.split(), {"NPROC_PER_NODE": str(case.ranks)} if case.ranks > 1 else {}
    if case.model == "vision":
        lay_out_vision(workspace)
        flags = [*VISION.split(), "--max_pixels", case.longest, "--max_length", 16_384, *flags]
    else:
        count = STEPS * case.batch * case.accumulation * case.ranks
        lengths = [*hollow.uneven(count - 1, case.longest / 3, case.longest), case.longest]
        workspace.write_rows("rows.jsonl", lengths, pairs=case.task == "rlhf")
    typed = command(case.model, "rows.jsonl", case.batch, case.accumulation, *flags, task=case.task)

    before = cpu_seconds()
    argv = [sys.executable, "-m", "swiftguard", "size", "--json", *typed]
    sized = rig.run(argv, folder, rig.environment("vision") | env)
    if sized.returncode:
        return {"gib": None, "error": sized.stderr[-2000:]}
    answer = json.loads(sized.stdout)
    found = {"gib": answer["as_typed_gib"], "seconds": round(cpu_seconds() - before), "answer": answer}
    for name, factor in (("larger", LARGER), ("smaller", SMALLER)):
        workspace.emulator.install(*[Card(round(found["gib"] * factor * 1024))] * case.ranks)
        backend = ["--ddp_backend", "gloo"] if case.ranks > 1 else []
        run = workspace.plain(*typed, *backend, env=env | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
        failure = "OOM" if "CUDA out of memory" in run.stderr else f"failed: {run.stderr[-300:]}"
        found[name] = failure if run.returncode else "holds"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="go on from this file, and add to it")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    args = parser.parse_args()
    results = Results(args.results)
    found = {name: results.get(name, measure, CASES[name]) for name in args.only}
    columns = ["command", "`as_typed_gib`", "CPU seconds", "3% larger", "10% smaller"]
    print_table(
        columns, ([name, *map(own.get, ("gib", "seconds", "larger", "smaller"))] for name, own in found.items())
    )
    right = sum((own.get("larger"), own.get("smaller")) == ("holds", "OOM") for own in found.values())
    print(f"\n{right} of {len(found)} are right")
    sys.exit(right < len(found))


if __name__ == "__main__":
    main()
