"""Running a batch in pieces that add up to its gradient.

A collated batch cannot be sliced, so its rows are fetched and collated again. A recipe may carry a copy of this file
after one of `patches.py`, so it imports nothing else of the probe, and torch only once the trainer has.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import random
import sys
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from ..patches import after_import, wrap

WEIGHTINGS = ("scaled", "tokens", "labels", "rows")
IGNORED = -100
_MOST_AHEAD = 4096  # batches that a loader may have asked its sampler for


def random_state() -> Callable[[], None]:
    """Returns what puts it back. It waits for no device."""
    import numpy
    import torch

    python, arrays, host = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def put_back() -> None:
        random.setstate(python)
        numpy.random.set_state(arrays)
        torch.set_rng_state(host)
        for card, state in enumerate(cards):
            torch.cuda.set_rng_state(state, card)

    return put_back


def collated(collate: Callable[[list[Any]], Any], rows: Sequence[Any]) -> Any:
    """Collators change the rows that they are given."""
    return collate([list(map(copy.copy, row)) if isinstance(row, list) else copy.copy(row) for row in rows])


def is_same(first: Any, second: Any) -> bool:
    """In all their tensors, wherever those are."""
    if isinstance(first, Mapping):
        return (
            isinstance(second, Mapping)
            and first.keys() == second.keys()
            and all(is_same(first[k], second[k]) for k in first)
        )
    if isinstance(first, (list, tuple)):
        return isinstance(second, (list, tuple)) and len(first) == len(second) and all(map(is_same, first, second))
    if hasattr(first, "is_floating_point"):
        return getattr(second, "shape", None) == first.shape and bool(first.cpu().equal(second.cpu().to(first.dtype)))
    return True


class Origin(NamedTuple):
    dataset: Any
    collate: Callable[[list[Any]], Any]
    indices: list[int]


class Origins:
    """Notes which rows each loader asks for. That is in this process, so nothing more has to come from the workers."""

    def __init__(self) -> None:
        self._base = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
        self._original = self._base._next_index
        self._latest: collections.deque[Origin] | None = None
        self._training: collections.deque[Origin] | None = None
        wrap(self._base, "_next_index", self._note)

    def close(self) -> None:
        self._base._next_index = self._original

    def _note(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        if getattr(iterator, "_noted_sampler", None) is not iterator._sampler_iter:  # a new epoch
            iterator._noted_sampler, iterator._noted = iterator._sampler_iter, collections.deque(maxlen=_MOST_AHEAD)
        self._latest = iterator._noted
        indices = original(iterator)
        if isinstance(indices, list) and indices and indices[0] is not None:  # a stream's rows have no numbers
            iterator._noted.append(Origin(iterator._dataset, iterator._collate_fn, indices))
        return indices

    def of_the_latest(self) -> Origin | None:
        return self._latest.popleft() if self._latest else None

    def following(self, batches: Iterator[Any], found: list[Origin | None]) -> Iterator[Any]:
        """The training's batches, while the origin of each is added to `found`."""
        self._latest = None
        for batch in batches:
            # The last batches of an epoch were asked for before an evaluation could come between.
            self._training = self._training if self._latest is None else self._latest
            found.append(self._training.popleft() if self._training else None)
            yield batch


class Piece(NamedTuple):
    inputs: Any
    weight: float = 1.0


class TypedBatch:
    def __init__(self, inputs: Any, origin: Origin | None) -> None:
        self.inputs, self.origin = copy.copy(inputs), origin  # the trainer takes keys out of its own
        self._rows: list[Any] | None = None

    def rows(self) -> list[Any]:
        """Empty unless they give this very batch again, which random or substituted ones do not."""
        if self._rows is None:
            self._rows = []
            if self.origin is not None:
                (dataset, collate, indices), put_back = self.origin, random_state()
                try:
                    fetch_all = getattr(dataset, "__getitems__", None)
                    rows = fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
                    self._rows = rows if is_same(self.inputs, collated(collate, rows)) else []
                finally:
                    put_back()
        return self._rows


