"""Real ms-swift on the CPU, with the tiny models of `build.py`. The demo, the tests and the benchmarks share it."""

import fcntl
import hashlib
import json
import os
import resource
import subprocess
from pathlib import Path

MIB = 1 << 20
ENVS = Path(os.environ.get("SWIFTGUARD_ENVS", Path.home() / ".cache/swiftguard-envs"))
BUILD = Path(__file__).with_name("build.py")

OFFLINE = "--use_hf true --check_model false --report_to none --dataloader_num_workers 0"
REPEATABLE = "--torch_dtype float32 --lora_dropout 0 --logging_steps 1 --num_train_epochs 1"
ON_THE_CPU = f"--use_cpu true {OFFLINE} {REPEATABLE}"
TEXT = f"--model ./tiny --model_type llama --template qwen {ON_THE_CPU}".split()
VISION = f"--model ./tiny-vl --model_type qwen2_vl --template qwen2_vl --attn_impl eager {ON_THE_CPU}".split()
# What is freed goes back, as on a card. The heap would keep a part that differs from run to run.
NO_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(8 << 20)}
NO_HEAP["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # with bfloat16 instructions, oneDNN keeps a kernel for each shape that it meets
IN_ORDER = ["--dataset_shuffle", "false", "--train_dataloader_shuffle", "false"]


def batch(size, accumulation):
    return ["--per_device_train_batch_size", str(size), "--gradient_accumulation_steps", str(accumulation)]


LATE_OOM = ["swift", "sft", *TEXT, *IN_ORDER, "--dataset", "late.jsonl", *batch(12, 1), "--output_dir", "out"]
LONG_ROW = ["swift", "sft", *TEXT, *IN_ORDER, "--dataset", "outlier.jsonl", *batch(1, 7), "--output_dir", "out"]


def environment(name):
    """The variables for running the pinned environment `name` of tests/envs, with no network."""
    folder = ENVS / name / "bin"
    if not folder.is_dir():
        raise RuntimeError(f"the environment {name} is not installed: run `make {folder.parent}/lock.txt`")
    return offline([str(folder)])


def offline(programs):
    """The variables for a trainer whose programs are in these folders."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("SWIFTGUARD_")}
    return inherited | {
        "PATH": os.pathsep.join((*programs, os.environ["PATH"])),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def built_once(name, make):
    """A folder that checkouts share, filled by `make` if it is new."""
    built = ENVS / name
    built.mkdir(parents=True, exist_ok=True)
    with open(built / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (built / ".done").exists():
            make(built)
            (built / ".done").touch()
    return built


def link_output(folder, script, *arguments, env):
    """Link into `folder` what the trainer's Python makes of `script`. It runs once for each version of the script."""

    def make(built):
        subprocess.run(["python3", script, built, *arguments], env=env, check=True, stdout=subprocess.DEVNULL)

    name = "-".join((script.stem, *arguments, hashlib.sha256(script.read_bytes()).hexdigest()[:8]))
    for entry in built_once(f"models/{name}", make).glob("[!.]*"):
        Path(folder, entry.name).unlink(missing_ok=True)
        Path(folder, entry.name).symlink_to(entry)


def lay_out(folder, *kinds):
    """Link the tiny models and their data into `folder`."""
    for kind in kinds or ("text",):
        link_output(folder, BUILD, kind, env=environment("vision" if kind == "vision" else "swift4"))


def run(argv, folder, env, limit_mib=None, **options):
    """Run a command to its end. With a limit, it runs as on a device of that size."""

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (limit_mib * MIB, limit_mib * MIB))

    options = {"capture_output": True, "text": True, "errors": "replace", "stdin": subprocess.DEVNULL, **options}
    return subprocess.run(list(map(str, argv)), cwd=folder, env=env, preexec_fn=limit if limit_mib else None, **options)


def succeeded(result):
    assert result.returncode == 0, result.stderr[-6000:]
    return result


def logged_steps(output_dir):
    """(step, loss) for every step that ms-swift logged, in all its version folders, in the order in which they ran."""
    logs = sorted(Path(output_dir).rglob("logging.jsonl"), key=lambda log: int(log.parent.name[1:].partition("-")[0]))
    entries = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    return [
        (int(str(entry.get("global_step/max_steps", entry.get("global_step"))).partition("/")[0]), float(entry["loss"]))
        for entry in entries
        if "loss" in entry
    ]
