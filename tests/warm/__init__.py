"""Runs a trainer's commands as forks of a process that has imported its libraries, which saves 5 to 10 s a launch."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from examples.tiny import rig

HERE = Path(__file__).parent
PROGRAMS = ("python", "swift", "torchrun")
# Fewer threads and reserves, which would count against a limit and differ from machine to machine.
LEAN = rig.NO_HEAP | {"ARROW_DEFAULT_MEMORY_POOL": "system", "ARROW_IO_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# Relative, so that each command has them in its own folder and never waits for another's lock.
CACHES = {"HF_DATASETS_CACHE": "cache", "MODELSCOPE_CACHE": "cache"}
SMALL_STACKS = ["sh", "-c", 'ulimit -s 2048; exec "$@"', "sh"]

FOR_SCRIPTS = """
transformers.trainer transformers.models.llama.modeling_llama transformers.models.auto.tokenization_auto
torch.distributed.run torch.utils.tensorboard torch.profiler._cupti_monitor deepspeed datasets multiprocess.managers
peft.utils.transformers_weight_conversion trl.trainer.sft_trainer trl.trainer.dpo_trainer
"""
# ms-swift patches transformers as it is imported, so scripts need a process without it.
FOR_SWIFT = f"""
swift.cli.main swift.ray_utils swift.pipelines.train swift.llm.train swift.trainers.seq2seq_trainer
swift.trainers.trainers swift.rlhf_trainers.dpo_trainer swift.rlhf_trainers.orpo_trainer swift.trainers.trainer_factory
swift.utils.tb_utils swift.loss_scale modelscope.utils.config_ds scipy.io {FOR_SCRIPTS}
"""


class Warm:
    """For one test. The processes are shared by all tests of the run that have the same libraries in `env`."""

    def __init__(self, once, env):
        paths = env.get("PYTHONPATH", "").split(os.pathsep)
        layers = os.pathsep.join(path for path in paths if Path(path).parent == rig.ENVS)
        self.env = env | LEAN | CACHES | {"PYTHONPATH": layers}  # a recipe must do without the checkout
        self._once = once
        self._imports = FOR_SCRIPTS

    def run(self, argv, folder, env=None, limit_mib=None):
        """As `rig.run`. `env` is added to the variables, and cannot change what a library reads as it is imported."""
        server = self._server_for(argv)
        env = self.env | (env or {})
        if argv[0] == sys.executable:
            argv = ["python", *argv[1:]]
        if argv[0] in PROGRAMS:
            return rig.run([*_asking(server), *argv], folder, env, limit_mib)
        return rig.run(argv, folder, env | {"PATH": f"{server}:{env['PATH']}"}, limit_mib)

    def imports_mib(self, argv):
        """What the imports take of that command's limit."""
        return int((self._server_for(argv) / "mib").read_text())

    def _server_for(self, argv):
        if "swift" in argv:  # and from then on, since a replay or an export does not name its trainer
            self._imports = FOR_SWIFT
        libraries = [self.env.get(name) for name in ("PATH", "PYTHONPATH", "LD_PRELOAD", "EMULATED_GPU_SHAPES")]
        return self._once(["warm", self._imports, libraries], self._start)

    def _start(self, folder):
        """Leaves in `folder` the server's socket, the MiB of its imports, and programs by which a shell asks it."""
        pytest_id = os.getppid() if "PYTEST_XDIST_WORKER" in os.environ else os.getpid()
        argv = [
            "python",
            HERE / "server.py",
            str(pytest_id),
            self._imports,
            HERE.parents[1],
            sysconfig.get_path("purelib"),
        ]
        with open(folder / "log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
            server = subprocess.Popen([*SMALL_STACKS, *argv], cwd=folder, env=self.env, **streams)
        with server.stdout:
            ready = next((line for line in server.stdout if line.startswith(b"ready ")), None)
        assert ready, (folder / "log").read_text()
        (folder / "mib").write_bytes(ready.split()[1])
        for name in PROGRAMS:
            (folder / name).write_text(f'#!/bin/sh\nPATH=${{PATH#*:}} exec {shlex.join(_asking(folder))} {name} "$@"\n')
            (folder / name).chmod(0o755)


def _asking(server):
    return [sys.executable, "-I", "-S", str(HERE / "ask.py"), str(server / "socket")]
