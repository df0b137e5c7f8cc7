"""A recipe as something that needs no swiftguard: a shell script, or a config that its trainer reads."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from swiftguard import frameworks
from swiftguard.core import Command, UserError
from swiftguard.documents.limits import read_limited
from swiftguard.frameworks.command.files import absolute
from swiftguard.frameworks.command.invocation import RANK_COUNT_VARIABLES
from swiftguard.report import wording
from swiftguard.store.files import is_stream, with_the_runtime, write_atomically, write_side_files
from swiftguard.store.recipe import Recipe
from swiftguard.store.secrets import Secrets

_RESTORE = """restore() {  # a missing side file, whole or not at all
    if [ ! -e "$1" ]; then
        mkdir -p "${1%/*}"
        unfinished=$(mktemp "$1.XXXXXX")
        printf %s "$2" > "$unfinished" || { rm -f "$unfinished"; exit 1; }
        chmod =rw "$unfinished"
        mv "$unfinished" "$1"
    fi
}"""


@dataclass(frozen=True)
class Export:
    text: str
    notes: tuple[str, ...] = ()  # what the user must know to run it


def check_output(output: Path, recipe: Recipe, recipe_file: Path) -> None:
    """An export never takes the place of a file that it is made from, or that its command reads."""
    if is_stream(output) or not output.exists():
        return
    if output.samefile(recipe_file):
        raise UserError(f"--output {output} is the recipe itself. Choose another name.")
    command = recipe.command
    read = [*(word.rpartition("=")[2] for word in command.argv), *command.files]
    with contextlib.suppress(UserError):
        training = frameworks.read(command, {}, None, versions={})
        read += training.job.inputs if training else ()
    if os.path.realpath(output) in {os.path.realpath(os.path.join(command.cwd, name)) for name in read}:
        raise UserError(f"--output {output} is a file that the recipe's command reads. Choose another name.")


def as_shell(recipe: Recipe) -> Export:
    command, omitted = _without_secrets(recipe)
    notes = (*_data_loss(recipe), *_secrets_note(omitted))
    lines = ["#!/bin/sh", *_comments((*_provenance(recipe), *notes)), "set -e", ""]
    if command.cwd != ".":
        folder = shlex.quote(os.path.abspath(command.cwd))
        lines.append(f'cd {folder} 2>/dev/null || echo "The recipe\'s folder is not here: training in this one." >&2')
    if command.files:
        lines.append(_RESTORE)
    for name, text in with_the_runtime(command.files).items():
        lines.append(f"restore {shlex.quote(os.path.abspath(name))} {shlex.quote(text)}")
    if recipe.is_measured and (unset := [name for name in RANK_COUNT_VARIABLES if name not in command.env]):
        lines.append(f"unset {' '.join(unset)}  # other ranks would mean another effective batch")
    for name, value in command.env.items():
        inherited = '"${PYTHONPATH:+:$PYTHONPATH}"' * (name == "PYTHONPATH" and command.extends_python_path)
        lines.append(f"export {name}={shlex.quote(value)}{inherited}")
    lines.append(f'exec {_flag_by_flag(command.argv)} "$@"')
    return Export("\n".join(lines) + "\n", notes)


def _flag_by_flag(argv: Iterable[str]) -> str:
    """Quoted, with a line for each flag."""
    return " ".join(("\\\n    " * word.startswith("--")) + shlex.quote(word) for word in argv)


def as_swift(recipe: Recipe, output: Path | None) -> Export:
    if recipe.document.get("framework") not in (None, frameworks.ms_swift.MS_SWIFT.name):
        raise UserError("the recipe's command is not one of ms-swift's. Export it with `--as config` or `--as shell`.")
    return as_config(recipe, output)


def as_config(recipe: Recipe, output: Path | None) -> Export:
    """Writes the side files: beside `output`, or else where the recipe has them."""
    output = None if output is None or is_stream(output) else output
    command, omitted = _without_secrets(recipe)
    command = replace(command, cwd=os.path.abspath(command.cwd if os.path.isdir(command.cwd) else "."))
    if output is not None and command.files:
        located = {word: absolute(word, command.cwd) for word in command.argv}  # one may be named from the workdir
        command = replace(command, argv=tuple(located[w] if located[w] in command.files else w for w in command.argv))
        old = Path(os.path.commonpath([os.path.dirname(os.path.abspath(name)) for name in command.files]))
        command = move_side_files(command, old, output.absolute().with_suffix(".files"))
        _replace_earlier_copies(command, recipe)
    write_side_files(command.files)
    versions = recipe.document["versions"] or None
    training = frameworks.read(command, {"PATH": os.environ.get("PATH", "")}, None, versions=versions)
    if training is None:
        raise UserError("the recipe's command is no trainer's own. Export it with `--as shell` instead.")
    config = training.as_config()
    if output is not None and output.suffix.replace(".yml", ".yaml") != config.suffix:
        raise UserError(f"this trainer reads only a {config.suffix} file. Name it {output.stem}{config.suffix}.")
    path = str(output.absolute()) if output else f"config{config.suffix}"
    # The export takes in the user's own config file, which may hold a token.
    exported = Command(config.argv(path), config.env, files={path: config.text})
    exported, dropped = Secrets(command, {}).strip(exported)
    text = exported.files[path]
    line = f"cd {shlex.quote(command.cwd)} && {wording.shell_line(exported)}"
    needed = [name for name in command.files if os.path.dirname(name) in text + line]
    notes = (
        f"run it with: {line}" if output else f"save it as {path} in that folder, and run it with: {line}",
        *(f"it needs the side file {name}" for name in needed),
        *_data_loss(recipe),
        *_secrets_note([*omitted, *dropped]),
    )
    comments = [] if config.suffix == ".json" else _comments((*_provenance(recipe), *notes))
    return Export("\n".join((*comments, text)), notes)


def _replace_earlier_copies(command: Command, recipe: Recipe) -> None:
    """An edit keeps a side file's name, so what an earlier export left under it may be out of date."""
    own = {os.path.realpath(name) for name in recipe.command.files}
    for name, text in command.files.items():
        if os.path.exists(name) and os.path.realpath(name) not in own:
            write_atomically(Path(name), text)


