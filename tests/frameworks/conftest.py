import json
import shlex
from pathlib import Path

import pytest

from swiftguard.core import Command
from swiftguard.frameworks import read


class Workspace:
    """A folder with a PATH of its own, on which fake environments can be installed."""

    def __init__(self, root):
        self.root = root
        self.side = root / "side"
        self.environ = {"PATH": str(root / "env/bin"), "HOME": str(root)}

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def install(self, swift, *, prefix="env", **packages):
        self.write(f"{prefix}/bin/swift", "#!/bin/sh\nexit 9\n").chmod(0o755)
        for name, version in {"ms_swift": swift, "transformers": "4.57.6", "deepspeed": "0.17.6", **packages}.items():
            if version:
                site = f"{prefix}/lib/python3.11/site-packages"
                self.write(f"{site}/{name}-{version}.dist-info/METADATA", f"Version: {version}\n")

    def read(self, line, gpus=None, **options):
        words, env = shlex.split(line), {}
        while words and "=" in words[0]:
            name, _, env[name] = words.pop(0).partition("=")
        return read(Command(tuple(words), env, str(self.root)), self.environ, gpus, **options)

    def job(self, line, gpus=None):
        return self.read(line, gpus).job

    def reread(self, command, gpus=None):
        for path, text in command.files.items():
            assert Path(path).is_relative_to(self.side)
            self.write(path, text)
        return read(command, self.environ, gpus).job


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)
