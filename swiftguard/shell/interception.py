"""The environment in which a shell script's training command reaches swiftguard instead of the trainer.

No one way holds for every script, so there are three: shims on PATH, the probe's `sitecustomize` on PYTHONPATH, and in
bash a DEBUG trap that puts both back before each command. None is a shell function, so `$!` is the command's own id.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import swiftguard
from swiftguard.core import Command
from swiftguard.frameworks import LAUNCH_PATTERN, PROGRAMS
from swiftguard.run import hooks
from swiftguard.runtime.shared.protocol import Hooks, Takeover

ENTRY = "takeover.py"
SESSION = "session.json"  # nothing is taken over once this file is gone
_PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(8, 16)))

# A Ctrl-C while it starts ends it without a traceback.
_ENTRY = """import signal, sys
if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:0] = {path!r}
from swiftguard.shell.takeover import main
main({folder!r}, sys.argv[1:])
"""

# A script that asks where a program is gets the true answer. So does a job that has outlived swiftguard.
# The last argument keeps `$_` as it was.
_BASH_ENV = r"""
__swiftguard() {{
    local launchers={launchers}: pythons={pythons}: installed={installed}: boot={boot} path=${{PATH-}}
    path=${{path//"$launchers"/}} path=${{path//"$pythons"/}} path=${{path//"$installed"/}}
    [[ -e {session} ]] && case $BASH_COMMAND in
        command\ -[vV]* | which\ * | type\ * | hash\ *) ;;
        *PYTHONPATH=* | *python*\ -[IES]\ *) path=$pythons$launchers$path ;;
        *) path=$launchers$path ;;
    esac
    [[ ${{PATH-}} == "$path" ]] || PATH=$path
    [[ ${{PYTHONPATH-}}: == "$boot":* ]] || PYTHONPATH=$boot${{PYTHONPATH:+:$PYTHONPATH}}
    export PYTHONPATH
}}
if [[ -n ${{{own}-}} ]]; then . "${own}"; fi
set -o functrace
trap '{{ __swiftguard "$_"; }} 2>/dev/null' DEBUG
"""


def intercepted(command: Command, environ: Mapping[str, str], folder: Path, *, only_reads: bool) -> Command:
    """`only_reads`: nothing will train, so a program that is not installed may seem to be."""
    usual = {**environ, **command.env}
    path = usual.get("PATH", os.defpath)
    takeover = _write_entry(folder)

    def shims(kind: str, names: Iterable[str]) -> str:
        place = folder / hooks.SHIM_MARK / kind
        place.mkdir(parents=True)
        for name in names:
            place.joinpath(name).write_text(f'#!/bin/sh\nexec {shlex.join([*takeover, name])} "$@"\n')
            place.joinpath(name).chmod(0o755)
        return str(place)

    places = {
        "launchers": shims("launchers", PROGRAMS),
        "pythons": shims("pythons", _PYTHONS),
        "installed": shims("installed", (name for name in PROGRAMS if shutil.which(name, path=path))),
        "boot": hooks.BOOT_FOLDER,
    }
    bash_env = folder / hooks.SHIM_MARK / "bash-env"
    quoted = {name: shlex.quote(place) for name, place in places.items()}
    bash_env.write_text(_BASH_ENV.format(own=hooks.OWN_BASH_ENV, session=shlex.quote(str(folder / SESSION)), **quoted))
    last_resort = [shims("missing", (*PROGRAMS, *_PYTHONS))] if only_reads else []
    env = {**command.env, "PATH": os.pathsep.join((places["installed"], path, *last_resort)), "BASH_ENV": str(bash_env)}
    if "BASH_ENV" in usual:
        env[hooks.OWN_BASH_ENV] = usual["BASH_ENV"]
    return hooks.with_hooks(replace(command, env=env), environ, Hooks(takeover=Takeover(takeover, LAUNCH_PATTERN)))


def _write_entry(folder: Path) -> tuple[str, ...]:
    """Isolated, so that what the script does to PYTHONPATH cannot break swiftguard."""
    path = [str(Path(swiftguard.__file__).parent.parent), *map(os.path.abspath, sys.path[1:])]
    entry = folder / ENTRY
    entry.write_text(_ENTRY.format(path=path, folder=str(folder)))
    return sys.executable, "-I", "-S", str(entry)
