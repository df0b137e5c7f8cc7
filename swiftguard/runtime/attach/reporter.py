"""What the guard tells the supervisor, its own faults included."""

from __future__ import annotations

import contextlib
import logging
import traceback
from dataclasses import replace
from typing import Any, Iterator, Mapping, Protocol

from ..shared.plan import Plan
from ..shared.protocol import Check, Fault, Message, Pace, Refused, Rescued, SavedStep, Tally, Unguarded


class Listener(Protocol):
    def try_to_send(self, message: Message) -> None: ...

    def progress(self, text: str) -> None: ...


class NoWayBack(RuntimeError):
    """The Trainer is not as it was before the check, and no supervisor can start it again."""


class Log:
    """In the place of the supervisor: for `swiftguard.guard`, and for a recipe that runs alone."""

    def try_to_send(self, message: Message) -> None:
        logger = logging.getLogger("swiftguard")
        if isinstance(message, Rescued):
            what = "an evaluation" if message.evaluation else f"step {message.step + 1}"
            then = f"is done again {message.remedy}" if message.remedy else "nothing is left to try"
            logger.warning("swiftguard: %s ran out of memory, and %s", what, then)
        elif isinstance(message, SavedStep):
            logger.warning("swiftguard: step %d is saved in %s", message.step, message.folder)
        elif isinstance(message, Refused):
            logger.warning("swiftguard: %s is left as typed: %s", next(iter(message.knobs)), message.reason)
        elif isinstance(message, Unguarded):
            logger.warning("swiftguard: this training is not guarded, since %s", message.reason)
        elif isinstance(message, Fault):
            logger.warning("swiftguard: its %s failed, and is left out:\n%s", message.part, message.traceback)
        elif isinstance(message, Pace):
            logger.info("swiftguard: %s", message.in_words())
        elif isinstance(message, Check) and message.why_whole:
            logger.warning("swiftguard: no batch will be split: %s", message.why_whole)
        elif isinstance(message, Check) and message.differences:
            logger.info("swiftguard: checked, with these differences from the typed gradient: %s", message.differences)

    def progress(self, text: str) -> None:
        pass


class Reporter:
    def __init__(self, listener: Listener, trainer: Any, training: int) -> None:
        self.listener = listener
        self.training = training
        self.is_sound = True
        self._trainer = trainer

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """After a fault in it, every batch runs whole."""
        try:
            yield
        except Exception:
            self.fault(traceback.format_exc())

    def fault(self, text: str) -> None:
        if self.is_sound:
            self.listener.try_to_send(Fault("guard", text))
        self.is_sound = False

    def rescued(
        self, text: str, rows: int, plan: Plan, remedy: str | None, knobs: Mapping[str, Any], evaluation: bool = False
    ) -> None:
        step = self._trainer.state.global_step
        self.listener.try_to_send(Rescued(step, evaluation, text, remedy, knobs, rows, self.training, plan.savers))

    def refused(self, knobs: Mapping[str, Any], reason: str) -> None:
        self.listener.try_to_send(Refused(self._trainer.state.global_step, knobs, reason, self.training))

    def count(self, tally: Tally) -> None:
        place = {"step": self._trainer.state.global_step, "rank": self._trainer.args.process_index}
        self.listener.try_to_send(replace(tally, training=self.training, **place))
