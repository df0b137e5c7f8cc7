"""How many of the training commands in ms-swift's examples swiftguard searches, as `explain` tells it.

    python -m benchmarks.examples_searched PATH_TO_MS_SWIFT

Each shell script under examples/train and examples/megatron runs in a copy, on a PATH whose programs only note how they
were called. Whether a call trains is decided here, so one that swiftguard does not recognise counts against it.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.results import print_table
from swiftguard import frameworks
from swiftguard.core import Command, Policy
from swiftguard.report.explanation import explain

FOLDERS = ("examples/train", "examples/megatron")
PROGRAMS = ("swift", "megatron", "torchrun", "accelerate", "deepspeed", "python", "python3", "curl", "sleep")
TRAINS = re.compile(r"^(swift|megatron) (sft|pt|rlhf)\b|swift/cli/(sft|pt|rlhf)\.py")
RUNS_ONCE = "nothing: it runs once as typed, since "
# What a cluster's scheduler sets, and some examples of several nodes read.
SCHEDULER = {"WORLD_SIZE": "2", "RANK": "0"}
NOTING = """#!/bin/sh
{{ printf '%s\\0' "${{0##*/}}" "$@"; printf '\\1'; {env} -0; }} > "$CALLS/$$"
"""


def install_programs(folder):
    folder.mkdir()
    folder.joinpath("expr").symlink_to(shutil.which("expr"))
    for name in PROGRAMS:
        folder.joinpath(name).write_text(NOTING.format(env=shutil.which("env")))
        folder.joinpath(name).chmod(0o755)


def commands_of(script, root):
    calls = Path(tempfile.mkdtemp(dir=root))  # a file for each, since some run in the background
    given = {"PATH": str(root / "bin"), "CALLS": str(calls), **SCHEDULER}
    ran = subprocess.run([shutil.which("bash"), script], cwd=root, env=given, capture_output=True, timeout=60)
    if b"syntax error" in ran.stderr:
        print(f"{script.relative_to(root)} is not valid shell, so what follows its error is not counted\n")
    for call in map(Path.read_text, calls.iterdir()):
        argv, variables = (part.split("\0")[:-1] for part in call.split("\1"))
        env = dict(variable.split("=", 1) for variable in variables)
        yield Command(tuple(argv), {name: env[name] for name in env.keys() - given.keys()}, str(root))


def verdict(command, version):
    """The trainer, and why the command is not searched."""
    training = frameworks.read(command, {}, None, versions={"ms-swift": version, "transformers": "5", "deepspeed": "0"})
    if training is None:
        return "unknown", "it is not recognised"
    found = explain(training.job, Policy())
    first = next(iter(found["would_try"]), RUNS_ONCE + "no knob is left to turn")
    return found.get("variant", found["framework"]), first.removeprefix(RUNS_ONCE) * first.startswith(RUNS_ONCE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="of ms-swift")
    checkout = parser.parse_args().checkout
    version = re.search(r"__version__ = '(.+)'", checkout.joinpath("swift/version.py").read_text())[1]
    verdicts = []
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        install_programs(root / "bin")
        for folder in FOLDERS:
            shutil.copytree(checkout / folder, root / folder)
        for script in sorted(root.glob("examples/**/*.sh")):
            trainings = (command for command in commands_of(script, root) if TRAINS.search(" ".join(command.argv)))
            verdicts += [(os.path.relpath(script, root), *verdict(command, version)) for command in trainings]
    counts = Counter((trainer, why or "searched") for _, trainer, why in verdicts)
    print_table(("trainer", "searched, or why not", "commands"), [(*key, n) for key, n in sorted(counts.items())])
    left = [(script, why) for script, _, why in verdicts if why]
    print("", *(f"{script}: {why}" for script, why in left), sep="\n")
    searched = len(verdicts) - len(left)
    print(f"\nms-swift {version}: {searched} of {len(verdicts)} are searched ({searched / len(verdicts):.1%})")


if __name__ == "__main__":
    main()
