"""Each test runs on the CPU under a limit, or on the emulated card in its numeric mode, in forks of a warm process."""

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
from tests.warm import Warm

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ROOM_MIB = 200  # beyond the imports, or a card's context: the short rows fit, and a batch with a long one does not
CARD = Card(8192)
PATCH_WHAT_IS_IMPORTED = """
for name in PATCHES.keys() & sys.modules.keys() if "LOCAL_RANK" in os.environ else ():
    PATCHES.pop(name)(sys.modules[name])
"""


class Device:
    def __init__(self, folder, name, once):
        self.folder, self._name, self._once = Path(folder), name, once
        self.is_card = name == "vision"
        self.room_mib = ROOM_MIB
        self._is_cold = False
        self.env = rig.environment(name)
        shutil.copytree(HERE / "plugins", folder, dirs_exist_ok=True)
        shutil.copy(rig.BUILD.with_name("train.py"), folder)
        if self.is_card:
            workspace = EmulatedWorkspace(folder, CARD, shapes=False, env=self.env)
            self.env, self._emulator = workspace.env, workspace.emulator
        else:
            self.env["DS_ACCELERATOR"] = "cpu"
            (self.folder / "patch").mkdir()
            (self.folder / "patch/sitecustomize.py").write_text(CPU_DEEPSPEED + PATCH_WHAT_IS_IMPORTED)
        rig.link_output(folder, HERE / "models.py", env=rig.environment("swift4") | {"PYTHONPATH": str(ROOT)})
        self._warm = Warm(once, self.env)

    def sft(self, data, size, accumulation, *flags):
        fixed = f"--model ./small --fp16 false --use_cpu {str(not self.is_card).lower()} --output_dir out"
        return ["swift", "sft", *rig.TEXT, *fixed.split(), "--dataset", data, *rig.batch(size, accumulation), *flags]

    def rlhf(self, kind, *words):
        return ["swift", "rlhf", "--rlhf_type", kind, *self.sft(*words)[2:]]

    def script(self, data, size, accumulation, *flags):
        fixed = "--model_name_or_path small --output_dir out --report_to none --num_train_epochs 1 --logging_steps 1"
        fixed += f" --use_cpu {str(not self.is_card).lower()} --dataloader_pin_memory false"
        return ["python", "own_losses.py", *fixed.split(), "--train_file", data, *rig.batch(size, accumulation), *flags]

    def run(self, argv, env=None, *, is_limited=True):
        env = env or {}
        limit = None
        if self.is_card:  # transformers cannot load onto a card of under 1.2 GiB, so a large context takes the rest
            spare = Card(1700).usable_mib - CARD.context_mib - CARD.kernels_mib - self.room_mib
            card = Card(1700, context_mib=CARD.context_mib + spare) if is_limited else CARD
            self._emulator.install(*[card] * int(env.get("NPROC_PER_NODE", 1)))
        elif is_limited:
            limit = self._warm.imports_mib(argv) + self.room_mib
        if self._is_cold:
            return rig.run(argv, self.folder, self._warm.env | env)
        return self._warm.run(argv, self.folder, env, limit)

    def swiftguard(self, *argv, env=None):
        return self.run([*SWIFTGUARD, *argv], env)

    def under_the_library(self, command, *plugins, env=None):
        """An ms-swift command whose Trainer is given to `swiftguard.guard`, with no supervisor."""
        argv = [*command, "--external_plugins", *plugins, "call_guard.py"]
        return self.run(argv, {"PYTHONPATH": str(ROOT)} | (env or {}))

    def with_deepspeed(self, *, is_oldest=False):
        """The variables for it."""
        if is_oldest:
            self._is_cold = True  # a warm process may have imported the other
            return {"PYTHONPATH": f"patch:{rig.ENVS / 'deepspeed-oldest'}"}
        if not self.is_card:
            return {"PYTHONPATH": "patch"}
        self._is_cold = True  # transformers has already found that this environment has no DeepSpeed
        deepspeed = rig.ENVS / "deepspeed"
        return {"PYTHONPATH": str(deepspeed), "PATH": f"{deepspeed / 'bin'}:{self.env['PATH']}"}

    def guarded(self, *argv, env=None):
        return self.swiftguard("--recipe", "r.yaml", *argv, env=env)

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
            device._is_cold = self._is_cold
            prepare(folder)
            (folder / "stdout").write_text(succeeded(device.run(argv, env, is_limited=False)).stdout)

        return self._once([self._name, argv, {name: env[name] for name in env.keys() - {"MASTER_PORT"}}], train)


@pytest.fixture
def device(trainer_name, tmp_path, once):
    return Device(tmp_path, trainer_name, once)
