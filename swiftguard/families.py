"""The families of vision models: how each is named, and by which variables ms-swift sizes its images and videos."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from swiftguard.core import FrameControl

PIXELS, TOKENS = "MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM"
TILE = 448 * 448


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
    video_variable: str | None = None  # sizes a frame


QWEN2 = Family(
    "Qwen2-VL",
    r"qwen2(_+5)?_?(vl|omni)|qvq|mimo_vl|qwen2_gme",
    *(PIXELS, 784, 784, 16384 * 784, True),
    video_variable="VIDEO_MAX_PIXELS",
)
QWEN3 = Family(
    "Qwen3-VL",
    r"qwen3_?(vl|omni)|qwen3_+5(?!\d*b)",
    *(TOKENS, 1024, 1024, 16384 * 1024, True),
    video_variable="VIDEO_MAX_TOKEN_NUM",
)
# transformers' own port, whose processor cuts the tiles.
INTERNVL_HF = Family("InternVL-HF", r"internvl.*hf$|intern_?s1|modeling_internvl$")
FIXED_SIZE = Family(
    "this model",
    r"gemma_?3(n|_vision|_(4|12|27)b)|modeling_gemma3$|paligemma|llava_?v?1_5|^qwen_vl|cogvlm|yi_vl",
    obeys_flag=False,
)
WITHOUT_VARIABLES = Family(
    "this model",
    r"llava|glm_?4(_\d)?v|pixtral|molmo|idefics|smolvlm|llama_?4|llama_?3_2.*vision|mllama|florence|mplug|kimi_vl"
    r"|deepseek_(vl|ocr)|janus|phi_?[34].*(vision|multimodal)|xcomposer|minicpm_?(llama3_)?v_?2_5"
    r"|gemma_?4(?!b)|mistral(_?3|_25|_small_3_[12])|(ernie|step3|sail|minimax).*vl|(paddle|got|hunyuan|glm)_?ocr",
)
OTHER = Family("this model", r"vl(?!lm)|vision|omni|ocr")  # only the name suggests that it takes images
FAMILIES = (
    QWEN2,
    QWEN3,
    INTERNVL_HF,
    Family("InternVL", r"internvl|intern_vit", "MAX_NUM", TILE, 784, 12 * TILE, video_variable="VIDEO_MAX_NUM"),
    Family(
        "MiniCPM-V",
        r"minicpm_?[vo]_?(v?2_6|4)|minicpm[vo]$",
        *("MAX_SLICE_NUMS", TILE, None, 9 * TILE),
        video_variable="VIDEO_MAX_SLICE_NUMS",
    ),
    Family("Ovis2.5", r"ovis2_5", PIXELS, 1024, None, 1344 * 1792, obeys_flag=False, video_variable="VIDEO_MAX_PIXELS"),
    Family("Ovis", r"ovis(1_6|2|$)", "MAX_PARTITION", TILE, None, 9 * TILE),
    FIXED_SIZE,
    WITHOUT_VARIABLES,
    OTHER,
)
QWEN_FRAMES = FrameControl("FPS_MAX_FRAMES", 768, step=2, least=4)
FRAME_CONTROLS = (
    (r"internvl|intern_vit", FrameControl("VIDEO_SEGMENTS", 8)),
    (r"minicpm_?v_?4_[67]", FrameControl("MAX_NUM_FRAMES", 128)),
    (r"minicpm_?[vo]", FrameControl("MAX_NUM_FRAMES", 64)),
    (r"ovis2_5", FrameControl("NUM_FRAMES", 8)),
    (r"ovis(2|$)", FrameControl("NFRAMES", 12)),
    (r"mplug_?owl3", FrameControl("MAX_NUM_FRAMES", 16)),
)


def family_named(names: Iterable[str | None]) -> Family | None:
    spelt = _spelt(names)
    return next((family for family in FAMILIES if any(re.search(family.pattern, name) for name in spelt)), None)


def find_frame_control(names: Iterable[str | None], family: Family | None) -> FrameControl | None:
    if family and family.qwen_utils:
        return QWEN_FRAMES
    spelt = _spelt(names) if family is not INTERNVL_HF else []
    return next((control for name in spelt for pattern, control in FRAME_CONTROLS if re.search(pattern, name)), None)


def _spelt(names: Iterable[str | None]) -> list[str]:
    return [re.sub(r"[-. ]", "_", name.lower()) for name in names if isinstance(name, str)]
