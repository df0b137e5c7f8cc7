"""The code of imported modules that a program uses. A function that it never names says nothing of what it does."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterable, Iterator

from swiftguard.frameworks.command.modules import MOST_MODULES, Module, Modules, imports

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


def used_source(modules: Modules) -> str:
    """Of the program and of all that it reaches by name. An import of a library is in it only if it is used."""
    reach = _Reach(modules)
    with contextlib.suppress(RecursionError):  # what was reached until then still counts
        if modules.main:
            reach.run(modules.main, is_main=True)
    return "\n".join(reach.texts)


class _Reach:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._imported: dict[str, dict[Module, None]] = {}  # by the path of each module that has run
        self._used: set[tuple[str, str]] = set()
        self.texts: list[str] = []

    def run(self, module: Module, *, is_main: bool = False) -> None:
        if module.path not in self._imported:
            self._imported[module.path] = {}
            self._follow(module.tree.body if is_main else _run_on_import(module.tree.body), module)

    def _follow(self, statements: Iterable[ast.stmt], module: Module) -> None:
        for statement in statements:
            if not isinstance(statement, _IMPORTS):
                self.texts.append(ast.unparse(statement))
            nodes = list(ast.walk(statement))
            for imported in (
                found for node in filter(imports, nodes) for found in self._modules.imported_by(node, module)
            ):
                self._imported[module.path][imported] = None
                self.run(imported)
            for node in nodes:
                if isinstance(node, ast.Name):
                    self._use(node.id, module)
                elif isinstance(node, ast.Attribute):
                    for imported in list(self._imported[module.path]):
                        self._use(node.attr, imported)

    def _use(self, name: str, module: Module) -> None:
        nodes = _bindings(module).get(name, []) + _bindings(module).get("*", [])
        if not nodes or (module.path, name) in self._used:
            return
        self._used.add((module.path, name))
        self.run(module)
        for node in nodes:
            if isinstance(node, _DEFINITIONS):
                self._follow([node], module)
            elif isinstance(node, _IMPORTS):
                self._use_an_import(node, name, module)

    def _use_an_import(self, node: ast.Import | ast.ImportFrom, name: str, module: Module) -> None:
        for alias in (alias for alias in node.names if (alias.asname or alias.name) in (name, "*")):
            if isinstance(node, ast.Import):
                self.texts.append(f"import {alias.name}")
            elif source := self._modules.named(node.module or "", module, node.level):
                self._use(name if alias.name == "*" else alias.name, source)
            else:
                self.texts.append(f"from {node.module} import {alias.name}")


@functools.lru_cache(MOST_MODULES)
def _bindings(module: Module) -> dict[str, list[ast.AST]]:
    """By name: its imports, wherever they stand, and the definitions outside any other."""
    found: dict[str, list[ast.AST]] = {}
    for node in module.nodes:
        for alias in node.names if isinstance(node, _IMPORTS) else ():
            found.setdefault(alias.asname or alias.name, []).append(node)
    for statement in _unnested(module.tree.body):
        if isinstance(statement, _DEFINITIONS):
            found.setdefault(statement.name, []).append(statement)
    return found


def _run_on_import(body: list[ast.stmt]) -> list[ast.stmt]:
    return [statement for statement in _unnested(body) if not isinstance(statement, _DEFINITIONS)]


def _unnested(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """With the branches of `if` and `try` laid out, but for those that run only in the main module."""
    for statement in body:
        if isinstance(statement, ast.If):
            only_in_main = "__main__" in ast.unparse(statement.test)
            yield from _unnested(statement.orelse if only_in_main else [*statement.body, *statement.orelse])
        elif isinstance(statement, ast.Try):
            handled = (inner for handler in statement.handlers for inner in handler.body)
            yield from _unnested([*statement.body, *handled, *statement.orelse, *statement.finalbody])
        else:
            yield statement
