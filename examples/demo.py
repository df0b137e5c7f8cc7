"""`make demo`: real ms-swift dies on one long row at batch 1, and the same command keeps it under swiftguard."""

import re
import shlex
import sys
from pathlib import Path

from examples.tiny import rig

LIMIT_MIB = 2600


def tell(typed, folder, env, *, place, limit_mib=None):
    """Run the command alone and then guarded, and exit."""
    print(f"\n1. Alone, {place}:\n$ {shlex.join(typed)}", flush=True)
    alone = rig.run(typed, folder, env, limit_mib)
    errors = [line for line in alone.stderr.splitlines() if re.search("can't allocate memory|CUDA out of memory", line)]
    print("...", *errors, alone.stderr.strip().splitlines()[-1], f"exit code {alone.returncode}", sep="\n")
    if not errors:
        sys.exit("The demo expected this command to run out of memory.")

    options = [*(["--memory-limit", f"{limit_mib}MiB"] if limit_mib else []), "--recipe", "recipe.yaml"]
    print(f"\n2. The same command {place}, guarded:\n$ swiftguard {shlex.join(options)} swift sft ...", flush=True)
    guarded = rig.run([sys.executable, "-m", "swiftguard", *options, *typed], folder, env)
    (folder / "guarded.log").write_text(guarded.stderr)
    print(*(line for line in guarded.stderr.splitlines() if re.match("swiftguard:|  .*swift sft ", line)), sep="\n")
    print(f"exit code {guarded.returncode}; ms-swift's own output is in {folder / 'guarded.log'}")
    sys.exit(guarded.returncode)


def main():
    folder = Path(__file__).resolve().parents[1] / "build/demo"
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Building a tiny model and 49 rows, one of 6,000 tokens, in {folder}", flush=True)
    rig.lay_out(folder)
    tell(rig.LONG_ROW, folder, rig.environment("swift4"), place=f"in {LIMIT_MIB} MiB", limit_mib=LIMIT_MIB)


if __name__ == "__main__":
    main()
