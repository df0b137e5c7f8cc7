"""The side files that do what no flag can, and need no swiftguard: set a script's arguments, or follow a plan."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from swiftguard import runtime
from swiftguard.core import Command
from swiftguard.runtime.codec import decode, encode
from swiftguard.runtime.protocol import Budget, Plan

_FOLLOWS_THE_PLAN = f'''"""With this folder on PYTHONPATH, Trainers follow its {runtime.PLAN_FILE}."""

import {runtime.COPY}

{runtime.COPY}.follow(__file__)
'''


def added(
    command: Command, environ: Mapping[str, str], changes: Mapping[str, tuple[Any, Any]], side_dir: Path, training: int
) -> Command:
    """`changes` has, for each argument, the value that the script gives it and the one that it is to have."""
    values = {name: wanted for name, (_, wanted) in changes.items()}
    replaced = ", ".join(f"{name}={own!r}" for name, (own, _) in changes.items())
    call = f"override_arguments({values!r}, training={training}, {replaced})"
    return _with_call(command, environ, call, side_dir / "arguments")


def with_plan(command: Command, environ: Mapping[str, str], side_dir: Path, plan: Plan) -> Command:
    """The code that follows it is no part of the command: see `store.files.write_side_files`."""
    usual = encode(Plan())
    values = {name: value for name, value in encode(plan).items() if value != usual[name]}
    values |= {"budget": {"rows": plan.budget.rows}} if plan.budget else {}
    texts = {"sitecustomize.py": _FOLLOWS_THE_PLAN, runtime.PLAN_FILE: json.dumps(values) + "\n"}
    return _with_folder(command, environ, texts, side_dir / "plan")


def plan_in(files: Mapping[str, str]) -> Plan:
    """What these side files do to a step. Those of release 0.1 say it in a call."""
    plan = Plan()
    for name, text in files.items():
        if os.path.basename(name) == runtime.PLAN_FILE:
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                plan = decode(Plan, json.loads(text)).over(plan)
        for savers in re.findall(r"(?m)^take_savers\(\{(.*?)\}", text):
            plan = plan.with_switches(dict.fromkeys(re.findall(r"'(\w+)'", savers), "sdpa"))
        for rows in re.findall(r"(?m)^split_batches\(.*'rows': (\d+)", text):
            plan = replace(plan, budget=Budget(rows=int(rows)))
    return plan


def with_sync_each_batch(command: Command, environ: Mapping[str, str], side_dir: Path) -> Command:
    return _with_call(command, environ, "sync_each_batch()", side_dir / "sync")


def syncs_each_batch(files: Mapping[str, str]) -> bool:
    return any(re.search(r"(?m)^sync_each_batch\(", text) for text in files.values())


def _with_call(command: Command, environ: Mapping[str, str], call: str, stem: Path) -> Command:
    """A copy of `patches.py` that ends in this call of one of its functions."""
    source = Path(runtime.__file__).with_name("patches.py").read_text()
    text = f"{source}\n\n{call}\nrun_hidden_sitecustomize()\n"
    return _with_folder(command, environ, {"sitecustomize.py": text}, stem)


def _with_folder(command: Command, environ: Mapping[str, str], texts: Mapping[str, str], stem: Path) -> Command:
    import hashlib

    folder = Path(f"{stem}-{hashlib.sha256(''.join(texts.values()).encode()).hexdigest()[:8]}")
    python_path = os.pathsep.join(filter(None, (str(folder), {**environ, **command.env}.get("PYTHONPATH"))))
    files = {**command.files, **{str(folder / name): own for name, own in texts.items()}}
    return replace(command, env={**command.env, "PYTHONPATH": python_path}, files=files)


def as_flags(command: Command) -> Command:
    """The command with what its side files set, as flags. Stored recipes hold the call as earlier releases wrote it."""
    import ast

    argv = command.argv
    for text in command.files.values():
        with contextlib.suppress(ValueError, SyntaxError):
            for arguments in re.findall(r"(?m)^override_arguments\((\{.*:.*?\})", text):
                argv += tuple(f"--{name}={value}" for name, value in ast.literal_eval(arguments).items())
    return replace(command, argv=argv)
