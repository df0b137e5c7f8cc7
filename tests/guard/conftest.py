"""Each test runs on the CPU under a limit, and on the emulated card in its numeric mode."""

import shutil
from pathlib import Path

import pytest
import yaml

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.emulator import Card
from tests.conftest import SWIFTGUARD
from tests.emulator.workspace import EmulatedWorkspace
from tests.real.checks import CPU_DEEPSPEED

PLUGINS = Path(__file__).with_name("plugins")
HOST_MIB, CARD_MIB = 2600, 1700  # each leaves about 1 GiB for a step


class Device:
    def __init__(self, folder, name, once):
        self.folder, self._name, self._once = Path(folder), name, once
        self.is_card = name == "vision"
        self.env = rig.environment(name)
        rig.lay_out(folder, "text")
        shutil.copytree(PLUGINS, folder, dirs_exist_ok=True)
        shutil.copy(rig.BUILD.with_name("train.py"), folder)
        self._workspace = EmulatedWorkspace(folder, Card(8192), shapes=False) if self.is_card else None
        self.more_host_mib, self.card = 0, Card(CARD_MIB)

    def sft(self, data, size, accumulation, *flags):
        where = ["--fp16", "false", "--use_cpu", str(not self.is_card).lower()]
        return [
            "swift",
            "sft",
            *rig.TEXT,
            *where,
            "--dataset",
            data,
            *rig.batch(size, accumulation),
            "--output_dir",
            "out",
            *flags,
        ]

    def script(self, data, size, accumulation, *flags):
        fixed = "--model_name_or_path tiny --output_dir out --report_to none --num_train_epochs 1 --logging_steps 1"
        where = ["--use_cpu", str(not self.is_card).lower(), "--dataloader_pin_memory", "false"]
        return [
            "python",
            "own_losses.py",
            *fixed.split(),
            *where,
            "--train_file",
            data,
            *rig.batch(size, accumulation),
            *flags,
        ]

    def run(self, argv, env=None, *, is_limited=True):
        env = env or {}
        if not self.is_card:
            return rig.run(argv, self.folder, self.env | env, (HOST_MIB + self.more_host_mib) * is_limited)
        cards = [self.card if is_limited else Card(8192)] * int(env.get("NPROC_PER_NODE", 1))
        self._workspace.emulator.install(*cards)
        return self._workspace.plain(*argv, env=env)

    def swiftguard(self, *argv, env=None):
        return self.run([*SWIFTGUARD, *argv], env)

    def guarded(self, *argv, env=None):
        return self.swiftguard("--recipe", "r.yaml", *argv, env=env)

    def with_deepspeed(self):
        if not self.is_card:
            return {"DS_ACCELERATOR": "cpu", "PYTHONPATH": "patch"}
        deepspeed = rig.ENVS / "deepspeed"
        return {"PYTHONPATH": str(deepspeed), "PATH": f"{deepspeed / 'bin'}:{self.env['PATH']}"}

    def patch_deepspeed(self, folder):
        (folder / "patch").mkdir()
        (folder / "patch/sitecustomize.py").write_text("" if self.is_card else CPU_DEEPSPEED)

    def recipe(self):
        return yaml.safe_load((self.folder / "r.yaml").read_text())

    def alone(self, env=None, flags=()):
        """Runs the recipe without swiftguard, in a new output folder."""
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        return succeeded(self.run([*self.recipe()["command"], *flags], self.recipe()["env"] | (env or {})))

    def unlimited(self, argv, env=None, prepare=lambda folder: None):
        """The folder of a run with no limit and no swiftguard. Its output is in `stdout`."""
        env = env or {}

        def train(folder):
            device = Device(folder, self._name, self._once)
            prepare(folder)
            (folder / "stdout").write_text(succeeded(device.run(argv, env, is_limited=False)).stdout)

        return self._once([self._name, argv, {name: env[name] for name in env.keys() - {"MASTER_PORT"}}], train)


@pytest.fixture
def device(trainer_name, tmp_path, once):
    return Device(tmp_path, trainer_name, once)
