import sys
from pathlib import Path

import pytest
import yaml

from examples.tiny import rig

SWIFTGUARD = [sys.executable, "-m", "swiftguard"]


class Trainer:
    """A folder with the tiny models in it, and a pinned environment to run commands from."""

    def __init__(self, folder, name):
        self.folder = Path(folder)
        self.env = rig.environment(name)
        rig.lay_out(folder, "vision" if name == "vision" else "text")

    def plain(self, *argv, limit_mib=None, env=None):
        return rig.run(argv, self.folder, self.env | (env or {}), limit_mib)

    def guarded(self, *argv, env=None):
        return self.plain(*SWIFTGUARD, *argv, env=env)

    def recipe(self, name="r.yaml"):
        return yaml.safe_load((self.folder / name).read_text())


@pytest.fixture
def trainer(request, tmp_path):
    """For a test that is marked `@pytest.mark.trainer(env="swift4")`."""
    return Trainer(tmp_path, request.node.get_closest_marker("trainer").kwargs["env"])
