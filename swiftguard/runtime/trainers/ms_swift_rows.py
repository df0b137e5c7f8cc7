"""The rows of ms-swift's data sets, which may be encoded lazily or packed."""

from __future__ import annotations

import contextlib
import io
import os
import time
import traceback
from dataclasses import replace
from typing import Any, Callable

import numpy as np

from ..shared.protocol import Row
from .hf_rows import BrokenData, Hints, Source
from .oversized import shape_from_stand_ins

_HEADER_SECONDS = 120  # for reading the sizes of all images
_FRAMES_IN_A_PATCH = 2
_TEXT_COLUMNS = ("messages", "query", "response", "history", "rejected_response")
_NESTED_COLUMNS = ("rejected_messages", "system", "tools", "objects")  # the template makes text of these too
_MEDIA_COLUMNS = ("images", "videos", "audios")


class SwiftSource(Source):
    def _raw(self) -> Any:
        """The rows before encoding, where ms-swift encodes them as they are fetched."""
        return self.dataset.dataset if hasattr(self.dataset, "encode_func") else None

    def item(self, index: int) -> Any:
        """A lazy data set answers any error with another row. A row that is too large must not pass as that one."""
        holders = (self.dataset, getattr(self.dataset, "dataset", None))  # packing wraps it
        lazy = next((holder for holder in holders if hasattr(holder, "encode_func")), None)
        if lazy is None:
            return super().item(index)
        encode, shortages = lazy.encode_func, []

        def noting_shortages(*args: Any, **kwargs: Any) -> Any:
            try:
                return encode(*args, **kwargs)
            except Exception as error:
                if _is_lack_of_memory(error):
                    shortages.append(error)
                    traceback.clear_frames(error.__traceback__)  # they hold the images
                raise

        lazy.encode_func = noting_shortages
        try:
            item = super().item(index)
        except BrokenData:
            if not shortages:  # else it gave up because the rows that it took instead lacked memory too
                raise
        finally:
            lazy.encode_func = encode
        if shortages:
            raise shortages[0]
        return item

    def measure(self, index: int) -> Row | None:
        if self._raw() is None or getattr(self.dataset, "strict", False):
            return super().measure(index)
        try:  # directly, since fetching it would quietly give another row in place of a bad one
            item = self.dataset.encode_func(self._raw()[index])
        except Exception as error:
            if not _is_lack_of_memory(error):
                return None
            traceback.clear_frames(error.__traceback__)  # they hold the images
            if row := self._oversized(index):
                return row
            if isinstance(error, MemoryError):
                raise
            raise BrokenData from error
        item = item[0] if isinstance(item, tuple) else item  # 2.x
        return self.shape(index, item) if item else None

    def _oversized(self, index: int) -> Row | None:
        raw = self._raw()[index]
        encode = self.dataset.encode_func
        areas = [_area(image) for image in raw.get("images") or ()]
        if not areas or not all(areas):
            return None
        cap = getattr(getattr(encode, "__self__", None), "max_pixels", None)
        with contextlib.suppress(Exception):  # the lack of memory is then reported
            return shape_from_stand_ins(areas, lambda images: self.shape(index, encode({**raw, "images": images})), cap)
        return None

    def shape(self, index: int, item: Any) -> Row:
        """Only a video file is sampled. A list of frames is taken as it is, whatever the cap."""
        row, raw = super().shape(index, item), self._raw()
        has_videos = row.images and "videos" in getattr(raw, "column_names", ())
        own = raw[index] if has_videos else {}
        videos = own.get("videos") or ()
        if not videos or any(isinstance(video, list) for video in videos):
            return row
        if (grids := item.get("video_grid_thw")) is not None:
            return replace(row, clips=tuple((_FRAMES_IN_A_PATCH * int(grid[0]), int(grid[0])) for grid in grids))
        is_countable = self._frames() and not own.get("images") and len(videos) == 1
        return replace(row, clips=((self._frames(), len(row.images)),)) if is_countable else row

    def text(self, index: int) -> str:
        row = self._raw()[index] if self._raw() is not None else {}
        return max(_texts(row), key=len, default="")[:200]

    def hints(self, progress: Callable[[str], None]) -> Hints:
        if hasattr(self.dataset, "packed_length") and not self._packs_images():
            return Hints(np.asarray(self.dataset.packed_length))
        raw = self._raw()
        if raw is None or not hasattr(raw, "column_names"):
            return super().hints(progress)
        length_column = next((name for name in ("lengths", "length") if name in raw.column_names), None)
        has_media = any(name in raw.column_names for name in _MEDIA_COLUMNS)
        self.substitutes = length_column is None
        wanted = (length_column, *_TEXT_COLUMNS, *_NESTED_COLUMNS, *_MEDIA_COLUMNS)
        columns = raw.select_columns([name for name in wanted if name in raw.column_names])
        deadline = time.monotonic() + _HEADER_SECONDS
        lengths, shares, features, images = [], [], [], []
        for chunk in columns.iter(batch_size=2000):
            for values in zip(*chunk.values()):
                progress("reading the sizes of the rows")
                row = dict(zip(chunk, values))
                shares.append(_prompt_characters(row) / (sum(map(len, _texts(row))) or 1))
                if length_column:
                    length = row[length_column]
                    lengths.append(max(length) if isinstance(length, list) else length)
                if has_media or not length_column:
                    in_time = time.monotonic() < deadline
                    images.append([_area(image) if in_time else 0 for image in row.get("images") or ()])
                    clips = [*(row.get("videos") or ()), *(row.get("audios") or ())]
                    features.append((_text_bytes(row), len(images[-1]), len(clips), sum(map(_stored_size, clips))))
        return Hints(
            lengths=np.asarray(lengths) if length_column else None,
            prompt_share=np.asarray(shares),
            features=np.asarray(features, dtype=float) if features else None,
            images=images or None,
            complete=time.monotonic() < deadline,
        )

    def _packs_images(self) -> bool:
        columns = getattr(getattr(self.dataset.dataset, "dataset", None), "column_names", ())
        return "images" in columns or "videos" in columns


