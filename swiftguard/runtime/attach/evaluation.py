"""The guard around `prediction_step`. It serves evaluations that keep only the loss."""

from __future__ import annotations

from typing import Any, Callable

from ..plan.switches import Switches
from ..protocol import Tally
from ..redo import oom
from ..redo.snapshot import Snapshot
from ..step.pieces import Origins, TypedBatch, on_the_device, weights
from ..step.splitter import Part, Splitter
from ..trainers.hf import TrainerAdapter
from .reporter import Reporter


class EvaluationGuard:
    def __init__(
        self, adapter: TrainerAdapter, weighting: str | None, origins: Origins, reporter: Reporter, switches: Switches
    ) -> None:
        self._adapter, self._trainer, self._origins, self._reporter = adapter, adapter.trainer, origins, reporter
        self._splitter, self._switches = Splitter(adapter, weighting, None), switches

    def step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        batch, start = TypedBatch(inputs, self._origins.of_the_latest()), None
        parts = [Part.whole(batch)]
        with self._reporter.own_work():
            if self._reporter.is_sound and (args[0] if args else kwargs.get("prediction_loss_only")):
                start = Snapshot(self._adapter.metrics(), depth=3)
                self._splitter.recover()
                parts = self._splitter.parts(batch)
        with self._adapter.counting_once(batch.inputs) as counts:
            while True:
                losses = []
                try:
                    for part in parts:
                        result = original(model, on_the_device(self._trainer, part.piece.inputs), *args, **kwargs)
                        losses.append(result[0])
                    break
                except Exception as error:
                    is_oom = oom.is_oom(error, self._trainer.args.device)
                    parts = self._rescue(error, start, part) if start and is_oom else []
                    if not parts:
                        raise
        if not parts[0].rows or result[0] is None:
            return result
        return self._loss(parts, losses, is_counted=any(count is not None for count in counts)), *result[1:]

    def _rescue(self, error: Exception, start: Snapshot, failed: Part) -> list[Part]:
        with self._reporter.own_work():
            text = oom.described(error)
            oom.release()
            start.restore()
            if self._splitter.shrink(failed):
                parts = self._splitter.parts(failed.batch)
                self._reporter.rescued(text, failed.size, f"in {len(parts)} pieces", evaluation=True)
                return parts
            if remedy := self._switches.turn_the_next(failed.piece.inputs, evaluation=True):
                self._reporter.rescued(text, failed.size, *remedy, evaluation=True)
                return self._splitter.parts(failed.batch)
        return []

    def _loss(self, parts: list[Part], losses: list[Any], *, is_counted: bool) -> Any:
        factors = [part.piece.weight for part in parts]
        if self._splitter.weighting == "scaled" and not is_counted:  # with no count to divide by, it is a mean
            shares = weights("tokens", [part.piece.inputs for part in parts], [len(part.rows) for part in parts])
            factors = [factor * share for factor, share in zip(factors, shares)]
            factors = [factor / sum(factors) for factor in factors]
        with self._reporter.own_work():
            self._splitter.note_a_pass(parts)
            self._reporter.count(Tally(eval_rows=self._splitter.proven_rows))
        return sum(loss * factor for loss, factor in zip(losses, factors))
