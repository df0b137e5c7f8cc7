"""Run one of the CPU scenarios under swiftguard, in build/scenarios/NAME."""

import argparse
import shutil
import sys
from pathlib import Path

from tiny import rig

ENVIRONMENTS = {"large-images": "vision", "one-long-pair": "swift4", "spikes": "swift4"}
EXAMPLES = Path(__file__).resolve().parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(ENVIRONMENTS))
    parser.add_argument("options", nargs=argparse.REMAINDER, help="swiftguard's")
    arguments = parser.parse_args()
    name, limit = arguments.name, "3600MiB" if arguments.name == "large-images" else "2600MiB"
    folder = EXAMPLES.parent / "build/scenarios" / name
    folder.mkdir(parents=True, exist_ok=True)
    rig.lay_out(folder, "vision" if ENVIRONMENTS[name] == "vision" else "text")
    shutil.copy(EXAMPLES / "scenarios" / name / "train.sh", folder)
    env = rig.environment(ENVIRONMENTS[name]) | {"VENV": str(rig.ENVS / ENVIRONMENTS[name])}
    command = [sys.executable, "-m", "swiftguard", "--memory-limit", limit, *arguments.options, "bash", "train.sh"]
    sys.exit(rig.run(command, folder, env, capture_output=False).returncode)


if __name__ == "__main__":
    main()
