"""What a model's name and its local folder say about it."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swiftguard.core import UserError
from swiftguard.documents import read_document
from swiftguard.families import FIXED_SIZE, INTERNVL_HF, OTHER, WITHOUT_VARIABLES, Family, family_named

# In a config these mean one thing. As a name, `gemma3` may be a text model and `internvl` the original code.
_BY_MODEL_TYPE = {"gemma3": FIXED_SIZE, "internvl": INTERNVL_HF}
_LENGTH_KEYS = ("max_position_embeddings", "seq_length", "max_seq_len", "max_sequence_length", "n_positions")
_BITS = {"float32": 32, "fp32": 32, "bfloat16": 16, "bf16": 16, "float16": 16, "fp16": 16}
_SCALE_BITS = 0.5  # for each quantised weight: a float32 scale to a block of 64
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

    @classmethod
    def in_a_cache(cls, name: str, variables: Mapping[str, str]) -> Model:
        """That of Hugging Face, or of ModelScope."""
        caches = Path(variables.get("XDG_CACHE_HOME") or Path(variables.get("HOME", ""), ".cache"))
        hub = variables.get("HF_HUB_CACHE") or Path(variables.get("HF_HOME") or caches / "huggingface", "hub")
        scope = Path(variables.get("MODELSCOPE_CACHE") or caches / "modelscope")
        flat = glob.escape(name.replace("/", "--"))
        folders = [*Path(hub).glob(f"models--{flat}/snapshots/*"), *scope.glob(f"models/{flat}/snapshots/*")]
        for root in (scope, scope / "models", scope / "hub", scope / "hub/models"):
            folders += [root / name, root / name.replace(".", "___")]
        found = (cls.inspect(name, str(folder)) for folder in folders if name)
        return next((model for model in found if model.weights_size), cls(name))

    def loaded_size(self, dtype: str | None, bits: int | None) -> int | None:
        """Once its weights are cast to `dtype`, and all but the embeddings quantised to so many `bits`."""
        stored = _BITS.get(self.dtype)
        if not self.weights_size or stored is None or self.quantised:
            return self.weights_size
        count = 8 * self.weights_size // stored
        width = _BITS.get(dtype or "", stored)
        if bits is None:
            return count * width // 8
        sizes = [self.config.get(key) for key in ("vocab_size", "hidden_size")]
        embeddings = min(count, 2 * math.prod(size if isinstance(size, int) else 0 for size in sizes))
        return round((embeddings * width + (count - embeddings) * (bits + _SCALE_BITS)) / 8)

    @property
    def short_name(self) -> str:
        """The last part of the path that names the model, not one of its snapshots."""
        parts = [part for part in self.name.split("/") if not re.fullmatch(r"|\.|snapshots|[0-9a-f]{40}", part)]
        return parts[-1] if parts else ""

    @property
    def quantised(self) -> bool:
        return "quantization_config" in self.config or bool(_QUANTISED_NAME.search(self.short_name))

    @property
    def dtype(self) -> str:
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "")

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


def find_family(typed_names: Iterable[str | None], model: Model) -> Family | None:
    """None for a model that is not known to take images."""
    model_type = str(model.config.get("model_type", ""))
    if model.has_vision and model_type in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[model_type]
    # A local config without a vision part outweighs whatever its folder is called.
    by_name = model.short_name if model.has_vision or not model.config else ""
    return family_named((*typed_names, model_type, by_name)) or (OTHER if model.has_vision else None)


def family_of_template(names: Sequence[str], model: Model) -> Family | None:
    """From the names of the trainer's template and of those that it builds on. No names: it takes no images."""
    found = (family_named([name]) for name in names)
    known = next((family for family in found if family not in (None, OTHER, WITHOUT_VARIABLES)), None)
    return known or find_family((), model) or OTHER if names else None


def _weights_size(folder: Path) -> int | None:
    # A folder may hold the same weights in both formats.
    for pattern in ("*.safetensors", "pytorch_model*.bin"):
        with contextlib.suppress(OSError):
            if size := sum(path.stat().st_size for path in folder.glob(pattern)):
                return size
    return None
