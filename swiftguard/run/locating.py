"""Where a recipe's project and its side files are now, since they may have been moved or copied."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from swiftguard import frameworks
from swiftguard.core import Command
from swiftguard.report.console import Console
from swiftguard.side_files.moving import moved, paths_inside, side_folders, tail_of, words_inside
from swiftguard.side_files.plans import other_files
from swiftguard.store.files import is_stream, text_of, write_atomically
from swiftguard.store.recipe import Recipe, read_recipe


def open_recipe(path: Path, console: Console) -> Recipe:
    """Its command is for the place where it lies now."""
    recipe = read_recipe(path)
    command = recipe.command
    beside = Path.cwd() if is_stream(path) else path.resolve().parent
    if project := None if is_stream(path) else _new_project(recipe, beside):
        command = in_folder(command, project, console)
    for old in side_folders(command.files):
        if (beside / old.name).is_dir() or not old.parent.is_dir():
            command = moved(command, old, beside / old.name)
    _correct_paths_in_side_files(command)
    return replace(recipe, command=command)


def in_folder(command: Command, folder: str, console: Console) -> Command:
    """The side files that lay in its workdir go along. The user's own paths stay as typed."""
    old = os.path.abspath(command.cwd)
    if old == folder:
        return replace(command, cwd=folder)
    there = moved(command, Path(old), Path(folder), folder)
    in_a_config = (path for path in frameworks.places_of(there) if not Path(path).is_relative_to(folder))
    for word in dict.fromkeys([*words_inside(command, old), *paths_inside(in_a_config, old)]):
        console.warn(f"{word} is used as typed, though it lies in the earlier workdir. To change it, edit the recipe.")
    return there


def _new_project(recipe: Recipe, beside: Path) -> str | None:
    """A recipe that was taken away alone finds none of its inputs, and keeps its workdir."""
    if recipe.written_to is None:
        return None
    project = str(beside).removesuffix(f"/{os.path.dirname(recipe.written_to)}") or "/"
    earlier = os.path.realpath(recipe.command.cwd)
    marks = frameworks.marks_of_the_project(recipe.command)
    if project == earlier or (not marks and Path(project).is_relative_to(earlier)):
        return None
    marks = marks or [recipe.written_to]
    return project if any(os.path.exists(os.path.join(project, mark)) for mark in marks) else None


def _correct_paths_in_side_files(command: Command) -> None:
    """A copy of a config may name another copy, where that was. Any edit to the file is kept."""
    files = other_files(command.files)
    for name, other in ((name, other) for name, text in files.items() for other in files if other in text):
        found = text_of(name) or ""
        path = rf"""(?<=[\s'"])/[^\n'"]*/{re.escape(tail_of(other))}"""
        if other not in found and re.search(path, found):
            write_atomically(Path(name), re.sub(path, other.replace("\\", r"\\"), found))
