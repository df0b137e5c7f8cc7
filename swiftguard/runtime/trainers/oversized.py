"""The shape of a row whose images are too large to encode, so that a cap can still be chosen, and its loss counted."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, Callable

from ..shared.protocol import Row

_SIDES = (448, 896)  # whole tokens for patches of 14 and of 16


def shape_from_stand_ins(areas: list[int], shape_with: Callable[[list[Any]], Row], cap: int | None) -> Row | None:
    """`areas` are those of the stored images. None unless the row's tokens grow with its pixels, as Qwen's do."""
    from PIL import Image

    small, large = (shape_with([Image.new("RGB", (side, side)) for _ in areas]) for side in _SIDES)
    tokens = large.length - small.length
    if tokens <= 0 or len(large.images) != len(areas):
        return None
    per_token = (sum(large.images) - sum(small.images)) // tokens
    qwen = sys.modules.get("qwen_vl_utils.vision_process")
    caps = (cap, getattr(qwen, "IMAGE_MAX_TOKEN_NUM", 0) * per_token or getattr(qwen, "MAX_PIXELS", None))
    images = tuple(min(filter(None, (area, *caps))) for area in areas)
    more = (sum(images) - sum(large.images)) // per_token
    return replace(large, length=large.length + more, prompt=large.prompt + more, images=images)
