"""`make demo`: real ms-swift runs out of memory at step 10, and the same command finishes under swiftguard."""

import shlex
import sys
from pathlib import Path

from tiny import rig

LIMIT_MIB = 2600


def main():
    folder = Path(__file__).resolve().parents[1] / "build/demo"
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Building a tiny model and 144 rows, one of them long, in {folder}", flush=True)
    rig.lay_out(folder)
    env = rig.environment("swift4")

    print(f"\n1. Alone, in {LIMIT_MIB} MiB:\n$ {shlex.join(rig.LATE_OOM)}", flush=True)
    alone = rig.run(rig.LATE_OOM, folder, env, LIMIT_MIB)
    errors = [line for line in alone.stderr.splitlines() if "can't allocate memory" in line]
    print("...", *errors, alone.stderr.strip().splitlines()[-1], f"exit code {alone.returncode}", sep="\n")
    if not errors:
        sys.exit("The demo expected this command to run out of memory.")

    options = ["--memory-limit", f"{LIMIT_MIB}MiB", "--recipe", "recipe.yaml"]
    print(f"\n2. The same command, guarded:\n$ swiftguard {shlex.join(options)} swift sft ...", flush=True)
    guarded = rig.run([sys.executable, "-m", "swiftguard", *options, *rig.LATE_OOM], folder, env)
    (folder / "guarded.log").write_text(guarded.stderr)
    print(*(line for line in guarded.stderr.splitlines() if line.startswith(("swiftguard:", "  swift "))), sep="\n")
    print(f"exit code {guarded.returncode}; ms-swift's own output is in {folder / 'guarded.log'}")
    sys.exit(guarded.returncode)


if __name__ == "__main__":
    main()
