"""The data as given settings would see it: its worst batches, how heavy they are, and what it loses."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from .cost import cost_of, cut, scaled, thinned
from .knobs import Settings
from .protocol import Batch, Row, Split, Survey
from .search import DataLoss, MeasureRequest

_EXAMPLES = 10
_END_OF_A_ROW = 2  # tokens that a template may add after the last label


class DataView:
    def __init__(self, settings: Settings, launch: Settings, survey: Survey, truncation: str) -> None:
        self.settings = settings
        self.launch = launch
        self.survey = survey
        self.splits = list(filter(None, (survey.train, survey.eval)))
        self._truncation = truncation
        self._keep_head = truncation in ("right", "split")
        self._pixels = settings.max_pixels if settings.max_pixels != launch.max_pixels else None
        self._frames = settings.max_frames if settings.max_frames != launch.max_frames else None
        self._length = settings.max_length if settings.max_length != launch.max_length else None

    @property
    def _is_limited(self) -> bool:
        return any((self._length, self._pixels, self._frames))

    def split(self, evaluation: bool) -> Split | None:
        return self.survey.eval if evaluation else self.survey.train

    def size(self, evaluation: bool) -> int:
        return self.settings.eval_batch_size if evaluation else self.settings.batch_size

    def batches(self, evaluation: bool) -> tuple[Batch, ...]:
        if surveyed := self.surveyed_batches(evaluation):
            return _undominated(list(surveyed), self.survey)
        # Dropping a row reshuffles the rest, and a cap changes which batches are the heaviest.
        rows = self.rows(evaluation)
        return _upper_bound(rows, self.size(evaluation), self.survey) if rows else ()

    def surveyed_batches(self, evaluation: bool) -> tuple[Batch, ...]:
        """The heaviest that each rank will meet, if the survey's order holds for these settings."""
        split = self.split(evaluation)
        return split.worst.get(self.size(evaluation), ()) if split and not self._is_limited else ()

    def rows(self, evaluation: bool) -> list[Row]:
        split = self.split(evaluation)
        return self._staying(split.rows) if split else []

    def ordinary_rows(self) -> list[Row]:
        return self._staying(self.survey.train.sample) or self.rows(False)[-1:]

    def work(self, batches: tuple[Batch, ...] = (), eval_batches: tuple[Batch, ...] = ()) -> MeasureRequest:
        by_length = sorted(self.ordinary_rows(), key=lambda row: row.length)
        typical_batch = (by_length[len(by_length) // 2],) * self.settings.batch_size
        length = None if self._truncation == "delete" else self._length
        shape = length, self._keep_head, self._pixels, self._frames
        return MeasureRequest(self.launch, batches, eval_batches, typical_batch, *shape)

    def scaled_rows(self) -> list[Row]:
        return [self._scaled(row) for split in self.splits for row in split.rows]

    def loss(self) -> DataLoss:
        """Against the launch that surveyed, so the user's loss is that against the typed launch."""
        areas = [(area, count) for split in self.splits for area, count in split.image_areas.items()]
        lost = [row for row in self.scaled_rows() if row.length > (self._length or inf)]
        sampled = any(split.sampled for split in self.splits)
        uncountable = sampled or any((self._length or inf) < split.counted_above for split in self.splits)
        deleted = "substituted" if self.survey.substitutes else "dropped"
        images_scaled = sum(count for area, count in areas if area > (self._pixels or inf))
        rows = [row for split in self.splits for row in split.rows]
        clips = [(frames, row.count) for row in rows for frames, _ in row.clips]
        frames_lost = sum(max(0, frames - (self._frames or frames)) * count for frames, count in clips)
        has_turns = any(row.length - row.prompt - row.supervised > _END_OF_A_ROW for row in lost)
        cuts_turns = has_turns and self._truncation not in ("delete", "split")
        return DataLoss(
            rows=None if self._length and uncountable else sum(row.count for row in lost),
            of=None if sampled else sum(split.size for split in self.splits),
            fate={"delete": deleted, "split": "split"}.get(self._truncation, "truncated") if self._length else None,
            images_scaled=None if self._pixels and sampled else images_scaled,
            images=None if sampled else sum(count for _, count in areas),
            examples=tuple(sorted(lost, key=lambda row: -row.length)[:_EXAMPLES]),
            tokens=None if self._length and uncountable else sum(map(self._labels_lost, lost)),
            of_tokens=None if sampled else sum(row.labels for row in rows),
            tokens_are_estimated=cuts_turns or any(split.labels_are_estimated for split in self.splits),
            frames=None if self._frames and sampled else frames_lost,
            of_frames=None if sampled else sum(frames * count for frames, count in clips),
        )

    def _labels_lost(self, row: Row) -> int:
        """Of a row that is too long."""
        if self._truncation in ("delete", "split"):
            return row.labels * (self._truncation == "delete")
        # Where there are several turns, their labels are taken to be spread evenly after the first prompt.
        spread = replace(row, images=(), supervised=row.length - row.prompt)
        kept = cut(spread, self._length, keep_head=self._keep_head).supervised
        return round(row.labels * (1 - kept / max(1, spread.supervised)))

    def _scaled(self, row: Row) -> Row:
        return thinned(scaled(row, self._pixels, self.survey), self._frames, self.survey)

    def _staying(self, rows: tuple[Row, ...]) -> list[Row]:
        resized = map(self._scaled, rows)
        if self._truncation == "delete":
            return [row for row in resized if row.length <= (self._length or inf)]
        return [cut(row, self._length, keep_head=self._keep_head) for row in resized]


def _upper_bound(rows: list[Row], size: int, survey: Survey) -> tuple[Batch, ...]:
    """Batches of `size` that are at least as heavy as any that these rows can form."""

    def top(ranked: list[Row]) -> list[Row]:
        return [row for row in ranked[:size] for _ in range(min(row.count, size))][:size]

    longest = top(sorted(rows, key=lambda row: -row.length))
    batches = [longest]
    if survey.logits != "all":
        by_answer = top(sorted(rows, key=lambda row: -row.supervised))
        # One short prompt makes every row of a padded batch keep its logits.
        earliest = min(rows, key=lambda row: row.prompt)
        mixed = survey.padded and len(longest) > 1
        batches.append([longest[0], earliest, *longest[1:-1]] if mixed else by_answer)
    if any(row.images for row in rows):
        batches.append(top(sorted(rows, key=lambda row: -sum(row.images))))
    return _undominated([tuple(batch) for batch in batches], survey)


def _undominated(batches: list[Batch], survey: Survey) -> tuple[Batch, ...]:
    by_cost = {cost_of(batch, survey): batch for batch in batches}
    heaviest = [cost for cost in by_cost if not any(cost != other and cost.within(other) for other in by_cost)]
    return tuple(by_cost[cost] for cost in sorted(heaviest, key=lambda cost: -(cost.tokens + cost.logits)))
