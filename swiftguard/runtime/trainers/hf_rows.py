"""The rows of a data set, as any transformers.Trainer holds them."""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from .. import ranks
from ..collating import collated
from ..shapes import is_encoded, is_stream, shape_of
from ..shared.protocol import Row

_STREAM_ROWS = 2000
_STREAM_SECONDS = 15


class BrokenData(Exception):
    """The user's data set or collator failed, as it would in the real run. The cause is theirs to see."""


@contextlib.contextmanager
def users_data() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise BrokenData from error


class Hints(NamedTuple):
    """What is known of every row without encoding it. Each array has an entry for each row."""

    lengths: Any = None  # exact, if known
    prompt_share: Any = None
    features: Any = None  # else, to estimate from: bytes of text, images, clips, bytes of clips
    images: list[list[int]] | None = None  # the pixels of each image, as stored
    complete: bool = True


def _sample_of(stream: Any) -> list[Any]:
    """As many rows on every rank, since the planner names them by number."""
    rows, deadline = [], None
    with users_data():
        for row in itertools.islice(stream, _STREAM_ROWS):
            rows.append(row)
            deadline = deadline or time.monotonic() + _STREAM_SECONDS  # the first row may wait for a shuffle buffer
            if time.monotonic() > deadline:
                break
    return rows[: min(ranks.from_all(len(rows)))]


class Source:
    """The rows of one data set."""

    substitutes = False

    def __init__(self, loader: Any, patch: int, frames: Callable[[], int]) -> None:
        loader = getattr(loader, "base_dataloader", loader)
        self.dataset = loader.dataset
        self.collator = loader.collate_fn
        self.patch, self._frames = patch, frames
        self.is_stream = is_stream(self.dataset)
        if self.is_stream:
            self.dataset = _sample_of(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def item(self, index: int) -> Any:
        with users_data():
            return self.dataset[index]

    def collate(self, items: list[Any]) -> Any:
        return collated(self.collator, items)

    def shape(self, index: int, item: Any) -> Row:
        if not is_encoded(item):  # the collator tokenises
            with users_data():
                item = self.collate([item])
        return shape_of(index, item, self.patch)

    def measure(self, index: int) -> Row | None:
        """None for a row that the run will replace with another."""
        return self.shape(index, self.item(index))

    def text(self, index: int) -> str:
        return ""

    def hints(self, progress: Callable[[str], None]) -> Hints:
        columns = getattr(self.dataset, "column_names", None) or []
        plain = "input_ids" in columns and not any("pixel" in name or "image" in name for name in columns)
        if not plain or self.dataset.format["type"] == "custom":
            return Hints()
        import pyarrow.compute  # type: ignore[import-not-found,unused-ignore]

        tables = self.dataset.select_columns(["input_ids"]).with_format("arrow").iter(batch_size=10_000)
        lengths = [pyarrow.compute.list_value_length(table["input_ids"]).fill_null(0).to_numpy() for table in tables]
        return Hints(np.concatenate(lengths))
