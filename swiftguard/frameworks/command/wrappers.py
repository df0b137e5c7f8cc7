"""Programs that only start another: env, nohup, timeout, uv run, conda run and the like."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from swiftguard.frameworks.command.files import absolute

_CONDA_OPTIONS = "-n --name -p --prefix --cwd -r --root-prefix -a --attach -e --env --label"
# For each wrapper, the options that take the next word as their value.
_VALUE_OPTIONS = {
    "env": "-u --unset -C --chdir -a --argv0",
    "nohup": "",
    "setsid": "",
    "time": "-f --format -o --output",
    "timeout": "-k --kill-after -s --signal",
    "nice": "-n --adjustment",
    "ionice": "-c --class -n --classdata",
    "stdbuf": "-i -o -e --input --output --error",
    "uv": """-p --python -w --with --with-editable --with-requirements --project --directory --package --extra
        --no-extra --group --no-group --only-group --env-file --index --default-index -i --index-url --extra-index-url
        -f --find-links --index-strategy --cache-dir --config-file --link-mode --resolution --prerelease
        --exclude-newer --color -P --upgrade-package --reinstall-package --no-build-isolation-package""",
    "conda": _CONDA_OPTIONS,
    "mamba": _CONDA_OPTIONS,
    "micromamba": _CONDA_OPTIONS,
}
_NEED_RUN = frozenset({"uv", "conda", "mamba", "micromamba"})


@dataclass
class Wrapper:
    words: list[str]
    options: dict[str, list[str]]
    assignments: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return os.path.basename(self.words[0])

    @property
    def selects_environment(self) -> bool:
        return self.name in _NEED_RUN

    def values(self, *options: str) -> list[str]:
        return [value for option in options for value in self.options.get(option, [])]

    def hides(self, variable: str) -> bool:
        """Whether a value set outside this wrapper fails to get through it."""
        if self.name != "env":
            return False
        cleared = bool(self.values("-i", "-", "--ignore-environment"))
        return cleared or variable in self.assignments or variable in self.values("-u", "--unset")


@dataclass
class CommandEnvironment:
    """The variables and the folder that the wrapped program starts with."""

    inherited: Mapping[str, str]
    typed: dict[str, str]
    wrappers: list[Wrapper]
    cwd: str

    def variables(self) -> dict[str, str]:
        variables = {**self.inherited, **self.typed}
        for wrapper in self.wrappers:
            variables = {name: value for name, value in variables.items() if not wrapper.hides(name)}
            variables.update(wrapper.assignments)
        return variables

    def set(self, name: str, value: str) -> None:
        owner = next((wrapper for wrapper in reversed(self.wrappers) if wrapper.hides(name)), None)
        (owner.assignments if owner else self.typed)[name] = value

    def remove(self, name: str) -> None:
        """From the command. An inherited value stays."""
        self.typed.pop(name, None)
        for wrapper in self.wrappers:
            wrapper.assignments.pop(name, None)

    def words(self) -> list[str]:
        words: list[str] = []
        for wrapper in self.wrappers:
            words += [*wrapper.words, *(f"{name}={value}" for name, value in wrapper.assignments.items())]
        return words

    def which(self, program: str) -> str | None:
        if os.sep in program:
            candidates = [program]
        else:
            candidates = [os.path.join(folder, program) for folder in self._search_path()]
        paths = (absolute(candidate, self.cwd) for candidate in candidates)
        return next(filter(shutil.which, paths), None)

    def _search_path(self) -> list[str]:
        variables = self.variables()
        folders = variables.get("PATH", os.defpath).split(os.pathsep)
        for wrapper in self.wrappers:
            if wrapper.name == "uv":
                folders = _uv_folders(wrapper, variables, self.cwd) + folders
            elif wrapper.selects_environment and wrapper.values("-n", "--name", "-p", "--prefix"):
                # What lies outside that environment would give another one's versions.
                folders = _conda_folders(wrapper, variables, self.cwd, folders)
        return folders


def unwrap(
    argv: Sequence[str], cwd: str, inherited: Mapping[str, str], typed: Mapping[str, str]
) -> tuple[CommandEnvironment, list[str]]:
    """The environment and the words of the wrapped command."""
    wrappers: list[Wrapper] = []
    rest = list(argv)
    while rest and (peeled := _peel(rest)):
        wrapper, rest = peeled
        wrappers.append(wrapper)
        for folder in wrapper.values("-C", "--chdir", "--directory", "--cwd"):
            cwd = absolute(folder, cwd)
    return CommandEnvironment(dict(inherited), dict(typed), wrappers, cwd), rest


def _peel(words: list[str]) -> tuple[Wrapper, list[str]] | None:
    name = os.path.basename(words[0])
    if name not in _VALUE_OPTIONS:
        return None
    options: dict[str, list[str]] = {}
    end = _skip_options(words, 1, name, options)
    if name in _NEED_RUN:
        if words[end : end + 1] != ["run"]:
            return None
        end = _skip_options(words, end + 1, name, options)
    if name == "timeout":
        end += 1
    wrapper = Wrapper(words[:end], options)
    while name == "env" and end < len(words) and "=" in words[end]:
        variable, _, value = words[end].partition("=")
        wrapper.assignments[variable] = value
        end += 1
    return wrapper, words[end:]


def _skip_options(words: list[str], index: int, name: str, options: dict[str, list[str]]) -> int:
    take_values = _VALUE_OPTIONS[name].split()
    while index < len(words) and words[index].startswith("-"):
        option, joined, value = words[index].partition("=")
        index += 1
        if option == "--":
            break
        if option in take_values and not joined and index < len(words):
            value = words[index]
            index += 1
        elif option[:2] in take_values and len(option) > 2:
            option, value = option[:2], option[2:]
        options.setdefault(option, []).append(value)
    return index


def _uv_folders(wrapper: Wrapper, variables: Mapping[str, str], cwd: str) -> list[str]:
    start = Path(absolute(next(iter(wrapper.values("--project")), "."), cwd))
    name = variables.get("UV_PROJECT_ENVIRONMENT", ".venv")
    active = [variables["VIRTUAL_ENV"]] if "VIRTUAL_ENV" in variables and wrapper.values("--active") else []
    return _first_bin([*active, *(str(folder / name) for folder in (start, *start.parents))])


def _conda_folders(wrapper: Wrapper, variables: Mapping[str, str], cwd: str, path: list[str]) -> list[str]:
    prefixes = [absolute(prefix, cwd) for prefix in wrapper.values("-p", "--prefix")]
    homes = [folder for folder in path if os.path.isfile(os.path.join(folder, wrapper.name))]
    programs = [variables.get("CONDA_EXE", ""), wrapper.words[0]]
    homes += [os.path.dirname(program) for program in programs if os.path.isabs(program)]
    roots = [*wrapper.values("-r", "--root-prefix"), variables.get("MAMBA_ROOT_PREFIX"), *map(os.path.dirname, homes)]
    stores = [*variables.get("CONDA_ENVS_PATH", "").split(os.pathsep), *(f"{root}/envs" for root in roots if root)]
    stores.append(os.path.join(variables.get("HOME", "~"), ".conda", "envs"))
    for name in wrapper.values("-n", "--name"):
        prefixes += filter(None, roots) if name == "base" else (os.path.join(store, name) for store in stores if store)
    return _first_bin(prefixes)


def _first_bin(prefixes: list[str]) -> list[str]:
    return [folder for prefix in prefixes if os.path.isdir(folder := os.path.join(prefix, "bin"))][:1]