def weights(weighting: str, batches: Sequence[Any], sizes: Sequence[int]) -> list[float]:
    """A loss is already `scaled` for the whole step, or a mean over next `tokens`, all `labels`, or `rows`."""
    counts = list(sizes)
    if weighting != "rows" and all("labels" in batch for batch in batches):
        labels = [batch["labels"] for batch in batches]
        shifted = [own[..., 1:] if weighting == "tokens" and own.ndim > 1 else own for own in labels]
        counts = [int((own != IGNORED).sum()) for own in shifted]
    return [float(count > 0) if weighting == "scaled" else count / (sum(counts) or 1) for count in counts]


def pieces_of(collate: Callable[[list[Any]], Any], groups: Sequence[Sequence[Any]], weighting: str) -> list[Piece]:
    batches = [collated(collate, group) for group in groups]
    pieces = list(map(Piece, batches, weights(weighting, batches, list(map(len, groups)))))
    # A piece with no label has no finite mean. Another stands in at no weight, since other ranks may count the pieces.
    stand_in = next((piece.inputs for piece in reversed(pieces) if piece.weight), None)
    return [piece if piece.weight or stand_in is None else Piece(stand_in, 0.0) for piece in pieces]


def on_the_device(trainer: Any, inputs: Any) -> Any:
    return sys.modules["accelerate.utils"].send_to_device(copy.copy(inputs), trainer.args.device)


def run_pieces(trainer: Any, step: Callable[[Any], Any], pieces: Sequence[Piece]) -> list[Any]:
    """Their weighted losses. Only the last may reduce the gradients, or make DeepSpeed apply them."""
    accelerator, losses = trainer.accelerator, []
    backward, syncs = accelerator.backward, accelerator.sync_gradients
    try:
        for number, (inputs, weight) in enumerate(pieces, start=1):
            is_last = number == len(pieces)
            accelerator.gradient_state._set_sync_gradients(syncs and is_last)
            accelerator.backward = lambda loss, *args, by=weight, **kwargs: backward(loss * by, *args, **kwargs)
            is_plain = is_last or trainer.is_deepspeed_enabled
            with contextlib.nullcontext() if is_plain else accelerator.no_sync(trainer.model_wrapped):
                losses.append(step(on_the_device(trainer, inputs)) * weight)
    finally:
        accelerator.backward = backward
        accelerator.gradient_state._set_sync_gradients(syncs)
    return losses


def split_batches(rows: int, weighting: str, *, of: int, training: int) -> None:
    """For a recipe: in that call of `Trainer.train`, a micro-batch `of` that size runs in pieces of so many `rows`."""
    calls = itertools.count(1)

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if next(calls) != training or trainer.args.per_device_train_batch_size != of:
            return original(trainer, *args, **kwargs)
        origins, found = Origins(), []  # type: ignore[var-annotated]

        def fetch(original: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
            found.clear()
            return original(origins.following(batches, found), *args, **kwargs)

        def step(original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            batch = TypedBatch(inputs, found.pop(0) if found else None)
            starts = range(0, len(batch.origin.indices) if batch.origin else 1, rows)
            pieces = [Piece(inputs, float(not start)) for start in starts]  # as many as the other ranks run
            if batch.origin and batch.rows():
                pieces = pieces_of(batch.origin.collate, [batch.rows()[n : n + rows] for n in starts], weighting)
            return sum(run_pieces(trainer, lambda piece: original(model, piece, *args, **kwargs), pieces))

        usual = trainer.get_batch_samples, trainer.training_step
        wrap(trainer, "get_batch_samples", fetch)
        wrap(trainer, "training_step", step)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            origins.close()
            trainer.get_batch_samples, trainer.training_step = usual

    def patch(module: Any) -> None:
        wrap(module.Trainer, "train", train)
        module.Trainer.splits_its_batches = True

    after_import("transformers.trainer", patch)
