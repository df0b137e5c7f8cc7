"""The recipe, format 1: a command that fits, with the evidence for it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from swiftguard import __version__
from swiftguard.core import Command, Job, Mode, Outcome, Settings, UserError, Verdict
from swiftguard.documents import read_document
from swiftguard.store.codec import encode
from swiftguard.store.files import is_stream, write_atomically
from swiftguard.store.secrets import Secrets
from swiftguard.units import to_gib

FORMAT = 1
_HEADING = "# Written by swiftguard."
_RARE_KNOBS = ("offload", "expandable_segments", "vision_checkpointing")  # listed only where they are in use


@dataclass(frozen=True)
class Recipe:
    command: Command  # its cwd is the recipe's workdir, or "." if it names none
    document: Mapping[str, Any]


def compose(
    job: Job,
    typed: Settings,
    verdict: Verdict,
    command: Command,
    trials: list[dict[str, Any]],
    hardware: list[dict[str, Any]],
    secrets: Secrets,
) -> dict[str, Any]:
    assert verdict.settings is not None
    command, omitted = secrets.strip(command)
    unused = [knob for knob in _RARE_KNOBS if not getattr(typed, knob) and not getattr(verdict.settings, knob)]
    loss = verdict.loss
    memory: dict[str, Any] = {"peak_gib": to_gib(verdict.peak), "limit_gib": to_gib(verdict.limit)}
    data_loss: dict[str, Any] = {"rows": loss.rows, "of": loss.of}
    optional = {
        "peak_parts_gib": verdict.parts and {name: to_gib(size) for name, size in asdict(verdict.parts).items()},
        "data_loss_kinds": _kinds_of_loss(verdict),
        "files": dict(command.files),
        "omitted_secrets": omitted,
    }
    return {
        "format": FORMAT,
        "command": list(command.argv),
        "env": dict(command.env),
        "workdir": command.cwd,
        "framework": job.framework,
        "world_size": job.world_size,
        "effective_batch": typed.window * job.data_parallel,
        "original": {knob: value for knob, value in asdict(typed).items() if knob not in unused},
        "settings": {knob: value for knob, value in asdict(verdict.settings).items() if knob not in unused},
        "evidence": verdict.evidence,
        "memory": memory,
        "data_loss": data_loss,
        **{key: value for key, value in optional.items() if value},
        "hardware": [{"name": device["name"], "memory_gib": to_gib(device["memory"])} for device in hardware],
        "versions": {**job.versions, "swiftguard": __version__},
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "trials": encode(trials, secrets.hide),
    }


def _kinds_of_loss(verdict: Verdict) -> dict[str, int | None]:
    loss = verdict.loss
    kinds = {f"rows_{loss.fate}": loss.rows} if loss.fate else {}
    return kinds | ({} if loss.images_scaled == 0 else {"images_scaled": loss.images_scaled, "images": loss.images})


def trials_of(outcomes: Sequence[Outcome], typed: Settings) -> list[dict[str, Any]]:
    """One entry for each launch, other than the run that finished."""
    entries = []
    for launch, group in itertools.groupby(outcomes, key=lambda outcome: outcome.launch):
        own = list(group)
        last = own[-1]
        if last.trial.mode is Mode.REAL and last.passed and last.exit_code == 0:
            continue
        failure = last.failure
        entry = {
            "launch": launch,
            "kind": "rehearsal" if last.trial.work else last.trial.mode.value,
            "changes": {knob: new for knob, (_, new) in last.trial.settings.changes_from(typed).items()},
            "result": failure.kind.value if failure else "passed" if last.passed else "not_probed",
            "phase": failure and failure.phase and failure.phase.value,
            "step": failure.step if failure else last.step,
            "peak_gib": to_gib(max((outcome.peak for outcome in own if outcome.peak), default=None)),
            "rungs": len(own) - 1 if last.trial.work else None,
            "seconds": round(sum(outcome.seconds for outcome in own), 1),
        }
        entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def write_recipe(path: Path, document: Mapping[str, Any]) -> None:
    write_atomically(path, _text_of(document))


def holds(path: Path, document: Mapping[str, Any]) -> bool:
    """Whether the file is this recipe, as swiftguard wrote it."""
    with contextlib.suppress(OSError):
        return not is_stream(path) and path.read_text("utf-8", "replace") == _text_of(document)
    return False


def _text_of(document: Mapping[str, Any]) -> str:
    import yaml

    text = yaml.safe_dump(dict(document), sort_keys=False, default_flow_style=None, allow_unicode=True, width=110)
    return f"{_HEADING} Train with it: swiftguard replay RECIPE\n{text}"


def check_replaceable(path: Path) -> None:
    """Only a recipe is ever replaced by one."""
    if is_stream(path) or not os.path.isfile(path) or not os.path.getsize(path):
        return
    with contextlib.suppress(OSError, UserError), path.open("rb") as file:
        if file.read(len(_HEADING)) == _HEADING.encode() or {"format", "command"} <= read_document(path, "").keys():
            return
    raise UserError(
        f"{path} is not a recipe, and --recipe would overwrite it. "
        "--recipe names where the recipe is to be written: choose another name."
    )


def read_recipe(path: Path) -> Recipe:
    document = read_document(path, "the recipe")

    def malformed(problem: str) -> UserError:
        return UserError(f"the recipe {path} is malformed: {problem}.")

    version = document.get("format")
    if type(version) is not int or version < 1:
        raise malformed("it needs the line `format: 1`")
    if version > FORMAT:
        raise UserError(
            f"the recipe {path} has format {version}, and this swiftguard reads up to {FORMAT}. Upgrade it."
        )
    argv = document.get("command")
    if not isinstance(argv, list) or not argv or not all(map(_is_word, argv)) or not _word(argv[0]):
        raise malformed("`command` must be a list of words, such as [swift, sft, --model, ./model]")
    for key in ("env", "files", "versions"):
        mapping = document.get(key) or {}
        if not isinstance(mapping, dict) or not all(isinstance(k, str) and _is_word(v) for k, v in mapping.items()):
            raise malformed(f"`{key}` must map names to text")
    env = {name: _word(value) for name, value in (document.get("env") or {}).items()}
    if not all(name.isidentifier() for name in env):
        raise malformed("a name in `env` is not the name of a variable")
    workdir = document.get("workdir") or "."
    if not isinstance(workdir, str):
        raise malformed("`workdir` must be a path")
    files = {name: _word(text) for name, text in (document.get("files") or {}).items()}
    return Recipe(Command(tuple(map(_word, argv)), env, workdir, files), document)


def _is_word(value: object) -> bool:
    return isinstance(value, (str, int, float)) and "\0" not in str(value)


def _word(value: object) -> str:
    """A hand-edited recipe may leave 4 or true unquoted."""
    return str(value).lower() if isinstance(value, bool) else str(value)
