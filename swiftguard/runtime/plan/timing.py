"""Timing steps for `--fastest`: as fixed batches, or with their rows regrouped as the guard would do it."""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

from ..cost import cost_of
from ..protocol import Batch, Budget, Row
from ..step.allowance import Allowance
from ..step.pieces import Origin, TypedBatch, on_the_device
from ..step.splitter import Collation, Splitter
from ..trainers.hf import TrainerAdapter
from ..trainers.hf_rows import Source
from .meters import Meter
from .steps import StepRunner

_NEVER_SPLIT = 1 << 20  # tokens
_REPEATS = 3  # of the short piece, whose time is the noisier


class Timer:
    def __init__(self, adapter: TrainerAdapter, meter: Meter, runner: StepRunner, source: Source) -> None:
        self._adapter, self._meter, self._runner, self._source = adapter, meter, runner, source

    def step(self, rows: Sequence[Batch], batches: list[Any], budget: Budget | None) -> float:
        """Fetching and collating the rows again is part of what regrouping costs."""
        source, trainer = self._source, self._adapter.trainer
        origins = [Origin(source.dataset, source.collator, [row.index for row in batch]) for batch in rows]

        def regroup(fetched: list[Any]) -> list[Any]:
            parts = Splitter(self._adapter, "scaled", budget).regrouped(list(map(TypedBatch, fetched, origins)))
            return [on_the_device(trainer, part.piece.inputs) for part in parts] or fetched

        return self._seconds(lambda: self._runner.step(batches, regroup=regroup if budget else None))

    def overhead(self, rows: Sequence[Row], budget: Budget) -> int:
        """What one more piece costs, in tokens. From the times of a short piece and of a large one."""
        collation = Collation.of(self._adapter)
        groups = Allowance(budget, collation, self._adapter.trainer.args.device).groups(rows)
        small = (min(rows, key=lambda row: row.length),)
        large = max(map(tuple, groups), key=lambda group: cost_of(group, collation).tokens)
        least, most = (cost_of(group, collation).tokens for group in (small, large))
        short, long = min(self._piece(small) for _ in range(_REPEATS)), self._piece(large)
        self._adapter.trainer.model.zero_grad()
        if most <= least or long <= short:
            return _NEVER_SPLIT
        return max(1, round(short * (most - least) / (long - short) - least))

    def _piece(self, rows: Batch) -> float:
        (batch,), counts = self._adapter.fetch([self._source.collate([self._source.item(row.index) for row in rows])])
        return self._seconds(lambda: self._adapter.step(batch, counts, is_last=False))

    def _seconds(self, work: Callable[[], object]) -> float:
        self._meter.synchronize()
        began = time.perf_counter()
        work()
        self._meter.synchronize()
        return time.perf_counter() - began
