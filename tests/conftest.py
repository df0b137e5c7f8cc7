import fcntl
import hashlib
import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from examples.tiny import rig
from tests.warm import Warm

SWIFTGUARD = [sys.executable, "-m", "swiftguard"]

# Every real trainer of a test inherits these. They save time, and change nothing that it computes.
os.environ["TRAINER_STARTUP"] = str(Path(__file__).parent / "envs/startup.py")
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch takes large tensors in huge pages, with far fewer page faults


def pytest_collection_modifyitems(items):
    """The longest first, so that the workers end together."""
    items.sort(key=lambda item: [item.get_closest_marker(name) is None for name in ("trainer", "slow")])


class Trainer:
    """A folder with the tiny models in it, and a pinned environment to run commands from."""

    def __init__(self, folder, name, warm=None):
        self.folder = Path(folder)
        self.env = rig.environment(name)
        self._warm = warm
        rig.lay_out(folder, "vision" if name == "vision" else "text")

    def plain(self, *argv, limit_mib=None, env=None):
        if self._warm:
            return self._warm.run(argv, self.folder, env, limit_mib)
        return rig.run(argv, self.folder, self.env | (env or {}), limit_mib)

    def guarded(self, *argv, env=None):
        return self.plain(*SWIFTGUARD, *argv, env=env)

    def recipe(self, name="r.yaml"):
        return yaml.safe_load((self.folder / name).read_text())


@pytest.fixture
def trainer_name(request):
    return request.node.get_closest_marker("trainer").kwargs["env"]


@pytest.fixture
def trainer(trainer_name, tmp_path, once, request):
    """For a test that is marked `@pytest.mark.trainer(env="swift4")`, and perhaps `@pytest.mark.warm`."""
    warm = Warm(once, rig.environment(trainer_name)) if request.node.get_closest_marker("warm") else None
    return Trainer(tmp_path, trainer_name, warm)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(key, make)` gives a folder that `make(folder)` filled, once for all workers of this run. Only read it."""
    own = tmp_path_factory.getbasetemp()
    root = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "once"
    root.mkdir(exist_ok=True)

    def folder_for(key, make):
        link = root / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
        with open(link.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not link.exists():
                folder = tmp_path_factory.mktemp("shared")
                make(folder)
                link.symlink_to(folder)
        return link.resolve()

    return folder_for


@pytest.fixture
def unlimited_steps(trainer_name, once):
    """Gives (step, loss) of an ms-swift command that ran alone, with no limit, on the data of examples/tiny."""

    def steps(command):
        def train(folder):
            rig.succeeded(Trainer(folder, trainer_name).plain(*command, "--output_dir", "unlimited"))

        return rig.logged_steps(once([trainer_name, *command], train) / "unlimited")

    return steps
