"""Whether a script's flags may reach a Trainer that was not searched, or reach one by halves."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from swiftguard.frameworks.command.modules import Module, called_name

_SPLIT = ("per_device_train_batch_size", "gradient_accumulation_steps")


def adjusts_batch(modules: Sequence[Module]) -> bool:
    """Whether code that deals with a Trainer gives its batch size or accumulation a value of its own."""
    nodes = _nodes(modules)
    names = (getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes)
    return any(name.endswith(("Trainer", "TrainingArguments", "Parser")) for name in names) and any(map(_sets, nodes))


def builds_several(modules: Sequence[Module]) -> bool:
    nodes = _nodes(modules)
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    subclasses = {node.name for node in classes if any(ast.unparse(base).endswith("Trainer") for base in node.bases)}
    called = (called_name(node) for node in nodes if isinstance(node, ast.Call))
    return sum(name.endswith("Trainer") or name in subclasses for name in called) > 1


def _nodes(modules: Sequence[Module]) -> list[ast.AST]:
    return [node for module in modules for node in module.nodes]


def _sets(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in _SPLIT and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Subscript):
        return _is_named(node.slice) and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Dict):
        return any(
            _is_named(key) and not _passes_on(value, key) for key, value in zip(node.keys, node.values, strict=True)
        )
    if not isinstance(node, ast.Call):
        return False
    if called_name(node) in ("setattr", "__setattr__"):
        return any(map(_is_named, node.args))
    keywords = [keyword for keyword in node.keywords if keyword.arg in _SPLIT]
    if called_name(node).endswith(("Arguments", "Config")):  # the one that is not given has its default
        return bool(keywords)
    return any(getattr(keyword.value, "attr", None) != keyword.arg for keyword in keywords)


def _is_named(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value in _SPLIT


def _passes_on(value: ast.AST, key: ast.AST | None) -> bool:
    """As for a tracker. DeepSpeed's config has the name too, with `auto`."""
    return getattr(value, "attr", None) == getattr(key, "value", "") or getattr(value, "value", None) == "auto"
