"""swiftguard on a real GPU of 16 GiB or more: a real CUDA OOM, the rehearsal, --memory-limit, resuming, fragmentation.

It needs torch, transformers and peft, and no network. Where swiftguard's own dependencies are missing, run
`make build/deps` on a connected machine and bring that folder along. `--cpu` runs the checks that need no GPU on a
tiny model, to keep this script itself working.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT)]
sys.path.append(str(ROOT / "build/deps"))

from swiftguard.core import GIB, Mode  # noqa: E402
from swiftguard.store.runs import StateFolder, read_run  # noqa: E402

SWIFTGUARD = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; import swiftguard.__main__"]
GPU_SHAPE = "--width 2048 --depth 16 --vocabulary 152064 --long_row 3072 --gradient_checkpointing true"
CPU_SHAPE = "--width 64 --depth 2 --vocabulary 49152 --long_row 400 --use_cpu true"
COMMON = "--per_device_train_batch_size 32 --num_train_epochs 1 --logging_steps 1 --save_steps 2 --report_to none"


class Checks:
    def __init__(self, on_cpu, folder):
        self.on_cpu, self.folder, self.failures = on_cpu, folder, 0
        self.limit = int(2.6 * GIB) if on_cpu else 12 * GIB

    def expect(self, holds, text):
        self.failures += not holds
        print(f"{'ok  ' if holds else 'FAIL'} {text}", flush=True)

    def guarded(self, name, *options, flags=""):
        """The run's journal, what the script measured itself, and swiftguard's standard error."""
        folder = self.folder / name
        folder.mkdir()
        script = [sys.executable, str(Path(__file__).with_name("gpu_trainer.py")), "--output_dir", "out"]
        script += f"{CPU_SHAPE if self.on_cpu else GPU_SHAPE} {COMMON} {flags}".split()
        device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": device}
        result = subprocess.run([*SWIFTGUARD, *options, *script], cwd=folder, env=env, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"FAIL {name}: exit code {result.returncode}\n{result.stderr[-6000:]}")
        run = read_run(StateFolder(folder / ".swiftguard").runs()[-1])
        return run, json.loads((folder / "out/result.json").read_text()), result.stderr

    def rehearsal(self, name, *options):
        run, own, _ = self.guarded(name, *options)
        real = [outcome for outcome in run.outcomes if outcome.trial.mode is Mode.REAL]
        print(f"     {run.hardware[0]['name']}, {own['parameters'] / 1e9:.2f} billion parameters")
        self.expect(run.verdict.evidence == "worst-case" and len(real) == 1, f"{name}: the real run meets no OOM")
        self.expect(any(outcome.failure for outcome in run.outcomes), f"{name}: batch 32 was seen to run out")
        self.expect(
            real[-1].peak <= real[-1].limit * 1.02, f"{name}: {real[-1].peak / GIB:.2f} GiB is within the limit"
        )
        if not self.on_cpu:
            error = run.verdict.peak / (own["allocated"] + own["outside"]) - 1
            self.expect(
                abs(error) < 0.05, f"{name}: the rehearsal's peak is {error:+.1%} from the real run's, by torch"
            )
            beyond = (real[-1].peak - own["reserved"]) / GIB
            self.expect(-0.25 < beyond < 2, f"{name}: NVML read {beyond:+.2f} GiB more than torch reserved")
        return own["losses"]

    def run(self):
        limit = ["--memory-limit", str(self.limit)]
        losses = self.rehearsal("memory limit", *limit)
        _, own, stderr = self.guarded("resume", "--no-rehearse", *(limit if self.on_cpu else ()))
        self.expect("resuming from step 4" in stderr, "resume: a late OOM goes on from step 4")
        gap = max(abs(first / second - 1) for first, second in zip(losses, own["losses"], strict=True))
        self.expect(gap < 5e-3, f"resume: the losses are within {gap:.0e} of an unbroken run's, relatively")
        if not self.on_cpu:
            self.rehearsal("whole card")
            run, _, _ = self.guarded("fragmentation", "--no-rehearse", *limit, flags="--long_row 16 --fragment true")
            changes = run.verdict.settings.changes_from(run.job.settings)
            self.expect(set(changes) == {"expandable_segments"}, f"fragmentation: what changes is {list(changes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    on_cpu = parser.parse_args().cpu
    has_gpu = (
        subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode == 0
    )
    if not on_cpu and not has_gpu:
        sys.exit(f"{sys.executable} has no torch that sees a GPU. Name another: make gpu-check PYTHON=...")
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(on_cpu, Path(folder))
        checks.run()
    sys.exit(bool(checks.failures))


if __name__ == "__main__":
    main()
