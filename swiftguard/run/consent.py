"""No training loses data unless the user has accepted that, by an option or at the terminal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from swiftguard.core import DataLoss, Policy
from swiftguard.runtime.shared.losses import is_accepted


@dataclass
class Consent:
    policy: Policy
    ask: Callable[[DataLoss], bool]
    _given: set[tuple[int | None, int | None]] = field(default_factory=set, init=False)

    def is_given(self, loss: DataLoss) -> bool:
        """It asks if it must, and once for each loss."""
        if is_accepted(loss, self.policy) or (loss.rows, loss.tokens) in self._given:
            return True
        if not self.ask(loss):
            return False
        self._given.add((loss.rows, loss.tokens))
        return True
