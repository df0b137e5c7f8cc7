"""A folder with models in it, from which real ms-swift runs on CUDA. Tests, benchmarks and the demo share it."""

import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from examples.tiny import rig
from swiftguard.emulator import Emulator, build
from tests.emulator import hollow

PLUGINS = Path(__file__).with_name("plugins")
TINY = [
    *f"swift sft --model ./tiny --model_type llama --template qwen {rig.OFFLINE} {rig.REPEATABLE}".split(),
    *("--fp16", "false", "--output_dir", "out", "--external_plugins", "peaks.py"),
]


def command(model, data, size, accumulation, *flags, task="sft"):
    """For a model of hollow.py. Later flags override earlier ones."""
    return [
        *f"swift {task} --model ./{model} --model_type qwen2 --template qwen {rig.OFFLINE} --dataset {data}".split(),
        *("--torch_dtype", "bfloat16", "--num_train_epochs", "1", "--logging_steps", "1", "--save_strategy", "no"),
        *("--output_dir", "out", "--external_plugins", "peaks.py", *rig.batch(size, accumulation), *map(str, flags)),
    ]


class Workspace:
    """`env` decides the trainer and the cards."""

    shortened = ()  # flags that cut a long run short

    def __init__(self, folder, env):
        self.folder, self.env = Path(folder), env
        self.folder.mkdir(parents=True, exist_ok=True)
        rig.link_output(self.folder, Path(hollow.__file__), env=env)
        rig.link_output(self.folder, rig.BUILD, "text", env=env)
        shutil.copytree(PLUGINS, self.folder, dirs_exist_ok=True)

    def write_rows(self, name, lengths, **options):
        hollow.write_rows(self.folder / name, lengths, **options)

    def plain(self, *argv, env=None):
        for path in self.folder.glob("peaks-*.json"):
            path.unlink()
        return rig.run(argv, self.folder, self.env | (env or {}))

    def guarded(self, *argv, env=None):
        return self.plain(sys.executable, "-m", "swiftguard", *argv, env=env)

    def recipe(self, name="r.yaml"):
        return yaml.safe_load((self.folder / name).read_text())

    def devices(self):
        """What plugins/peaks.py wrote in the last run."""
        return [device for path in sorted(self.folder.glob("peaks-*.json")) for device in json.loads(path.read_text())]

    def peak(self):
        """Of the last run, on the device with the least room: the most that was allocated, and what lay outside."""
        peaks = [(device["allocated"] + device["outside"], device["total"]) for device in self.devices()]
        return max(peaks, key=lambda pair: pair[0] - pair[1])[0]


class EmulatedWorkspace(Workspace):
    """By default in the pinned environment `vision`, whose torch is the CUDA build."""

    def __init__(self, folder, *cards, shapes=True, env=None):
        env = env or rig.environment("vision")
        super().__init__(folder, env)
        self.emulator = Emulator(tempfile.mkdtemp(prefix="cards-", dir=folder), *cards)
        self.env = self.emulator.with_cuda(env, _torch(shutil.which("python3", path=env["PATH"])), shapes=shapes)


_torch = functools.cache(build.find_torch)
