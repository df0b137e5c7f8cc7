"""An attempt that all ranks make together, and take back together if one of them fails."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import replace
from typing import Any, Callable, Iterator, NamedTuple

from .. import ranks
from ..patches import around, replaced
from ..trainers.sharding import can_go_back_together
from ..weights import plain_optimizer, trained_weights, zero_the_learning_rate
from . import oom
from .drain import Doubt, Drain, Result, StandIns
from .reach import Reach
from .reducer import Reducer
from .shards import Noted, Shards
from .snapshot import Snapshot

_current: Together | None = None  # a process has one, as it has one class of process groups


class Together:
    def __init__(self, trainer: Any) -> None:
        self.drain = Drain(trainer.args.device)
        self.shards = Shards(trainer)
        self._trainer = trainer
        ddp = ranks.ddp_of(trainer)
        self._reducer = Reducer(ddp, self.drain) if ddp is not None else None

    @classmethod
    def of(cls, trainer: Any, undo: contextlib.ExitStack) -> Together | None:
        """Until `undo` is closed. None, on every rank, where steps are not or cannot be taken back together."""
        global _current
        if not can_go_back_together(trainer):
            return None
        _current = together = cls(trainer)
        undo.callback(_forget)
        undo.enter_context(together.drain.installed())
        return together

    def attempt(self, work: Callable[[], Result], *, any_error: bool = False, reduces: bool = False) -> Result:
        """See `Drain.run`. It is given up for an OOM, or for `any_error`. DDP `reduces` in a step's last batch."""
        trainer = self._trainer
        stand_ins = StandIns()
        with contextlib.ExitStack() as undo:
            if trainer.is_deepspeed_enabled:
                undo.enter_context(around(trainer.model_wrapped, step=self._update))
            if self._reducer and reduces:
                undo.enter_context(self._reducer.watching(trainer.accelerator))
                stand_ins = StandIns(self._reducer.finish, self._reducer.stand_in)
            return self.drain.run(work, lambda error: any_error or oom.is_oom(error, trainer.args.device), stand_ins)

    def with_shards(self, snapshot: Snapshot) -> JointSnapshot:
        return JointSnapshot(self, self.shards.note(), snapshot)

    def of_everything(self, reach: Reach) -> JointSnapshot:
        """For steps that are followed by an update without effect."""
        scheduler = getattr(self._trainer.model_wrapped, "lr_scheduler", None)
        reach = replace(reach, roots={**reach.roots, "schedule": scheduler}, apart=frozenset(map(id, self.shards.own)))
        return self.with_shards(Snapshot(reach, weights=[*trained_weights(self._trainer), *self.shards.masters]))

    def put_back(self, start: JointSnapshot | None) -> None:
        """On every rank. Raises `Doubt` unless all are then as they were, and alike."""
        self.drain.is_recovering = False
        with self.drain.in_time():
            if start is None:
                raise Doubt("a rank had not noted its state")
            self.shards.rewind(start.shards)
            found = {"their step": self._trainer.state.global_step, **self.shards.fingerprint(start.shards)}
            self.drain.compare({what: hashlib.sha256(repr(own).encode()).hexdigest() for what, own in found.items()})
            self.shards.regather(start.shards)
            start.own.restore()
            self.drain.exchange("restored")

    def _update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's, which accelerate calls inside the last backward pass."""
        if self._trainer.model_wrapped.is_gradient_accumulation_boundary():
            self.drain.commit()
        return original(*args, **kwargs)


class JointSnapshot(NamedTuple):
    together: Together
    shards: Noted
    own: Snapshot

    def restore(self) -> None:
        self.together.put_back(self)


def _forget() -> None:
    global _current
    _current = None


@contextlib.contextmanager
def outside_the_attempt() -> Iterator[None]:
    """For what a rehearsal does to the weights, which no other rank's zeros may reach. A failure in it is final."""
    drain = _current.drain if _current and _current.drain.commit() else None
    yield
    if drain:
        drain.open()


@contextlib.contextmanager
def without_effect(trainer: Any) -> Iterator[None]:
    """While it lasts, DeepSpeed's updates take their memory, but have no gradient and no learning rate."""

    def update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not engine.is_gradient_accumulation_boundary():
            return original(*args, **kwargs)
        with outside_the_attempt(), around(optimizer, step=step), replaced(engine.monitor, enabled=False):
            return original(*args, **kwargs)

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        zero_the_learning_rate(optimizer)
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if weight.grad is not None:
                weight.grad.zero_()
        return original(*args, **kwargs)

    engine = trainer.model_wrapped
    optimizer = plain_optimizer(trainer)
    with around(engine, step=update) if trainer.is_deepspeed_enabled else contextlib.nullcontext():
        yield
