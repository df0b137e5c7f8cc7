"""Timing steps for `--fastest`: as fixed batches, or with their rows regrouped as the guard would do it."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable, Sequence

from ..shared.cost import cost_of
from ..shared.plan import Budget, Plan
from ..shared.protocol import Batch as Rows
from ..shared.protocol import Row
from ..step.allowance import Allowance
from ..step.batches import Batch
from ..step.pieces import Cut
from ..step.run import Stepper
from ..step.splitter import Splitter
from ..trainers.hf_rows import Source
from .meters import Meter
from .steps import StepRunner

_NEVER_SPLIT = 1 << 20  # tokens
_REPEATS = 3  # of the short piece, whose time is the noisier


class Timer:
    def __init__(self, stepper: Stepper, meter: Meter, runner: StepRunner, source: Source) -> None:
        self._adapter = stepper.adapter
        self._reach = stepper.reach
        self._splitter = Splitter(stepper.adapter)
        self._meter = meter
        self._runner = runner
        self._source = source

    def step(self, rows: Sequence[Rows], budget: Budget | None) -> float:
        """Collating the rows again is part of what regrouping costs."""
        batches = list(map(self._batch, rows))
        plan = replace(self._runner.plan, weighting="scaled", budget=budget)

        def step() -> None:
            regrouped = self._splitter.regrouped(batches, plan) if budget else None
            self._runner.step([batch.inputs for batch in batches], regrouped=regrouped)

        return self._seconds(step)

    def overhead(self, rows: Sequence[Row], budget: Budget) -> int:
        """What one more piece costs, in tokens. From the times of a short piece and of a large one."""
        collation = self._splitter.collation
        by_index = {row.index: row for row in rows}
        groups = [map(by_index.__getitem__, own) for own in Allowance(Plan(budget=budget), collation).groups(rows)]
        small = (min(rows, key=lambda row: row.length),)
        large = max(map(tuple, groups), key=lambda group: cost_of(group, collation).tokens)
        least, most = (cost_of(group, collation).tokens for group in (small, large))
        short, long = min(self._piece(small) for _ in range(_REPEATS)), self._piece(large)
        self._adapter.trainer.model.zero_grad()
        if most <= least or long <= short:
            return _NEVER_SPLIT
        return max(1, round(short * (most - least) / (long - short) - least))

    def _batch(self, rows: Rows) -> Batch:
        return Batch.of([self._source.item(row.index) for row in rows], self._source.collator, self._reach)

    def _piece(self, rows: Rows) -> float:
        batch = self._batch(rows)
        _, call = self._adapter.fetch([batch.inputs])
        return self._seconds(lambda: self._runner.run(Cut.whole(batch), call, is_last=False))

    def _seconds(self, work: Callable[[], object]) -> float:
        self._meter.synchronize()
        began = time.perf_counter()
        work()
        self._meter.synchronize()
        return time.perf_counter() - began
