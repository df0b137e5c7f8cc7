"""A recipe as something that needs no swiftguard: a shell script, or a config that its trainer reads."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from swiftguard import frameworks
from swiftguard.core import Command, UserError
from swiftguard.export.script import script_lines
from swiftguard.frameworks.overrides import check_reachable
from swiftguard.report import wording
from swiftguard.side_files.moving import SUFFIX, gathered, moved, side_folders
from swiftguard.side_files.plans import other_files, plans_in
from swiftguard.side_files.python_path import HOOK, hooks_in
from swiftguard.store.files import as_they_run, is_stream, write_atomically, write_plans, write_side_files
from swiftguard.store.recipe import Recipe
from swiftguard.store.secrets import Secrets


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
    read = [*(word.rpartition("=")[2] for word in command.argv), *command.files, *frameworks.inputs_of(command)]
    if os.path.realpath(output) in {os.path.realpath(os.path.join(command.cwd, name)) for name in read}:
        raise UserError(f"--output {output} is a file that the recipe's command reads. Choose another name.")


def as_shell(recipe: Recipe, output: Path | None) -> Export:
    """Its side files are the recipe's if they lie beside `output`, or else a copy there."""
    output = None if output is None or is_stream(output) else Path(os.path.realpath(output))
    command, omitted = _without_secrets(recipe)
    if folders := side_folders(command.files):
        stays = output is None or folders[0].parent.resolve() == output.parent
        command = gathered(command, folders[0] if output is None or stays else output.with_suffix(SUFFIX))
    check_reachable(command)
    _replace_earlier_copies(command, recipe)
    write_plans(command.files)
    needed = (f"it needs the folder {folder}: take that along" for folder in side_folders(plans_in(command.files)))
    notes = (*needed, *_data_loss(recipe), *_secrets_note(omitted))
    lines = ["#!/bin/sh", *_comments((*_provenance(recipe), *notes)), *script_lines(recipe, command, output)]
    return Export("\n".join(lines) + "\n", notes)


def as_swift(recipe: Recipe, output: Path | None) -> Export:
    if recipe.document.get("framework") not in (None, frameworks.ms_swift.SwiftCommand.framework.name):
        raise UserError("the recipe's command is not one of ms-swift's. Export it with `--as config` or `--as shell`.")
    return as_config(recipe, output)


def as_config(recipe: Recipe, output: Path | None) -> Export:
    """Writes the side files: beside `output`, or else where the recipe has them."""
    output = None if output is None or is_stream(output) else output
    command, omitted = _without_secrets(recipe)
    cwd = os.path.abspath(command.cwd if os.path.isdir(command.cwd) else ".")
    command = moved(command, Path(os.path.abspath(command.cwd)), Path(cwd), cwd)
    if output is not None:
        side_dir = output.absolute().with_suffix(SUFFIX)
        command = gathered(command, side_dir)
        for folder in {Path(name).parent for name in command.files if not Path(name).is_relative_to(side_dir)}:
            command = moved(command, folder, side_dir)
    check_reachable(command)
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
    # Python would pass over one that is missing.
    checks = (f"ls {shlex.quote(f'{folder}/{HOOK}')} >/dev/null" for folder in hooks_in(command.files))
    line = " && ".join((f"cd {shlex.quote(command.cwd)}", *checks, wording.shell_line(exported)))
    needed = [name for name in other_files(command.files) if os.path.dirname(name) in text + line]
    notes = (
        f"run it with: {line}" if output else f"save it as {path} in that folder, and run it with: {line}",
        *(f"it needs the side file {name}" for name in needed),
        *(f"it needs the folder {folder}" for folder in plans_in(command.files)),
        *_data_loss(recipe),
        *_secrets_note([*omitted, *dropped]),
    )
    comments = [] if config.suffix == ".json" else _comments((*_provenance(recipe), *notes))
    return Export("\n".join((*comments, text)), notes)


def _replace_earlier_copies(command: Command, recipe: Recipe) -> None:
    """An edit keeps a side file's name, so what an earlier export left under it may be out of date."""
    own = {os.path.realpath(name) for name in recipe.command.files}
    for name, text in other_files(command.files).items():
        if os.path.exists(name) and os.path.realpath(name) not in own:
            write_atomically(Path(name), text)


def _without_secrets(recipe: Recipe) -> tuple[Command, list[str]]:
    """A recipe holds none, unless it was edited."""
    command = replace(recipe.command, files=as_they_run(recipe.command.files))
    command, omitted = Secrets(command, {}).strip(command)
    return command, [*recipe.omitted_secrets, *omitted]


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
