"""Measure plan.yaml with real ms-swift, and replace the recipes in this folder. `make recipes` runs it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from swiftguard.store.recipe import read_recipe, write_recipe

HERE = Path(__file__).resolve().parent


def main() -> None:
    sys.path.insert(0, str(HERE.parent))
    from examples.tiny import rig

    with tempfile.TemporaryDirectory() as folder:
        rig.lay_out(folder)
        plan = shutil.copy(HERE / "plan.yaml", folder)
        night = [sys.executable, "-m", "swiftguard", "nightly", "--address", "local", plan]
        if subprocess.run(night, env=rig.environment("swift4")).returncode:
            sys.exit("the night failed, so the recipes were left as they are")
        measured = {path.name: read_recipe(path).document for path in Path(folder, "nightly/recipes").glob("*.yaml")}
    for old in HERE.glob("*--*.yaml"):
        old.unlink()
    for name, recipe in measured.items():
        write_recipe(HERE / name, {**recipe, "workdir": "."})


if __name__ == "__main__":
    main()
