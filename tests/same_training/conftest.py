import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from examples.tiny import rig
from swiftguard.runtime.shared.protocol import read
from tests.warm import Warm

SCRIPTS = Path(__file__).with_name("scripts")
ROOT = Path(__file__).parents[2]


def environment(*layers):
    """Of `swift4`, with those folders of tests/envs over it."""
    paths = os.pathsep.join(str(rig.ENVS / layer) for layer in layers)
    return rig.environment("swift4") | ({"PYTHONPATH": paths} if layers else {})


def laid_out(folder):
    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def result_in(folder):
    assert (folder / "result.json").exists(), (folder / "log.txt").read_text()[-3000:]
    return json.loads((folder / "result.json").read_text())


class Pair(NamedTuple):
    """A case of in_process.py."""

    folder: Path

    @property
    def results(self):
        return result_in(self.folder / "alone"), result_in(self.folder / "guarded")

    def events(self, kind):
        lines = (line for path in self.folder.glob("guarded/events-*") for line in path.read_text().splitlines())
        return [message for message in (read(line).message for line in lines) if isinstance(message, kind)]


@pytest.fixture
def in_process(once):
    """All the cases of one call share a process, and so its imports."""

    def run(module, names, *layers):
        def make(folder):
            argv = ["python", SCRIPTS / "in_process.py", module, *names]
            rig.succeeded(Warm(once, environment(*layers)).run(argv, folder, {"PYTHONPATH": str(ROOT)}))

        folder = once(["in process", module, *names], make)
        return {name: Pair(folder / name) for name in names}

    return run
