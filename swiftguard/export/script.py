"""The lines of a shell export. The script finds its project and its side files from where it lies."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from swiftguard import frameworks
from swiftguard.core import EXIT_OWN_ERROR, Command
from swiftguard.frameworks.command.invocation import RANK_COUNT_VARIABLES
from swiftguard.frameworks.command.wrappers import unwrap
from swiftguard.side_files.moving import side_folders, tail_of, words_inside
from swiftguard.side_files.plans import other_files, plans_in
from swiftguard.side_files.python_path import HOOK, hooks_in, located, with_entries
from swiftguard.store.recipe import Recipe

_RESTORE = """restore() {  # a missing side file, whole or not at all
    if [ ! -e "$1" ]; then
        mkdir -p "${1%/*}"
        unfinished=$(mktemp "$1.XXXXXX")
        printf %s "$2" > "$unfinished" || { rm -f "$unfinished"; exit 1; }
        chmod =rw "$unfinished"
        mv "$unfinished" "$1"
    fi
}"""
_REPOINT = r"""repoint() {  # a side file names another, which may have moved. Any edit to it is kept
    if grep -qF -- "$3" "$1" && ! grep -qF -- "$2" "$1"; then
        unfinished=$(mktemp "$1.XXXXXX")
        now=$2 tail=$3 awk '(end = index($0, ENVIRON["tail"])) && match(substr($0, 1, end), /[ "\047]\/[^"\047]*$/) {
            $0 = substr($0, 1, RSTART) ENVIRON["now"] substr($0, end + length(ENVIRON["tail"]))
        } 1' "$1" > "$unfinished" || { rm -f "$unfinished"; exit 1; }
        chmod =rw "$unfinished"
        mv "$unfinished" "$1"
    fi
}"""
_FILES = '"$files"'


def script_lines(recipe: Recipe, command: Command, output: Path | None) -> list[str]:
    """A script that goes to standard output is taken to be saved in the current folder."""
    script = _Script(command, output.parent if output else Path.cwd(), next(iter(side_folders(command.files)), None))
    lines = ["set -e", "", 'here=$(dirname -- "$(readlink -f -- "$0")")', *script.changing_folder(output, recipe)]
    lines.append('printf "training in %s\\n" "$PWD" >&2')
    lines += (*script.finding_side_files(), *script.restoring())
    if recipe.is_measured and (unset := [name for name in RANK_COUNT_VARIABLES if name not in command.env]):
        lines.append(f"unset {' '.join(unset)}  # other ranks would mean another effective batch")
    return [*lines, *script.running()]


@dataclass(frozen=True)
class _Script:
    command: Command
    folder: Path  # in which it is written
    side_dir: Path | None

    def changing_folder(self, output: Path | None, recipe: Recipe) -> Iterator[str]:
        """A copy that is run alone, as under sbatch, finds none of the marks."""
        if self.command.cwd == ".":
            return
        workdir = os.path.abspath(self.command.cwd)
        gone = "The recipe's folder is not here: training in this one."
        as_stated = f'cd -P {shlex.quote(workdir)} 2>/dev/null || echo "{gone}" >&2'
        real = os.path.realpath(workdir)
        own = os.path.relpath(output, real) if output else recipe.written_to
        marks = frameworks.marks_of_the_project(self.command) or filter(None, [own])
        tests = " || ".join(f'[ -e "$project"/{shlex.quote(mark)} ]' for mark in marks)
        if not tests or not self.folder.is_relative_to(real):
            yield as_stated
            return
        below = str(self.folder).removeprefix(real)
        yield f"project=${{here%{shlex.quote(below)}}}" if below else "project=$here"
        yield f'if {tests}; then  # it may have been moved with its project\n    cd -P "$project"'
        for word in words_inside(self.command, workdir):
            note = shlex.quote(f"{word} is used as typed, though it lies in the earlier workdir.")
            yield f'    [ "$PWD" = {shlex.quote(real)} ] || printf "%s\\n" {note} >&2'
        yield f"else\n    {as_stated}\nfi"

    def finding_side_files(self) -> Iterator[str]:
        if self.side_dir is None:
            return
        real, first = self.side_dir.resolve(), shlex.quote(str(self.side_dir))
        beside = real.relative_to(self.folder) if real.is_relative_to(self.folder) else self.side_dir.name
        yield f'files="$here"/{shlex.quote(str(beside))}'
        yield f'[ -d "$files" ] || [ ! -d {first} ] || files={first}'
        if hooks_in(self.command.files):
            if unwrap(self.command.argv, "/", {}, {})[0].cwd == "/":  # no wrapper goes to another folder
                yield 'case $files in *:*) files=${files#"$PWD"/} ;; esac'
            problem = _failing("PYTHONPATH cannot hold the colon in $files. Move that folder.")
            yield f"case $files in *:*) {problem} ;; esac"
        for folder in plans_in(self.command.files):
            problem = _failing("The plan in $files is missing. Bring that folder along, or export the recipe again.")
            yield f"[ -f {self._quoted(f'{folder}/{HOOK}')} ] || {{ {problem}; }}"

    def restoring(self) -> Iterator[str]:
        files = other_files(self.command.files)
        if files:
            yield _RESTORE
        for name, text in files.items():
            yield f"restore {self._quoted(name)} {self._quoted(text)}"
        mentions = [(name, other) for name, text in files.items() for other in files if other in text]
        if mentions:
            yield _REPOINT
        for name, other in mentions:
            yield f"repoint {self._quoted(name)} {self._quoted(other)} {shlex.quote(f'/{tail_of(other)}')}"

    def running(self) -> Iterator[str]:
        hooks = hooks_in(self.command.files)

        def absolute(entry: str) -> str:
            return located(entry, self.command) if located(entry, self.command) in hooks else entry

        command = with_entries(self.command, lambda entries: map(absolute, entries))
        for name, value in command.env.items():
            inherited = '"${PYTHONPATH:+:$PYTHONPATH}"' if name == "PYTHONPATH" and hooks else ""
            yield f"export {name}={self._quoted(value)}{inherited}"
        words = (
            f"\\\n    {self._quoted(word)}" if word.startswith("--") else self._quoted(word) for word in command.argv
        )
        yield f'exec {" ".join(words)} "$@"'

    def _quoted(self, text: str) -> str:
        """As text, but for the folder of the side files."""
        first, *rest = text.split(f"{self.side_dir}/") if self.side_dir else [text]
        tail = "".join(_FILES + shlex.quote(f"/{part}") for part in rest)
        return tail if tail and not first else shlex.quote(first) + tail


def _failing(message: str) -> str:
    return f'echo "{message}" >&2; exit {EXIT_OWN_ERROR}'
