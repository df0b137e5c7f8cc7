"""A simulated training machine in a folder: the emulator's NVML, and an environment with stand-in trainers.

As a program, it runs a command on such a machine: python -m tests.fakes.machine --gpus 2 --gib 24 swiftguard ...
"""

import argparse
import compileall
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import venv
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from swiftguard import emulator

HERE = Path(__file__).parent
MIB = 1 << 20
PACKAGES = {"ms_swift": "4.6.0", "transformers": "4.57.6", "deepspeed": "0.17.6"}
SWIFTGUARD = (sys.executable, "-m", "swiftguard")
MARK = "EMULATED_GPU"


@dataclass(frozen=True)
class Card(emulator.Card):
    """All of it is free for the stand-in trainer."""

    mib: int = 8192
    driver_share: float = 0


def build_environment(folder, **versions):
    """A virtual environment that seems to hold ms-swift."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    for name in ("trainer", "megatron"):
        compileall.compile_file(shutil.copy(HERE / f"{name}.py", site / f"simulated_{name}.py"), quiet=1)
    for name, version in (PACKAGES | versions).items():
        site.joinpath(f"{name}-{version}.dist-info").mkdir()
        site.joinpath(f"{name}-{version}.dist-info/METADATA").write_text(f"Version: {version}\n")
    for name, module in (("swift", "trainer"), ("torchrun", "trainer"), ("megatron", "megatron")):
        program = folder / "bin" / name
        program.write_text(f"#!{folder}/bin/python\nimport simulated_{module}\nsimulated_{module}.{name}()\n")
        program.chmod(0o755)
    return folder


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"not within {seconds} s")
        time.sleep(0.01)
    return result


class SimulatedMachine:
    def __init__(self, folder, environment):
        self.folder, self.state, self.environment = folder / "work", folder / "gpus", environment
        self.folder.mkdir()
        cards = emulator.Emulator(self.state, Card())
        self.install, self.remove_driver = cards.install, cards.remove_driver
        self.nvml_readings = cards.readings
        self.env = cards.with_nvml(
            {"PATH": f"{environment}/bin:/usr/bin:/bin", "HOME": str(folder), "TMPDIR": str(folder), "LANG": "C.UTF-8"}
        )

    def workload(self, **values):
        """See WORKLOAD in trainer.py."""
        self.env["SIMULATED_WORKLOAD"] = json.dumps(values)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def plain(self, *argv, env=None, **options):
        options = {"capture_output": True, "text": True, "timeout": 120} | options
        return subprocess.run(argv, cwd=self.folder, env=self.env | (env or {}), **options)

    def guard(self, line, *words, **options):
        return self.plain(*SWIFTGUARD, *shlex.split(line), *words, **options)

    def start(self, line, *words, prepare=None, **options):
        """In a session of its own, and deaf to no signal even if this process was started in the background."""

        def before_exec():
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            if prepare:
                prepare()

        argv = [*SWIFTGUARD, *shlex.split(line), *words]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True} | options
        return subprocess.Popen(argv, cwd=self.folder, env=self.env, preexec_fn=before_exec, **options)

    def events(self, kind):
        path = self.state / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def forget_events(self):
        self.state.joinpath("events").unlink(missing_ok=True)

    def trained_steps(self):
        return [event["step"] for event in self.events("step") if not event["trial"]]

    def wait_for_pause(self, ranks=1):
        wait_until(lambda: len(self.events("paused")) >= ranks)

    def unpause(self):
        self.state.joinpath("go").touch()

    def recipe(self, name="r.yaml"):
        return yaml.safe_load((self.folder / name).read_text())

    def processes(self):
        """Those that were started on this machine, known by their environment."""
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get(MARK) == str(self.state)]


def main():
    parser = argparse.ArgumentParser(description="Run a command on simulated GPUs, with stand-in trainers.")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--gib", type=int, default=24)
    parser.add_argument("--files", type=Path, help="a folder to copy into the one in which the command runs")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    print(f"SIMULATED: {arguments.gpus} × {arguments.gib} GiB, and a stand-in trainer", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        machine = SimulatedMachine(folder, build_environment(folder / "env"))
        machine.install(*[Card(arguments.gib * 1024)] * arguments.gpus)
        machine.env["PATH"] += os.pathsep + os.path.dirname(sys.executable)
        if arguments.files:
            shutil.copytree(arguments.files, machine.folder, dirs_exist_ok=True)
        return machine.plain(*arguments.command, capture_output=False, timeout=None).returncode


if __name__ == "__main__":
    sys.exit(main())
