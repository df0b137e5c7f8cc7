"""The user's config files, and the edited copies that stand in for them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from swiftguard.documents import read_document, to_text
from swiftguard.frameworks.command.flags import canonical


def absolute(path: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))


def head_of(path: str, size: int) -> bytes:
    """Empty for anything but a readable plain file: opening a pipe would take the trainer's input."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(size)
    except OSError:
        pass
    return b""


@dataclass
class SideFiles:
    folder: Path
    texts: dict[str, str] = field(default_factory=dict)

    def add(self, stem: str, suffix: str, content: dict[str, Any]) -> str:
        import hashlib

        text = to_text(content, suffix)
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]
        path = str(self.folder / f"{stem}-{digest}{suffix}")
        self.texts[path] = text
        return path


@dataclass
class ConfigFile:
    path: str
    content: dict[str, Any]
    edited: bool = False

    @classmethod
    def load(cls, path: str, what: str, problems: list[str]) -> ConfigFile | None:
        """A missing file is left for the trainer to report, with its own exit code."""
        if not os.path.isfile(path):
            problems.append(f"{what} {path} is not a file")
            return None
        return cls(path, read_document(Path(path), what))

    @cached_property
    def keys(self) -> dict[str, str]:
        """By the name of the flag that each stands for. Of two spellings, the first counts."""
        return {canonical(str(key)): key for key in reversed(self.content)}

    def set(self, name: str, value: Any) -> None:
        key = self.keys.setdefault(name, name)
        if key not in self.content or self.content[key] != value:
            self.content[key] = value
            self.edited = True

    def remove(self, name: str) -> None:
        if name in self.keys:
            del self.content[self.keys[name]]
            del self.keys  # another spelling may be left
            self.edited = True

    def copy_to(self, side: SideFiles) -> str:
        original = Path(self.path)
        return side.add(original.stem, ".json" if original.suffix.lower() == ".json" else ".yaml", self.content)
