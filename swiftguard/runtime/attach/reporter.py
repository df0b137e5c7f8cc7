"""What the guard tells the supervisor, its own faults included."""

from __future__ import annotations

import contextlib
import traceback
from dataclasses import replace
from typing import Any, Iterator, Mapping

from ..protocol import Fault, Rescued, Tally
from .channel import Channel


class Reporter:
    def __init__(self, channel: Channel, trainer: Any, training: int) -> None:
        self._channel, self._trainer, self._training = channel, trainer, training
        self.is_sound = True

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """After a fault in it, every batch runs as typed."""
        try:
            yield
        except Exception:
            self.fault(traceback.format_exc())

    def fault(self, text: str) -> None:
        if self.is_sound:
            self._channel.try_to_send(Fault("guard", text))
        self.is_sound = False

    def rescued(
        self, text: str, rows: int, remedy: str | None, knobs: Mapping[str, Any] | None = None, evaluation: bool = False
    ) -> None:
        step, above = self._trainer.state.global_step, getattr(vars(self._trainer).get("memory_savers"), "above", {})
        self._channel.try_to_send(Rescued(step, evaluation, text, remedy, knobs or {}, rows, self._training, above))

    def count(self, tally: Tally) -> None:
        self._channel.try_to_send(replace(tally, step=self._trainer.state.global_step, training=self._training))
