"""What a model's name and its local folder say about it."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swiftguard.core import UserError
from swiftguard.documents import read_document

_LENGTH_KEYS = ("max_position_embeddings", "seq_length", "max_seq_len", "max_sequence_length", "n_positions")
_QUANTISED_NAME = re.compile(r"(?i)(?<![a-z])(awq|gptq|aqlm|bnb|int[48]|[48]bit)(?![a-z])")


@dataclass(frozen=True)
class Model:
    name: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    weights_size: int | None = None

    @classmethod
    def inspect(cls, typed: str, path: str) -> Model:
        config: dict[str, Any] = {}
        config_path = os.path.join(path, "config.json")
        if os.path.isfile(config_path):
            # It only refines guesses, and the trainer reports a broken model better.
            with contextlib.suppress(UserError):
                config = read_document(Path(config_path), "the model config")
        return cls(typed, config, _weights_size(Path(path)))

    @property
    def short_name(self) -> str:
        """The last part of the path that names the model, not one of its snapshots."""
        parts = [part for part in self.name.split("/") if not re.fullmatch(r"|\.|snapshots|[0-9a-f]{40}", part)]
        return parts[-1] if parts else ""

    @property
    def quantised(self) -> bool:
        return "quantization_config" in self.config or bool(_QUANTISED_NAME.search(self.short_name))

    @property
    def has_vision(self) -> bool:
        return bool(self.config.keys() & {"vision_config", "visual", "visual_tokenizer_config", "mm_vision_tower"})

    @property
    def max_length(self) -> int | None:
        sections = (self.config.get(key) for key in ("text_config", "llm_config", "language_config"))
        for section in (*sections, self.config):
            lengths = [section.get(key) for key in _LENGTH_KEYS] if isinstance(section, dict) else []
            if found := [length for length in lengths if isinstance(length, int) and length > 0]:
                return min(found)
        return None


def _weights_size(folder: Path) -> int | None:
    # A folder may hold the same weights in both formats.
    for pattern in ("*.safetensors", "pytorch_model*.bin"):
        with contextlib.suppress(OSError):
            if size := sum(path.stat().st_size for path in folder.glob(pattern)):
                return size
    return None