def _is_lack_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "allocate" in str(error)


def _texts(row: dict[str, Any]) -> list[str]:
    if "messages" in row:
        texts = [message["content"] for message in row["messages"] or ()]
    else:
        texts = [*(text for turn in row.get("history") or () for text in turn), row.get("query"), row.get("response")]
    return [text for text in (*texts, row.get("rejected_response")) if isinstance(text, str)]


def _text_bytes(row: dict[str, Any]) -> int:
    """Across scripts, tokens follow bytes more closely than characters."""
    nested = [str(row[name]) for name in _NESTED_COLUMNS if row.get(name)]
    return sum(len(text.encode(errors="replace")) for text in (*_texts(row), *nested))


def _prompt_characters(row: dict[str, Any]) -> int:
    characters = len(row.get("query") or "")
    for message in row.get("messages") or ():
        if message["role"] == "assistant":
            break
        characters += len(message["content"] or "")
    return characters


def _area(image: Any) -> int:
    """From the file's header alone. 0 for what only the template can open, such as a URL."""
    from PIL import Image

    if isinstance(image, dict):
        image = io.BytesIO(image["bytes"]) if image.get("bytes") else image.get("path")
    if isinstance(image, str):
        image = os.path.join(os.environ.get("ROOT_IMAGE_DIR", ""), image)
    try:
        if hasattr(image, "width"):
            return int(image.width * image.height)
        with Image.open(image) as opened:
            return int(opened.width * opened.height)
    except Exception:
        return 0


def _stored_size(clip: Any) -> int:
    if isinstance(clip, list):  # frames
        return sum(map(_stored_size, clip))
    return os.path.getsize(clip) if isinstance(clip, str) and os.path.isfile(clip) else 0
