"""What a model's name and its local folder say about it, and how its family sizes images and videos."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swiftguard.core import FrameControl, UserError
from swiftguard.documents import read_document

PIXELS, TOKENS = "MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM"
TILE = 448 * 448
_LENGTH_KEYS = ("max_position_embeddings", "seq_length", "max_seq_len", "max_sequence_length", "n_positions")
_QUANTISED_NAME = re.compile(r"(?i)(?<![a-z])(awq|gptq|aqlm|bnb|int[48]|[48]bit)(?![a-z])")


@dataclass(frozen=True)
class Family:
    title: str
    pattern: str  # searched in a name that is lower case, with `_` for each separator
    variable: str | None = None  # None: only the flag scales its images
    step: int = 28 * 28  # pixels in one token or tile
    pixels_per_token: int | None = None
    default: int | None = None
    qwen_utils: bool = False  # its images go through qwen-vl-utils
    obeys_flag: bool = True


QWEN2 = Family("Qwen2-VL", r"qwen2(_+5)?_?(vl|omni)|qvq|mimo_vl|qwen2_gme", PIXELS, 784, 784, 16384 * 784, True)
QWEN3 = Family("Qwen3-VL", r"qwen3_?(vl|omni)|qwen3_+5(?!\d*b)", TOKENS, 1024, 1024, 16384 * 1024, True)
OTHER = Family(
    "this model", r"vl(?!lm)|vision|llava|omni|ocr|glm_?4(_\d)?v|pixtral|molmo|idefics|llama_?4|florence|mplug"
)
FIXED_SIZE = Family(
    "this model", r"gemma_?3(n|_vision|_(4|12|27)b)|paligemma|llava_?v?1_5|^qwen_vl|cogvlm|yi_vl", obeys_flag=False
)
FAMILIES = (
    QWEN2,
    QWEN3,
    Family("InternVL", r"internvl(?!.*hf$)", "MAX_NUM", TILE, 784, 12 * TILE),
    Family("MiniCPM-V", r"minicpm_?[vo]_?(v?2_6|4)|minicpm[vo]$", "MAX_SLICE_NUMS", TILE, None, 9 * TILE),
    Family("Ovis2.5", r"ovis2_5", PIXELS, 1024, None, 1344 * 1792, obeys_flag=False),
    Family("Ovis", r"ovis(1_6|2)", "MAX_PARTITION", TILE, None, 9 * TILE),
    FIXED_SIZE,
    OTHER,
)
_FRAME_CONTROLS = (
    (r"internvl", FrameControl("VIDEO_SEGMENTS", 8)),
    (r"minicpm_?v_?4_[67]", FrameControl("MAX_NUM_FRAMES", 128)),
    (r"minicpm_?[vo]", FrameControl("MAX_NUM_FRAMES", 64)),
    (r"ovis2_5", FrameControl("NUM_FRAMES", 8)),
    (r"ovis2", FrameControl("NFRAMES", 12)),
    (r"mplug_?owl3", FrameControl("MAX_NUM_FRAMES", 16)),
)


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
    if model.has_vision and model_type == "gemma3":
        return FIXED_SIZE
    # A local config without a vision part outweighs whatever its folder is called.
    by_name = model.short_name if model.has_vision or not model.config else ""
    names = [_spelt(name) for name in (*typed_names, model_type, by_name) if name]
    for family in FAMILIES:
        if any(re.search(family.pattern, name) for name in names):
            return family
    return OTHER if model.has_vision else None


def family_of_template(names: Sequence[str], model: Model) -> Family | None:
    """From the names of the trainer's template and of those that it builds on. No names: it takes no images."""
    found = (find_family([name], Model()) for name in names)
    known = next((family for family in found if family not in (None, OTHER)), None)
    return known or find_family((), model) or OTHER if names else None


def find_frame_control(names: Iterable[str | None], family: Family | None) -> FrameControl | None:
    if family and family.qwen_utils:
        return FrameControl("FPS_MAX_FRAMES", 768, step=2, least=4)
    spelt = [_spelt(name) for name in names if isinstance(name, str)]
    return next((control for name in spelt for pattern, control in _FRAME_CONTROLS if re.search(pattern, name)), None)


def _spelt(name: str) -> str:
    return re.sub(r"[-. ]", "_", name.lower())


def _weights_size(folder: Path) -> int | None:
    # A folder may hold the same weights in both formats.
    for pattern in ("*.safetensors", "pytorch_model*.bin"):
        with contextlib.suppress(OSError):
            if size := sum(path.stat().st_size for path in folder.glob(pattern)):
                return size
    return None
