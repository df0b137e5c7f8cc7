"""A command with its side files, and every mention of them, in another folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from swiftguard.core import Command
from swiftguard.side_files.python_path import entry_for, hooks_in, located, with_entries

SUFFIX = ".files"


def side_folders(names: Iterable[str]) -> list[Path]:
    """Those that swiftguard has made. A side file that someone has named elsewhere is in none."""
    nearest = (next((folder for folder in Path(name).parents if folder.suffix == SUFFIX), None) for name in names)
    return list(dict.fromkeys(filter(None, nearest)))


def gathered(command: Command, new: Path) -> Command:
    for old in side_folders(command.files):
        command = moved(command, old, new)
    return command


def moved(command: Command, old: Path, new: Path, cwd: str | None = None) -> Command:
    """Those in `old` go to `new`. With a `cwd`, the command is to run there."""
    cwd = cwd or command.cwd
    own = [place for place in (*command.files, *hooks_in(command.files)) if Path(place).is_relative_to(old)]
    places = {place: str(new / os.path.relpath(place, old)) for place in sorted(own, key=len, reverse=True)}
    if not places:
        return replace(command, cwd=cwd)
    pattern = re.compile(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, places))})")

    def in_text(text: str) -> str:
        return pattern.sub(lambda match: places[match[0]], text)

    def in_word(word: str) -> str:
        place = places.get(located(word, command))
        if place and re.search(r"\s", place) and not os.path.isabs(word):  # see LlamaFactoryCommand.render
            return os.path.relpath(place, cwd)
        return place or in_text(word)

    def in_entry(entry: str) -> str:
        place = places.get(located(entry, command))
        return entry_for(place, cwd) if place else entry

    mentioned = replace(
        command,
        argv=tuple(word if word.startswith("PYTHONPATH=") else in_word(word) for word in command.argv),
        env={name: value if name == "PYTHONPATH" else in_text(value) for name, value in command.env.items()},
        cwd=cwd,
        files={places.get(name, name): in_text(text) for name, text in command.files.items()},
    )
    return with_entries(mentioned, lambda entries: map(in_entry, entries))


def words_inside(command: Command, folder: str) -> list[str]:
    """The user's absolute paths into this folder, which no move changes."""
    words = (*command.argv, *command.env.values())
    return paths_inside((path for word in words for path in word.rpartition("=")[2].split(os.pathsep)), folder)


def paths_inside(paths: Iterable[str], folder: str) -> list[str]:
    """But for side files."""
    return [path for path in paths if f"{path}/".startswith(f"{folder}/") and not side_folders([path])]


def tail_of(side_file: str) -> str:
    """The end of its path, which no move changes."""
    return "/".join(Path(side_file).parts[-2:])
