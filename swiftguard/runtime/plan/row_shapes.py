"""The shape of every row of a data set: estimated from cheap hints, and measured where it matters."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any, Callable, Iterable

import numpy as np

from ..shared.protocol import Row
from ..trainers.hf_rows import Source

_CALIBRATION_ROWS = 16
_ESTIMATE_SECONDS = 5  # for measuring the rows that are estimated to be the heaviest
_BLIND_SECONDS = 30  # for measuring all rows, where there are no hints
_EXACT_GROUPS = 1000  # of the longest shapes; shorter ones are merged
_ESTIMATE_ERROR = 1.1
_LABEL_ROWS, _LABEL_SECONDS = 256, 0.2  # for counting the labels of tokenised rows


class RowShapes:
    """Each array has one more entry than there are rows: an empty row, which pads a short last batch."""

    def __init__(
        self, source: Source, progress: Callable[[str], None], min_length: int, max_length: int | None
    ) -> None:
        """`min_length` is the lowest that the search may set `max_length` to."""
        self._source = source
        self._progress = progress
        self.size = size = len(source)
        self.length, self.prompt, self.supervised, self.pixels, self.labels = np.zeros((5, size + 1), dtype=np.int64)
        self.clips: dict[int, tuple[tuple[int, int], ...]] = {}
        self.sequences = np.ones(size + 1, dtype=np.int64)
        self.prompt[size], self.sequences[size] = 1 << 40, 0
        self.images: dict[int, list[int]] = {}
        self.measured = np.zeros(size, dtype=bool)
        self.usable = np.ones(size, dtype=bool)
        self.counted_above = 0

        hints = source.hints(progress)
        self.sampled = source.is_stream or not hints.complete
        if hints.lengths is None and hints.features is None:
            self.measure(np.random.RandomState(0).permutation(size), _BLIND_SECONDS)
            self.sampled |= not self.measured.all()
            self.usable &= self.measured
            return
        if hints.features is None:
            self.length[:size] = hints.lengths
            self.measure(np.argsort(hints.lengths)[::-1][:_CALIBRATION_ROWS])
            self.measure(np.random.RandomState(0).permutation(size)[:_LABEL_ROWS], _LABEL_SECONDS)
        else:
            self._estimate(hints, min_length, max_length)
        guessed = np.flatnonzero(~self.measured)
        image_tokens = self.pixels[guessed] > 0
        share = hints.prompt_share[guessed] if hints.prompt_share is not None else 0
        self.prompt[guessed] = self.length[guessed] * np.where(image_tokens, np.maximum(share, 0.5), share)
        self.supervised[guessed] = self.length[guessed] - self.prompt[guessed]
        self.sequences[guessed] = self.sequences[:size][self.measured].max()
        self._estimate_labels(guessed, hints.prompt_share)

    def _estimate_labels(self, guessed: Any, prompt_share: Any) -> None:
        """From the share of the text that is no prompt, corrected by what the measured rows show."""
        rough = self.length[: self.size] * (1 - prompt_share if prompt_share is not None else 1)
        known = np.flatnonzero(self.measured & self.usable & (rough > 0))
        factor = np.median(self.labels[known] / rough[known]) if len(known) else 1
        self.labels[guessed] = np.round(rough[guessed] * factor)

    def measure(self, indices: Iterable[int], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        for index in map(int, indices):
            if time.monotonic() > deadline:
                return
            if index == self.size or self.measured[index]:
                continue
            self._progress(f"measuring rows ({self.size:,} in all)")
            shape = self._source.measure(index)
            self.measured[index], self.usable[index] = True, shape is not None
            self.images.pop(index, None)
            if shape is not None:
                for name in ("length", "prompt", "supervised", "sequences", "labels"):
                    getattr(self, name)[index] = getattr(shape, name)
                self.clips[index] = shape.clips
                self._set_images(index, list(shape.images))

    def _set_images(self, index: int, areas: list[int]) -> None:
        self.pixels[index] = sum(areas)
        if areas:
            self.images[index] = areas

    def _estimate(self, hints: Any, min_length: int, max_length: int | None) -> None:
        stored = np.array([sum(areas) for areas in hints.images])
        columns = [stored, *hints.features.T]
        spread = np.linspace(0, self.size - 1, _CALIBRATION_ROWS // 4).astype(int)
        self.measure(index for column in columns if column.any() for index in np.argsort(column, kind="stable")[spread])
        self.measure(np.linspace(0, self.size - 1, _CALIBRATION_ROWS).astype(int), _ESTIMATE_SECONDS)
        is_sized = np.array([all(areas) for areas in hints.images])
        for _ in range(2):  # the second round corrects the first one's guess of which rows are the heaviest
            self._fit(hints)
            may_stay = self.length[: self.size] <= (max_length or np.inf) * _ESTIMATE_ERROR
            possible = np.flatnonzero(may_stay & ~(is_sized & self._surely_light(hints.features, min_length)))
            heaviest = [possible[np.argsort(-column[possible], kind="stable")] for column in (self.length, self.pixels)]
            self.measure(np.stack(heaviest, axis=1).ravel(), _ESTIMATE_SECONDS / 2)
        if hints.lengths is None and not self.measured.all():
            guessed = self.length[: self.size][~self.measured]
            self.usable[~self.measured] = guessed <= (max_length or np.inf) * _ESTIMATE_ERROR
            self.counted_above = int(min(guessed.max(), max_length or np.inf) * _ESTIMATE_ERROR)

    def _surely_light(self, features: Any, min_length: int) -> Any:
        """Rows that no `max_length` can cut and that are not the heaviest, even if each byte of text is a token."""
        known = np.flatnonzero(self.measured & self.usable)
        text_bytes, _, clips, _ = features.T
        length = self.length[: self.size] * _ESTIMATE_ERROR + text_bytes
        pixels = self.pixels[: self.size] * _ESTIMATE_ERROR
        is_short = length < min(min_length, self.length[known].max(initial=0))
        return (clips == 0) & is_short & (pixels <= self.pixels[known].max(initial=0))

    def _fit(self, hints: Any) -> None:
        known, unknown = np.flatnonzero(self.measured & self.usable), np.flatnonzero(~self.measured)
        if not len(known) or not len(unknown):
            return
        # The processor scales an image down to its cap, which the largest measured one reveals.
        cap = max((area for index in known for area in self.images.get(index, ())), default=0)
        clip = next((clips[0] for clips in self.clips.values() if clips), None)
        capped = [[min(area, cap) for area in areas] for areas in hints.images]
        features = np.column_stack([np.ones(self.size), hints.features, [sum(areas) for areas in capped]])
        features /= np.maximum(features.max(axis=0), 1)
        targets = np.column_stack([self.length[known], self.pixels[known]])
        lengths, pixels = np.maximum(features[unknown] @ np.linalg.lstsq(features[known], targets, rcond=None)[0], 0).T
        self.length[unknown] = np.maximum(lengths, 1) if hints.lengths is None else hints.lengths[unknown]
        for index, total in zip(unknown.tolist(), pixels.tolist()):
            has_clips = hints.features[index][2] > 0 and cap
            frames = [cap] * round(total / cap) if has_clips else [area or cap for area in capped[index]]
            self._set_images(index, frames if cap else [])
            if has_clips and clip and frames:
                self.clips[index] = ((len(frames) * clip[0] // clip[1], len(frames)),)

    def row(self, index: int, **more: Any) -> Row:
        sizes = (int(column[index]) for column in (self.length, self.prompt, self.supervised, self.sequences))
        length, prompt, supervised, sequences = sizes
        images, clips = tuple(self.images.get(index, ())), self.clips.get(index, ())
        return Row(int(index), length, prompt, supervised, sequences, images, clips=clips, **more)

    def representatives(self) -> tuple[Row, ...]:
        """One row for each shape, longest first. Among the short ones, the longest of similar shapes stands for all."""
        indices = np.flatnonzero(self.usable)
        indices = indices[np.lexsort((self.prompt[indices], -self.pixels[indices], -self.length[indices]))]
        lengths, pixels = self.length[indices], self.pixels[indices]
        is_long = np.cumsum(np.r_[True, (np.diff(lengths) != 0) | (np.diff(pixels) != 0)]) <= _EXACT_GROUPS
        length_key = np.where(is_long, lengths, -np.ceil(np.log(np.maximum(lengths, 1)) * 200).astype(np.int64))
        pixel_key = np.where(is_long, pixels, np.ceil(np.log1p(pixels) * 4).astype(np.int64))
        keys = length_key * (1 << 36) + pixel_key
        _, first, group, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        groups = sorted(zip(first, counts.tolist(), np.bincount(group, self.labels[indices]).astype(int).tolist()))
        return tuple(
            self.row(
                indices[at], count=count, labels=labels, text=self._source.text(int(indices[at])) if place < 10 else ""
            )
            for place, (at, count, labels) in enumerate(groups)
        )

    def image_areas(self) -> dict[int, int]:
        """Rounded up to four digits, which bounds their number."""
        areas = Counter(area for index, areas in self.images.items() if self.usable[index] for area in areas)
        rounded: Counter[int] = Counter()
        for area, count in areas.items():
            unit = 10 ** max(0, len(str(area)) - 4) if len(areas) > _EXACT_GROUPS else 1
            rounded[-(-area // unit) * unit] += count
        return dict(rounded)
