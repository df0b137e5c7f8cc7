"""The probe runs in the trainer's interpreter, which may be Python 3.8 and need not hold swiftguard."""

import ast
from pathlib import Path

import pytest

from swiftguard import runtime

SOURCES = sorted(Path(runtime.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_it_parses_as_python_3_8_and_imports_nothing_of_swiftguard(path):
    imports = [
        node
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8)))
        if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    for node in imports:
        names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        assert not any(name.startswith("swiftguard") for name in names)
        assert getattr(node, "level", 0) <= len(path.relative_to(Path(runtime.__file__).parent).parts)
