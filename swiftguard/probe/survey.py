"""The worst batches: the seeded sampler is replayed, and the heaviest batches that the run will meet are kept."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterator

import numpy as np

from .table import RowShapes
from .trainer import Source, TrainerAdapter

_MOST_REPLAYED = 20_000_000  # rows for one batch size; beyond that, the planner builds an upper bound
_CONFIRM_SECONDS = 3  # for measuring the rows of shortlisted batches, for each batch size
_LARGE_GRADIENTS = 128 << 20
_SAMPLE_WINDOWS = 4
_CANDIDATE_WINDOWS = 500


class Surveyor:
    def __init__(self, driver: TrainerAdapter, config: dict[str, Any], progress: Callable[[str], None]) -> None:
        self._driver = driver
        self._trainer = trainer = driver.trainer
        self._config = config
        self._progress = progress
        self._padded, self._logits = driver.is_padded(), driver.logits()
        self._window = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
        self._frees_gradients = _frees_gradients(trainer)
        self.train = driver.source(trainer.get_train_dataloader())
        self.eval: Source | None = None
        datasets = trainer.eval_dataset
        self._eval_is_partial = isinstance(datasets, dict) and len(datasets) > 1
        if datasets is not None and config["evaluates"] and driver.can_rehearse_evaluation():
            self.eval = driver.source(
                trainer.get_eval_dataloader(next(iter(datasets.values())) if isinstance(datasets, dict) else None)
            )

    def survey(self) -> dict[str, Any]:
        typed = self._trainer.args.per_device_eval_batch_size
        eval_sizes = {*_divisors(typed), *(typed >> shift for shift in range(typed.bit_length()))}
        config = getattr(self._trainer.model, "config", None)
        report = {
            "train": self._split(self.train, _divisors(self._window), self._replay),
            "eval": self._split(self.eval, sorted(eval_sizes), self._in_order) if self.eval else None,
            "padded": self._padded,
            "logits": self._logits,
            "substitutes": self.train.substitutes,
            "eager_attention": getattr(config, "_attn_implementation", None) == "eager",
            "pixels_per_token": self._driver.pixels_per_token(),
        }
        if self._eval_is_partial and isinstance(report["eval"], dict):
            report["eval"]["sampled"] = True
        return report

    def _split(self, source: Source, sizes: list[int], order: Callable[[int], Any]) -> dict[str, Any]:
        if not len(source):
            raise NotImplementedError("the data set is empty")
        table = RowShapes(source, self._progress, self._config["min_length"], self._config["max_length"])
        if not table.usable.any():
            source.item(0)  # raises the trainer's own error, if it has one
            raise NotImplementedError("no row could be encoded")
        usable = np.flatnonzero(table.usable)
        worst, sample = {}, np.random.RandomState(0).permutation(usable)
        for size in sizes:
            self._progress(f"finding the worst batches of {size}")
            epochs = None if source.is_stream or len(usable) < table.size else order(size)
            if epochs and any(map(len, epochs)):
                batches = np.concatenate(epochs)
                opens = np.concatenate([self._opens_step(source, len(epoch), size) for epoch in epochs])
                worst[size] = self._heaviest(table, batches[~opens], False) + self._heaviest(
                    table, batches[opens], True
                )
                sample = batches.ravel() if size == sizes[0] else sample
        if not table.usable.all():  # any row may stand in for a bad one, so the order says nothing
            worst = {}
        sample = sample[: self._window * _CANDIDATE_WINDOWS]
        sample = sample[np.isin(sample, usable)]
        typical = _typical_windows(sample, table.length, self._window) if source is self.train else ()
        return {
            "size": table.size,
            "worst": worst,
            "rows": table.representatives(),
            "sample": [table.row(int(index)) for index in typical],
            "image_areas": table.image_areas(),
            "sampled": bool(table.sampled),
            "counted_above": table.counted_above,
        }

    def _opens_step(self, source: Source, count: int, size: int) -> Any:
        """Which of an epoch's batches need less than the others, since they meet no gradients."""
        slots = self._window // size
        is_lighter = source is self.train and self._frees_gradients and slots > 1 and count > 1
        return np.arange(count) % slots == 0 if is_lighter else np.zeros(count, dtype=bool)

    def _heaviest(self, table: RowShapes, batches: Any, opens_step: bool) -> list[list[dict[str, Any]]]:
        if not len(batches):
            return []
        shortlist = batches[
            np.unique(np.concatenate([np.argsort(-score)[:3] for score in self._scores(table, batches)]))
        ]
        table.measure(shortlist.ravel(), _CONFIRM_SECONDS)
        chosen = shortlist[np.unique([np.argmax(score) for score in self._scores(table, shortlist)])]
        rows = [[table.row(int(index)) for index in batch if index < table.size] for batch in chosen]
        return [[{**row, "opens_step": opens_step} for row in batch] for batch in rows]

    def _scores(self, table: RowShapes, batches: Any) -> list[Any]:
        """The ways in which a batch can be the heaviest, each with the others as its tie-break."""
        longest, sequences = table.length[batches].max(axis=1), table.sequences[batches].sum(axis=1)
        tokens = sequences * longest if self._padded else (table.length[batches] * table.sequences[batches]).sum(axis=1)
        measures = [tokens, table.pixels[batches].sum(axis=1)]
        if self._logits == "supervised" and (not self._padded or sequences.max() == 1):
            measures.append((table.supervised[batches] * table.sequences[batches]).sum(axis=1))
        elif self._logits != "all":
            measures.append(sequences * (longest - table.prompt[batches].min(axis=1)))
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
        usual = trainer._train_batch_size
        trainer._train_batch_size = size
        try:
            loader = trainer.get_train_dataloader()
        finally:
            trainer._train_batch_size = usual
        if getattr(loader, "batch_sampler", None) is None or not len(loader):
            return None
        first, again = (list(itertools.islice(_epoch(loader, 0), 64)) for _ in range(2))
        if first != again or len(first[0]) != min(size, rows) or not isinstance(first[0][0], int):
            return None
        steps_an_epoch = math.ceil(len(loader) * size / self._window)
        steps = self._config["max_steps"] or math.ceil(trainer.args.num_train_epochs * steps_an_epoch)
        if trainer.args.max_steps not in (-1, self._config["trial_steps"]):  # the script has the last word
            steps = trainer.args.max_steps
        if steps * self._window > _MOST_REPLAYED:
            return None
        padding, epochs = [rows] * size, []
        # Older versions of transformers leave an epoch's last, incomplete window uncounted, and so run more epochs.
        full_steps = max(1, len(loader) * size // self._window) if self._config["max_steps"] else steps_an_epoch
        for epoch in range(math.ceil(steps / full_steps)):
            self._progress(f"replaying epoch {epoch + 1} at batch {size}")
            remaining = (steps - epoch * full_steps) * self._window // size
            batches = itertools.islice(_epoch(loader, epoch), remaining)
            padded = (batch if len(batch) == size else (batch + padding)[:size] for batch in batches)
            epochs.append(np.fromiter(itertools.chain.from_iterable(padded), dtype=np.int64).reshape(-1, size))
        return epochs


def _frees_gradients(trainer: Any) -> bool:
    """Whether much memory is free at the start of each step. Older versions do not begin a step with each epoch."""
    if trainer.is_deepspeed_enabled or getattr(trainer, "is_fsdp_enabled", False):
        return False
    trained = (weight.numel() * weight.element_size() for weight in trainer.model.parameters() if weight.requires_grad)
    return hasattr(trainer, "get_batch_samples") and sum(trained) > _LARGE_GRADIENTS


def _typical_windows(order: Any, lengths: Any, window: int) -> Any:
    """The rows of a few windows that together have the run's mean tokens, padding included, at every micro-batch."""
    windows = order[: len(order) // window * window].reshape(-1, window)
    if len(windows) <= _SAMPLE_WINDOWS:
        return order
    tokens = np.column_stack(
        [lengths[windows].reshape(len(windows), -1, size).max(axis=2).sum(axis=1) for size in _divisors(window)]
    )
    excess = tokens / np.maximum(tokens.mean(axis=0), 1) - 1
    warm_up, *timed = np.argsort(np.abs(excess).max(axis=1), kind="stable")[:_SAMPLE_WINDOWS]
    for slot in [*range(len(timed))] * 3:  # each in turn gives way to the window that best offsets the others
        others = timed[:slot] + timed[slot + 1 :]
        distance = np.abs(excess + excess[others].sum(axis=0)).max(axis=1)
        distance[others] = np.inf
        timed[slot] = np.argmin(distance)
    return windows[[warm_up, *timed]].ravel()


def _epoch(loader: Any, epoch: int) -> Iterator[list[int]]:
    for holder in (loader, getattr(loader.batch_sampler, "batch_sampler", None)):
        if holder is not None and hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
    yield from loader.batch_sampler


def _divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]
