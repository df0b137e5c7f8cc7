"""The worst batches: the seeded sampler is replayed, and the heaviest batches that the run will meet are kept."""

from __future__ import annotations

import itertools
import math
import time
from typing import Any, Callable, Iterator

import numpy as np

from ..shared.cost import divisors, eval_sizes, positions
from ..shared.protocol import Batch, Parts, Rehearse, Split, Survey
from ..trainers.hf import TrainerAdapter
from ..trainers.hf_rows import Source
from ..weights import size_of, trained_weights
from .row_shapes import RowShapes

_MOST_REPLAYED = 20_000_000  # rows for one batch size; beyond that, the planner builds an upper bound
_CONFIRM_SECONDS = 3  # for measuring the rows of shortlisted batches, for each batch size
_LARGE_GRADIENTS = 128 << 20
_SAMPLE_STEPS = 4
_CANDIDATE_STEPS = 500


class Surveyor:
    def __init__(self, adapter: TrainerAdapter, config: Rehearse, progress: Callable[[str], None]) -> None:
        self._adapter = adapter
        self._trainer = trainer = adapter.trainer
        self._config = config
        self._progress = progress
        self._padded, self._logits = adapter.is_padded(), adapter.logits()
        self._rows_per_step = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
        self._steps = 0
        self._frees_gradients = frees_gradients(adapter)
        self.train = adapter.rows(adapter.train_loader(trainer._train_batch_size))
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
        return Survey(
            self._split(self.train, divisors(self._rows_per_step), self._replay),
            self._split(self.eval, eval_sizes(typed), self._in_order) if self.eval else None,
            Parts(),
            self._padded,
            self._logits,
            self.train.substitutes,
            self._adapter.pixels_per_token(),
            time.monotonic() - began,
            self._adapter.has_eager_attention(),
            steps=self._steps,
            vocabulary=self._adapter.vocabulary(),
        )

    def _split(self, source: Source, sizes: list[int], order: Callable[[int], Any]) -> Split:
        if not len(source):
            raise NotImplementedError("the data set is empty")
        shapes = RowShapes(source, self._progress, self._config.min_length, self._config.max_length)
        if not shapes.usable.any():
            source.item(0)  # raises the trainer's own error, if it has one
            raise NotImplementedError("no row could be encoded")
        usable = np.flatnonzero(shapes.usable)
        worst, sample = {}, np.random.RandomState(0).permutation(usable)
        for size in sizes:
            self._progress(f"finding the worst batches of {size}")
            epochs = None if source.is_stream or len(usable) < shapes.size else order(size)
            if epochs and any(map(len, epochs)):
                batches = np.concatenate(epochs)
                opens = np.concatenate([self._opens_step(source, len(epoch), size) for epoch in epochs])
                worst[size] = self._heaviest(shapes, batches[~opens], False) + self._heaviest(
                    shapes, batches[opens], True
                )
                sample = batches.ravel() if size == 1 else sample
        if not shapes.usable.all():  # any row may stand in for a bad one, so the order says nothing
            worst = {}
        sample = sample[: self._rows_per_step * _CANDIDATE_STEPS]
        sample = sample[np.isin(sample, usable)]
        typical = _typical_steps(sample, shapes.length, self._rows_per_step) if source is self.train else ()
        sampled = bool(shapes.sampled) or (source is self.eval and self._eval_is_partial)
        rows, areas = shapes.representatives(), shapes.image_areas()
        ordinary, is_estimated = tuple(map(shapes.row, typical)), not shapes.measured.all()
        return Split(shapes.size, worst, rows, ordinary, areas, sampled, shapes.counted_above, is_estimated)

    def _opens_step(self, source: Source, count: int, size: int) -> Any:
        """Which of an epoch's batches need less than the others, since they meet no gradients."""
        slots = self._rows_per_step // size
        is_lighter = source is self.train and self._frees_gradients and slots > 1 and count > 1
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

    def _in_order(self, size: int) -> Any:
        count = len(self.eval or ())
        return [np.minimum(np.arange(-(-count // size) * size), count).reshape(-1, size)]

    def _replay(self, size: int) -> Any:
        """The row numbers of every batch on this rank, for each epoch. None if the order cannot be known."""
        trainer, rows = self._trainer, len(self.train)
        loader = self._adapter.train_loader(size)
        if getattr(loader, "batch_sampler", None) is None or not len(loader):
            return None
        first, again = (list(itertools.islice(_epoch(loader, 0), 64)) for _ in range(2))
        if first != again or len(first[0]) != min(size, rows) or not isinstance(first[0][0], int):
            return None
        steps_an_epoch = math.ceil(len(loader) * size / self._rows_per_step)
        steps = self._config.max_steps or math.ceil(trainer.args.num_train_epochs * steps_an_epoch)
        if trainer.args.max_steps not in (-1, self._config.trial_steps):  # the script has the last word
            steps = trainer.args.max_steps
        self._steps = steps
        if steps * self._rows_per_step > _MOST_REPLAYED:
            return None
        padding, epochs = [rows] * size, []
        # Older versions of transformers leave an epoch's last, incomplete step uncounted, and so run more epochs.
        full_steps = max(1, len(loader) * size // self._rows_per_step) if self._config.max_steps else steps_an_epoch
        for epoch in range(math.ceil(steps / full_steps)):
            self._progress(f"replaying epoch {epoch + 1} at batch {size}")
            remaining = (steps - epoch * full_steps) * self._rows_per_step // size
            batches = itertools.islice(_epoch(loader, epoch), remaining)
            padded = (batch if len(batch) == size else (batch + padding)[:size] for batch in batches)
            epochs.append(np.fromiter(itertools.chain.from_iterable(padded), dtype=np.int64).reshape(-1, size))
        return epochs


def frees_gradients(adapter: TrainerAdapter) -> bool:
    """Whether much memory is free at the start of each step. Older versions do not begin a step with each epoch."""
    if adapter.is_sharded or not hasattr(adapter.trainer, "get_batch_samples"):
        return False
    return size_of(trained_weights(adapter.trainer)) > _LARGE_GRADIENTS


def _typical_steps(order: Any, lengths: Any, rows_per_step: int) -> Any:
    """The rows of a few steps that together have the run's mean tokens, padding included, at every micro-batch."""
    steps = order[: len(order) // rows_per_step * rows_per_step].reshape(-1, rows_per_step)
    if len(steps) <= _SAMPLE_STEPS:
        return order
    tokens = np.column_stack(
        [lengths[steps].reshape(len(steps), -1, size).max(axis=2).sum(axis=1) for size in divisors(rows_per_step)]
    )
    excess = tokens / np.maximum(tokens.mean(axis=0), 1) - 1
    warm_up, *timed = np.argsort(np.abs(excess).max(axis=1), kind="stable")[:_SAMPLE_STEPS]
    for slot in [*range(len(timed))] * 3:  # each in turn gives way to the step that best offsets the others
        others = timed[:slot] + timed[slot + 1 :]
        distance = np.abs(excess + excess[others].sum(axis=0)).max(axis=1)
        distance[others] = np.inf
        timed[slot] = np.argmin(distance)
    return steps[[warm_up, *timed]].ravel()


def _epoch(loader: Any, epoch: int) -> Iterator[list[int]]:
    for holder in (loader, getattr(loader.batch_sampler, "batch_sampler", None)):
        if holder is not None and hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
    yield from loader.batch_sampler
