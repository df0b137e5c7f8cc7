"""Whether a launch is training, as far as one node can tell while the others cannot be heard."""

from __future__ import annotations

from swiftguard.nodes.peers import SILENCE_SECONDS

_UNSEEN_SECONDS = 600


class Headway:
    def __init__(self, now: float) -> None:
        self._step: int | None = None
        self._stepped_at = now
        self._patience = 0.0

    def note(self, own_step: int | None, step_elsewhere: int | None, now: float) -> None:
        step = own_step or step_elsewhere
        if not step or step == self._step:
            return
        # A step takes every node, so one that is shown here proves them all alive. The other nodes can only wait.
        self._patience = max(SILENCE_SECONDS, 3 * (now - self._stepped_at)) if own_step else _UNSEEN_SECONDS
        self._step = step
        self._stepped_at = now

    def may_be_training(self, now: float) -> bool:
        return now - self._stepped_at < self._patience
