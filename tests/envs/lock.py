"""Resolves each NAME.in into NAME.txt, which pins every package: `python lock.py NAME...`. It installs nothing."""

import json
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
WITHOUT_DEPENDENCIES = {
    "deepspeed",
    "deepspeed-oldest",
    "trl",
    "bitsandbytes",
    "llamafactory",
    "axolotl",
}  # folders that are added to an environment


def canonical(package):
    return re.sub(r"[-_.]+", "-", package).lower()


def resolve(name):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-"]
    command += ["--no-deps"] * (name in WITHOUT_DEPENDENCIES)
    report = json.loads(subprocess.check_output([*command, "-r", HERE / f"{name}.in"], cwd=HERE.parents[1]))
    return {
        each["metadata"]["name"]: each["metadata"]["version"] for each in report["install"] if not each["is_direct"]
    }


def write(name, versions):
    """A label such as +cpu is left out, so that any index can serve the pin."""
    pins = sorted((canonical(package), version.partition("+")[0]) for package, version in versions.items())
    lines = [f"# Written by `make lock LOCKS={name}` from {name}.in.", *map("==".join, pins)]
    (HERE / f"{name}.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name, resolve(name))
