"""The rehearsal of GRPO and GKD: a micro-batch whose completions are as long as they may grow."""

from __future__ import annotations

import logging
from typing import Any, Callable, ContextManager

from .. import ranks
from ..check.rollouts import RolloutChecker
from ..patches import replaced
from ..plan.meters import UNLIMITED, room
from ..redo import oom
from ..redo.drain import Doubt
from ..redo.snapshot import Irreversible
from ..shared.protocol import Fault, Message, Rescued
from ..trainers.rollout_steps import step_of
from .course import Course
from .reporter import Listener, NoWayBack
from .rollouts import RolloutGuard


class _Held:
    """Messages that count only if the rehearsal passes."""

    def __init__(self, listener: Listener) -> None:
        self.messages: list[Message] = []
        self._listener = listener

    def try_to_send(self, message: Message) -> None:
        self.messages.append(message)

    def progress(self, text: str) -> None:
        self._listener.progress(text)


def rehearse(
    guard: RolloutGuard, course: Course, checker: RolloutChecker, undone: Callable[[], ContextManager[Any]]
) -> bool:
    """Whether `guard` is fit to go on. Real answers may never be that long, so a failure only leaves all as typed."""
    trainer = course.adapter.trainer
    length = step_of(trainer).longest_completion()
    # On a host with no limit, too much is no error but the end of the process.
    if not (length and any(ranks.from_all(room(trainer.args.device) < UNLIMITED))):
        return True
    listener = course.reporter.listener
    listener.progress(f"rehearsing completions of {length:,} tokens")
    held = _Held(listener)
    typed = course.plan
    has_passed = False
    with undone(), replaced(course.reporter, listener=held):
        try:
            guard.rehearse(checker.made_up(length))
            has_passed = True
        except (Doubt, Irreversible, NoWayBack):
            raise
        except Exception as error:
            is_oom = oom.is_oom(error, trainer.args.device)
            text = oom.described(error)
            if not is_oom:
                listener.try_to_send(Fault("rehearsal", text))
    if any(isinstance(message, Rescued) for message in held.messages):
        then = "as typed" if has_passed else "in any way. It trains as typed, and may fail if its answers grow so long"
        logging.getLogger("swiftguard").warning(f"swiftguard: completions of {length:,} tokens would not fit {then}")
    if not has_passed:
        course.plan = typed
        course.adapter.turn(typed)
    for message in held.messages:
        if has_passed or isinstance(message, Fault):
            listener.try_to_send(message)
    return has_passed
