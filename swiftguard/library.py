"""`swiftguard.guard`: the guard in the step with no supervisor, for a notebook or a script."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from swiftguard import runtime
from swiftguard.runtime.shared.knobs import KNOBS, Settings, fast_parts

Trainer = TypeVar("Trainer")


def guard(trainer: Trainer, *, keep: str | Iterable[str] = (), fastest: bool = False) -> Trainer:
    """Has this transformers Trainer survive an OOM in its steps, with the same training. Call it before `train`.

    `keep` names the knobs that must stay as they are. With `fastest`, the steps follow the fastest plan that fits.
    What is done goes to the logger `swiftguard`.
    """
    kept = {keep} if isinstance(keep, str) else set(keep)
    if unknown := sorted(kept - KNOBS.keys()):
        raise ValueError(f"keep has no knob {unknown[0]!r}. Choose from: {', '.join(KNOBS)}.")
    if not any(
        (kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer") for kind in type(trainer).__mro__
    ):
        raise TypeError(f"guard takes a transformers Trainer that has been built, and was given {type(trainer)}.")
    runtime.guard(
        trainer,
        may_split=kept.isdisjoint({"batch_size", "grad_accum"}),
        may_split_evaluation="eval_batch_size" not in kept,
        savers=tuple(knobs for knobs in Settings().switches_in_a_step(on_cuda=True) if kept.isdisjoint(knobs)),
        fast_parts=fast_parts(lambda *knobs: kept.isdisjoint(knobs)) if fastest else (),
        rehearses_rollouts=True,
    )
    return trainer
