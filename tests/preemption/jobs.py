"""Real trainings that a scheduler pre-empts and queues again. The tests and `benchmarks/preemption.py` share them."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from examples.tiny import rig
from tests.real.checks import CPU_DEEPSPEED, two_ranks

SCRIPT = f"""train.py --output_dir out --use_cpu true --report_to none --disable_tqdm true --learning_rate 0.01
    --logging_steps 1 --per_device_eval_batch_size 4 {" ".join(rig.batch(4, 2))}
    --save_strategy no""".split()
SWIFT = ["swift", "sft", *rig.TEXT, "--lora_dropout", "0.1", "--dataset", "short.jsonl", "--output_dir", "out"]
_PATIENCE_SECONDS = 300


class Job:
    """One command in a folder. `zero` is None for DDP, or a stage."""

    def __init__(self, folder, *flags, swift=False, ranks=1, zero=None):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.env = rig.environment("swift4")
        self.process = None
        self._is_swift = swift
        self._ranks = ranks
        self._words = [*(SWIFT if swift else SCRIPT), *map(str, flags)]
        if swift:
            rig.lay_out(folder)
        shutil.copy(Path(__file__).with_name("train.py"), folder)
        if ranks > 1:
            self._words += ["--ddp_backend", "gloo"]
        if zero is not None:
            self._shard(zero)

    def _shard(self, stage):
        (self.folder / "patch").mkdir(exist_ok=True)
        (self.folder / "patch/sitecustomize.py").write_text(CPU_DEEPSPEED)
        self.env |= {"DS_ACCELERATOR": "cpu", "PYTHONPATH": f"{self.folder / 'patch'}:{self.env.get('PYTHONPATH', '')}"}
        zero = {"stage": stage, "reduce_bucket_size": 500_000, "allgather_bucket_size": 500_000}
        automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        config = {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}
        (self.folder / "ds.json").write_text(json.dumps(config))
        self._words += ["--deepspeed", "ds.json", "--use_cpu", "false", "--bf16", "false", "--fp16", "false"]

    @property
    def command(self):
        """With another port each time, as a scheduler would give it."""
        port = two_ranks()["MASTER_PORT"]
        if self._is_swift:
            ranks = [f"NPROC_PER_NODE={self._ranks}", f"MASTER_PORT={port}"] if self._ranks > 1 else []
            return [*ranks, *self._words]
        torchrun = ["torchrun", "--nproc_per_node", str(self._ranks), "--master_port", port]
        return [*(torchrun if self._ranks > 1 else ["python"]), *self._words]

    def unbroken(self):
        """What it logs with no swiftguard and no signal."""
        rig.succeeded(rig.run(["env", *self.command], self.folder, self.env))
        return self.logged()

    def start(self, *options, command=None, **trouble):
        argv = [sys.executable, "-m", "swiftguard", "--resume", *options, *(command or self.command)]
        env = self.env | {"TROUBLE": json.dumps(trouble)}
        with (self.folder / "said").open("w") as said:
            self.process = subprocess.Popen(
                argv, cwd=self.folder, env=env, stdin=subprocess.DEVNULL, stdout=said, stderr=said
            )

    @property
    def said(self):
        return (self.folder / "said").read_text(errors="replace")

    def logged(self):
        if self._is_swift:
            return [{"step": step, "loss": loss} for step, loss in rig.logged_steps(self.folder / "out")]
        log = self.folder / "out.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def step(self):
        with contextlib.suppress(ValueError):  # a line is being written
            return max((entry.get("step", 0) for entry in self.logged()), default=0)
        return 0

    def wait_until(self, has_happened):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not has_happened():
            assert self.process.poll() is None, self.said[-6000:]
            assert time.monotonic() < deadline, self.said[-6000:]
            time.sleep(0.02)

    def terminate(self, *, everyone):
        """As Slurm does it, or as Kubernetes does."""
        own = psutil.Process(self.process.pid)
        for process in (*(own.children(recursive=True) if everyone else ()), own):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGTERM)

    def finish(self):
        try:
            return self.process.wait(_PATIENCE_SECONDS)
        finally:
            self.process.kill()