def move_side_files(command: Command, old: Path, new: Path) -> Command:
    """The command with its side files, and every mention of them, in another folder."""
    places = {
        place: str(new / os.path.relpath(place, old))
        for name in command.files
        for place in (name, os.path.dirname(name))  # a folder of side files can be on PYTHONPATH
        if Path(place).is_relative_to(old) and (place == name or name.endswith(".py"))
    }
    if not places:
        return command
    pattern = re.compile("|".join(map(re.escape, sorted(places, key=len, reverse=True))))

    def moved(text: str) -> str:
        return pattern.sub(lambda match: places[match[0]], text)

    return replace(
        command,
        argv=tuple(map(moved, command.argv)),
        env={name: moved(value) for name, value in command.env.items()},
        files={moved(name): moved(text) for name, text in command.files.items()},
    )


def _without_secrets(recipe: Recipe) -> tuple[Command, list[str]]:
    """A recipe holds none, unless it was edited."""
    command = replace(recipe.command, files=_as_they_run(recipe.command.files))
    command, omitted = Secrets(command, {}).strip(command)
    return command, [*recipe.omitted_secrets, *omitted]


def _as_they_run(files: Mapping[str, str]) -> dict[str, str]:
    """As in a replay, a side file that is there counts, and not its text in the recipe."""
    found = {name: read_limited(Path(name), f"the side file {name}") for name in files if os.path.isfile(name)}
    return {**files, **{name: data.decode(errors="surrogateescape") for name, data in found.items()}}


def _secrets_note(names: list[str]) -> tuple[str, ...]:
    return (f"secrets were left out, and are yours to supply: {', '.join(dict.fromkeys(names))}",) if names else ()


def _data_loss(recipe: Recipe) -> list[str]:
    document = recipe.document
    loss, kinds = recipe.section("data_loss"), recipe.section("data_loss_kinds")
    estimated = " (estimated)" * bool(kinds.get("tokens_are_estimated"))
    counts = {
        "rows are over max_length": (loss.get("rows", 0), loss.get("of")),
        f"tokens that are trained on are lost{estimated}": (loss.get("tokens", 0), loss.get("of_tokens")),
        "images are scaled down": (kinds.get("images_scaled", 0), kinds.get("images")),
        f"video frames are left out{estimated}": (kinds.get("frames_dropped", 0), kinds.get("frames")),
    }
    lost = [f"{wording.share(part, whole)} {what}" for what, (part, whole) in counts.items() if part != 0]
    rows, memory = document.get("data_loss_rows"), document.get("keeps_all_data_gib")
    return [
        *[f"the data changes: {'; '.join(lost)}"] * bool(lost),
        *(f"too long: {row}" for row in (rows if isinstance(rows, list) else ())),
        *[f"{memory} GiB for each device would keep all of the data (predicted)"] * bool(memory),
    ]


def _provenance(recipe: Recipe) -> list[str]:
    document = recipe.document
    hardware, memory = document.get("hardware"), document.get("memory")
    lines = ["Exported from a swiftguard recipe. It needs no swiftguard."]
    if isinstance(hardware, list) and hardware and isinstance(hardware[0], dict) and isinstance(memory, dict):
        peak = f", with a peak of {memory.get('peak_gib')} GiB" * bool(memory.get("peak_gib"))
        lines.append(f"Measured on {len(hardware)} × {hardware[0].get('name')}{peak}, {document.get('date')}.")
    if versions := document.get("versions"):
        lines.append(", ".join(f"{name} {version}" for name, version in versions.items()))
    return lines


def _comments(lines: Iterable[str]) -> list[str]:
    """A line break in a recipe's text must not end the comment."""
    return ["# " + "".join(char if char.isprintable() else " " for char in line) for line in lines]
