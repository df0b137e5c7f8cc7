"""What the Trainers of this process are to do: by a supervisor, by recipes' plans, and by `swiftguard.guard`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ..shared.plan import Plan
from ..shared.protocol import Guard, Hooks
from ..trainers.hf import checkpoints
from .channel import Channel
from .reporter import Listener, Log

if TYPE_CHECKING:
    from .course import Course

_GUARD = "_swiftguard_guard"  # on a Trainer that was given to `swiftguard.guard`


class Orders:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.channel = Channel(hooks.channel) if hooks.channel else None
        self.listener: Listener = self.channel or Log()
        self.stored: list[Plan] = []  # of recipes' side files
        self.courses: dict[int, Course] = {}  # by the id of each Trainer that is training

    def guard(self, trainer: Any, guard: Guard) -> None:
        # Its construction may not have been seen, and an earlier training has cleared ms-swift's argument.
        is_on = trainer.args.gradient_checkpointing or checkpoints(trainer.model)
        vars(trainer).setdefault("_was_built_to_checkpoint", bool(is_on))
        setattr(trainer, _GUARD, guard)

    def guard_of(self, trainer: Any) -> Guard | None:
        """A recipe that spends memory on speed must be able to give it back, also where it runs alone."""
        guard = self.hooks.guard
        if self.channel is None and any(plan.fills_memory for plan in self.stored):
            guard = Guard(True, False, (), os.path.join(trainer.args.output_dir, "rescued"))
        return getattr(trainer, _GUARD, guard)

    def plan_for(self, training: int, own: Plan | None) -> Plan:
        """The supervisor's `own`, on top of the recipes'. Any Trainer may evaluate in pieces."""
        plan = Plan(training=training)
        for other in filter(None, (*self.stored, own)):
            plan = (other if other.training == training else Plan(eval_rows=other.eval_rows)).over(plan)
        return plan
