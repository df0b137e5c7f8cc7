"""The user's own Python modules, found as the interpreter would find them, and read without running any."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from swiftguard.frameworks.command.files import head_of
from swiftguard.frameworks.command.installation import sites_of
from swiftguard.frameworks.command.invocation import MOST_SOURCE, Invocation

MOST_MODULES = 300
# Never the user's own code, even where they are checked out beside it.
_LIBRARIES = frozenset(
    {"transformers", "trl", "swift", "llamafactory", "axolotl", "peft", "accelerate", "deepspeed", "datasets"}
    | {"torch", "vllm", "megatron", "unsloth", "sentence_transformers", "swiftguard"}
)
_IMPORTING_CALLS = ("import_module", "__import__", "run_module", "run_path", "spec_from_file_location", "exec")


@dataclass(frozen=True, eq=False)
class Module:
    path: str
    tree: ast.Module

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))


class Modules:
    def __init__(self, invocation: Invocation) -> None:
        launcher, script = invocation.launcher, invocation.script_path()
        first = os.path.dirname(os.path.realpath(script)) if script and not launcher.is_module else invocation.path("")
        typed = filter(None, invocation.variables().get("PYTHONPATH", "").split(os.pathsep))
        # Scripts in a folder of their own commonly add the working folder to sys.path.
        self._roots = [first, *map(invocation.path, typed), invocation.path("")]
        self._packages: dict[str, str] = {}  # installed ones that count as the user's: the folder that holds each
        self._read: dict[str, Module | None] = {}
        for site in sites_of(launcher.program, invocation.environment):
            self._add_editable_installs(site)
            if launcher.is_module:
                self._add_if_it_may_train(site, launcher.target[-1].partition(".")[0])
        if script or not launcher.is_module:
            self.main = self._at(script) if script else None
        else:
            self.main = self.named(f"{launcher.target[-1]}.__main__") or self.named(launcher.target[-1])

    def named(self, name: str, importer: Module | None = None, level: int = 0) -> Module | None:
        """`level` counts the dots of a relative import."""
        package = name.partition(".")[0]
        if importer and level:
            roots = [os.path.join(os.path.dirname(importer.path), *[os.pardir] * (level - 1))]
        elif package in _LIBRARIES:
            return None
        else:
            roots = [*self._roots, *filter(None, [self._packages.get(package)])]
        stems = (os.path.normpath(os.path.join(root, *name.split("."))) for root in roots)
        paths = (stem + ending for stem in stems for ending in ("/__init__.py", ".py"))
        path = next(filter(os.path.isfile, paths), None)
        return self._at(path) if path else None

    def imported_by(self, node: ast.AST, importer: Module) -> list[Module]:
        """What a statement or a call imports, with the packages above it."""
        level = 0
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
            level = node.level
        else:
            names = list(filter(None, [_literal_name(node)]))
        lengths = ((name.split("."), end) for name in names for end in range(0 if level else 1, name.count(".") + 2))
        return list(filter(None, (self.named(".".join(parts[:end]), importer, level) for parts, end in lengths)))

    def all(self) -> list[Module]:
        """Every one that the program may import. A name that it computes may be that of any file beside it."""
        found = [self.main] if self.main else []
        for module in found:
            for node in filter(imports, module.nodes):
                imported = self.imported_by(node, module)
                if isinstance(node, ast.Call) and not _literal_name(node):
                    imported = list(self._beside(module))
                found += [other for other in dict.fromkeys(imported) if other not in found]
        return found

    def _beside(self, module: Module) -> Iterator[Module]:
        folder = Path(module.path).parent
        paths = islice((path for pattern in ("*.py", "*/*.py") for path in folder.glob(pattern)), MOST_MODULES)
        return filter(None, (self._at(str(path)) for path in paths if path.parent.name not in _LIBRARIES))

    def _at(self, path: str) -> Module | None:
        if path not in self._read and len(self._read) < MOST_MODULES:
            tree = _parsed(head_of(path, MOST_SOURCE))
            self._read[path] = Module(path, tree) if tree else None
        return self._read.get(path)

    def _add_editable_installs(self, site: Path) -> None:
        for file in sorted(site.glob("*.pth")):
            lines = os.fsdecode(head_of(str(file), MOST_SOURCE)).splitlines()
            self._roots += [line for line in lines if os.path.isabs(line) and not line.endswith("-packages")]
        for file in sorted(site.glob("__editable__*_finder.py")):
            mapping = re.search(r"(?m)^MAPPING\b.*", os.fsdecode(head_of(str(file), MOST_SOURCE)))
            for package, folder in re.findall(r"'(\w+)': '([^']+)'", mapping[0] if mapping else ""):
                self._packages[package] = os.path.dirname(folder)

    def _add_if_it_may_train(self, site: Path, package: str) -> None:
        """Most that are run with `-m`, such as pip, are not worth parsing."""
        files = islice(site.joinpath(package).rglob("*.py"), MOST_MODULES) if package.isidentifier() else ()
        if package not in _LIBRARIES and any(b"Trainer(" in head_of(str(file), MOST_SOURCE) for file in files):
            self._packages[package] = str(site)


def called_name(call: ast.Call) -> str:
    """The last part of it."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def imports(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node) in _IMPORTING_CALLS
    return isinstance(node, ast.Import | ast.ImportFrom)


def _literal_name(call: ast.AST) -> str | None:
    first = next(iter(getattr(call, "args", ())), None)
    is_by_name = isinstance(call, ast.Call) and called_name(call) in _IMPORTING_CALLS[:3]
    return first.value if is_by_name and isinstance(first, ast.Constant) and isinstance(first.value, str) else None


@functools.lru_cache(MOST_MODULES)
def _parsed(source: bytes) -> ast.Module | None:
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")  # such as of an invalid escape, which is for the program's own run to give
        return ast.parse(source)
    return None
