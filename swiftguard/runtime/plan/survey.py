"""The worst batches: the seeded sampler is replayed, and the heaviest batches that the run will meet are kept."""

from __future__ import annotations

import itertools
import math
import time
from typing import Any, Callable, Iterator

import numpy as np

from ..offload import streamers
from ..shared.cost import divisors, eval_sizes, positions
from ..shared.protocol import Batch, Parts, Rehearse, Split, Survey
from ..step.chunked_loss import head_of
from ..trainers.hf import TrainerAdapter
from ..trainers.hf_rows import Source
from ..weights import size_of, trained_weights
from .row_shapes import RowShapes

_MOST_REPLAYED = 20_000_000  # rows; beyond that, the planner builds an upper bound
_CONFIRM_SECONDS = 3  # for measuring the rows of shortlisted batches, for each batch size
_LARGE_GRADIENTS = 128 << 20
_ORDINARY_ROWS = 256


class Surveyor:
    def __init__(self, adapter: TrainerAdapter, config: Rehearse, progress: Callable[[str], None]) -> None:
        self._adapter = adapter
        self._trainer = trainer = adapter.trainer
        self._config = config
        self._progress = progress
        self._padded, self._logits = adapter.is_padded(), adapter.logits()
        self._rows_per_step = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
        self._frees_gradients = frees_gradients(adapter)
        self._loader = trainer.get_train_dataloader()
        self.train = adapter.rows(self._loader)
        # accelerate deals whole batches to the ranks in turn, so at another size a rank gets other rows.
        self._is_dealt = hasattr(getattr(self._loader, "batch_sampler", None), "split_batches")
        self.eval: Source | None = None
        datasets, args = trainer.eval_dataset, trainer.args
        self._eval_is_partial = isinstance(datasets, dict) and len(datasets) > 1
        strategy = getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", "no")
        evaluates = config.evaluates or strategy != "no" or getattr(args, "eval_on_start", False)
        if datasets is not None and evaluates and not getattr(args, "predict_with_generate", False):
            first = next(iter(datasets.values())) if isinstance(datasets, dict) else None
            self.eval = adapter.rows(trainer.get_eval_dataloader(first))

    def survey(self) -> Survey:
        began, typed = time.monotonic(), self._trainer.args.per_device_eval_batch_size
        head = head_of(self._trainer.model)
        return Survey(
            self._split(self.train, self._sizes(), self._replay),
            self._split(self.eval, eval_sizes(typed), lambda: [np.arange(len(self.eval or ()))]) if self.eval else None,
            Parts(),
            self._padded,
            self._logits,
            self.train.substitutes,
            self._adapter.pixels_per_token(),
            time.monotonic() - began,
            self._adapter.has_eager_attention(),
            steps=self._steps(),
            vocabulary=getattr(head, "out_features", 0),
            hidden_size=getattr(head, "in_features", 0),
            resident_sizes=streamers.resident_sizes(),
        )

    def _sizes(self) -> list[int]:
        """The micro-batches whose rows the typed order shows. For any other, the planner builds an upper bound."""
        return divisors(self._trainer.args.per_device_train_batch_size if self._is_dealt else self._rows_per_step)

    def _split(self, source: Source, sizes: list[int], order: Callable[[], Any]) -> Split:
        if not len(source):
            raise NotImplementedError("the data set is empty")
        shapes = RowShapes(source, self._progress, self._config.min_length, self._config.max_length)
        if not shapes.usable.any():
            source.item(0)  # raises the trainer's own error, if it has one
            raise NotImplementedError("no row could be encoded")
        usable = np.flatnonzero(shapes.usable)
        epochs = None if source.is_stream or len(usable) < shapes.size else order()
        worst = {size: self._worst(source, shapes, epochs, size) for size in sizes if epochs}
        if not shapes.usable.all():  # any row may stand in for a bad one, so the order says nothing
            worst = {}
        sample = epochs[0] if worst and epochs else np.random.RandomState(0).permutation(np.flatnonzero(shapes.usable))
        ordinary = tuple(map(shapes.row, sample[:_ORDINARY_ROWS])) if source is self.train else ()
        sampled = bool(shapes.sampled) or (source is self.eval and self._eval_is_partial)
        rows, areas, is_estimated = shapes.representatives(), shapes.image_areas(), not shapes.measured.all()
        return Split(shapes.size, worst, rows, ordinary, areas, sampled, shapes.counted_above, is_estimated)

    def _worst(self, source: Source, shapes: RowShapes, epochs: list[Any], size: int) -> tuple[Batch, ...]:
        self._progress(f"finding the worst batches of {size}")
        filled = [
            np.pad(rows, (0, -len(rows) % size), constant_values=shapes.size).reshape(-1, size) for rows in epochs
        ]
        batches = np.concatenate(filled)
        opens = np.concatenate([self._opens_step(source, len(epoch), size) for epoch in filled])
        return self._heaviest(shapes, batches[~opens], False) + self._heaviest(shapes, batches[opens], True)

    def _opens_step(self, source: Source, count: int, size: int) -> Any:
        """Which of an epoch's batches need less than the others, since they meet no gradients."""
        slots = self._rows_per_step // size
        is_known = source is self.train and (
            not self._is_dealt or size == self._trainer.args.per_device_train_batch_size
        )
        is_lighter = is_known and self._frees_gradients and slots > 1 and count > 1
        return np.arange(count) % slots == 0 if is_lighter else np.zeros(count, dtype=bool)

    def _heaviest(self, shapes: RowShapes, batches: Any, opens_step: bool) -> tuple[Batch, ...]:
        if not len(batches):
            return ()
        shortlist = batches[
            np.unique(np.concatenate([np.argsort(-score)[:3] for score in self._scores(shapes, batches)]))
        ]
        shapes.measure(shortlist.ravel(), _CONFIRM_SECONDS)
        chosen = shortlist[np.unique([np.argmax(score) for score in self._scores(shapes, shortlist)])]
        return tuple(tuple(shapes.row(n, opens_step=opens_step) for n in batch if n < shapes.size) for batch in chosen)

    def _scores(self, shapes: RowShapes, batches: Any) -> list[Any]:
        """The ways in which a batch can be the heaviest, each with the others as its tie-break."""
        longest, sequences = shapes.length[batches].max(axis=1), shapes.sequences[batches].sum(axis=1)
        sums = (
            (column[batches] * shapes.sequences[batches]).sum(axis=1) for column in (shapes.length, shapes.supervised)
        )
        length, supervised = sums
        least_prompt = shapes.prompt[batches].min(axis=1)
        tokens, logits = positions(self._padded, self._logits, sequences, longest, length, supervised, least_prompt)
        measures = [tokens, shapes.pixels[batches].sum(axis=1), *[logits] * (self._logits != "all")]
        if not self._padded:
            measures.append(longest)
        shares = [measure / measure.max() for measure in measures if measure.any()]
        return [sum(shares), *(share + 1e-6 * sum(shares) for share in shares)]

    def _steps(self) -> int:
        """Of the real run. 0 if it is unknown."""
        args = self._trainer.args
        if steps := self._config.steps(args.max_steps):
            return steps
        batches = 0 if self.train.is_stream else len(self._loader)
        return math.ceil(float(args.num_train_epochs) * math.ceil(batches / int(args.gradient_accumulation_steps)))

    def _replay(self) -> list[Any] | None:
        """The row numbers on this rank, for each epoch. None if their order cannot be known."""
        loader = self._loader
        args = self._trainer.args
        steps = self._steps()
        if getattr(loader, "batch_sampler", None) is None or not 0 < steps * self._rows_per_step <= _MOST_REPLAYED:
            return None
        first, again = (list(itertools.islice(_epoch(loader, 0), 64)) for _ in range(2))
        size = min(args.per_device_train_batch_size, len(self.train))
        if not first or first != again or len(first[0]) != size or not isinstance(first[0][0], int):
            return None
        # Older versions of transformers leave an epoch's last, incomplete step uncounted, and so run more epochs.
        slots = args.gradient_accumulation_steps
        full_steps = max(1, len(loader) // slots) if self._config.max_steps else math.ceil(len(loader) / slots)
        epochs = []
        for epoch in range(math.ceil(steps / full_steps)):
            self._progress(f"replaying epoch {epoch + 1}")
            batches = itertools.islice(_epoch(loader, epoch), (steps - epoch * full_steps) * slots)
            epochs.append(np.fromiter(itertools.chain.from_iterable(batches), dtype=np.int64))
        return epochs


def frees_gradients(adapter: TrainerAdapter) -> bool:
    """Whether much memory is free at the start of each step. Older versions do not begin a step with each epoch."""
    if adapter.is_sharded or not hasattr(adapter.trainer, "get_batch_samples"):
        return False
    return size_of(trained_weights(adapter.trainer)) > _LARGE_GRADIENTS


def _epoch(loader: Any, epoch: int) -> Iterator[list[int]]:
    for holder in (loader, getattr(loader.batch_sampler, "batch_sampler", None)):
        if holder is not None and hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
    yield from loader.batch_sampler
