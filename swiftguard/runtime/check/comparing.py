"""Comparing two ways to run a step, with as many runs of each as it takes to be sure."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

import numpy as np

from ..redo import oom
from ..redo.reach import Path
from ..trainers.authors import wrote_the_loss
from .judging import Judgement, Noise, judge
from .observing import Observation, Observer, Side

_ROUNDS = ((1, 1), (2, 1), (3, 3), (8, 8))  # runs of each side. Only what has not passed goes on to the next
_PLAINLY = 30  # times what rounding may cause
_MOST_NOISE = 0.5
MOST_DRIFT = 2e-3  # of the loss, between two runs that are alike but for the order in which a card adds


class Unmeasurable(Exception):
    """The typed way gave nothing to compare with. The text says why."""


class NotFinite(Unmeasurable):
    """Shortened rows may cause that, or float16."""


class Finding(NamedTuple):
    difference: float
    objection: str | None


class Comparer:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.noise = Noise()  # of short rows, so far
        self._stepper = observer.stepper
        self._errors: dict[Path, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def compare(self, typed: Side, changed: Side, *, is_short: bool = True, is_hasty: bool = False) -> Finding:
        """`is_hasty`: a wrong objection would cost little, so a plain difference is not looked at again."""
        any_rank = self.observer.any_rank
        if any_rank(not _is_finite(typed.take(1)[0])):
            raise NotFinite("the typed gradient is not finite")
        for ours, theirs in _ROUNDS:
            try:
                seen = changed.take(theirs)
            except Exception as error:
                if self.observer.has_collectives or oom.is_oom(error, self._stepper.trainer.args.device):
                    raise
                return Finding(1.0, f"it fails ({oom.described(error).strip().splitlines()[-1][:200]})")
            found = self._judge(typed.take(ours), seen, changed, self.noise if is_short else Noise())
            is_plain = (ours > 2 and found.excess > _PLAINLY) or (is_hasty and ours > 1 and found.typical_excess > 5)
            if not any_rank(found.excess > 1) or any_rank(is_plain):
                break
        if any_rank(found.noise.typical > _MOST_NOISE) or self._drifts(typed, found.noise):
            raise Unmeasurable("the typed gradient is not repeatable")
        if any_rank(found.excess > 1):
            self.must_follow_the_loss(typed)
            return Finding(found.difference, found.what if found.excess > 1 else "it differs on another rank")
        if is_short and found.noise is not self.noise:
            self.noise = self.noise.pooled(found.noise)
        if not seen[0].is_whole:
            self._learn(found)
        return Finding(found.difference, None)

    def is_added_aside(self, typed: Side) -> bool:
        """Whether a layer adds a gradient that is no part of the loss, as some routers do, anew for each piece.

        It may be too small to show in a comparison, but is all that is left of a loss with weight 0. If most is left,
        the step does not take that weight.
        """
        return self.observer.any_rank(0 < _size(typed.scaled(0)) < _size(typed.take(1)[0]) / 2)

    def _judge(self, typed: list[Observation], changed: list[Observation], side: Side, known: Noise) -> Judgement:
        with np.errstate(all="ignore"):  # a gradient that is not finite is judged, and needs no warning
            return judge(typed, changed, known, lambda path, change: self._stepper.rule_for(path, change, side.plan))

    def _drifts(self, typed: Side, noise: Noise) -> bool:
        """State that is not put back between runs would pass for noise, and hide any difference."""
        if not self.observer.any_rank(noise is not self.noise and noise.loss > MOST_DRIFT):
            return False
        return self.observer.any_rank(not math.isclose(typed.scaled(1).loss, typed.take(1)[0].loss, rel_tol=MOST_DRIFT))

    def must_follow_the_loss(self, typed: Side) -> None:
        """No comparison says anything unless the gradient is the loss's at all. Each tensor has one vote."""
        if wrote_the_loss(self._stepper.trainer):  # whose step may well clip or normalise it
            return
        halved = typed.halved.sketches
        whole = {name: own.double() for name, own in typed.take(1)[0].sketches.items() if own.any()}
        gaps = [float((halved.get(name, 0) - own).norm() / own.norm()) for name, own in whole.items()]
        if self.observer.any_rank(2 * sum(gap <= _MOST_NOISE / 2 for gap in gaps) < len(gaps)):
            raise Unmeasurable("the typed gradient does not follow the loss")

    def _learn(self, found: Judgement) -> None:
        """Of the rules that hold now, each number gets those that have been closest so far."""
        for path, errors in found.errors.items():
            totals = self._errors[path]
            worst = max(errors.values())
            for rule in {*totals, *errors}:
                totals[rule] += round(errors.get(rule, 1 + worst), 5)  # type: ignore[assignment]
            least = min(map(totals.__getitem__, errors))
            self._stepper.rules[path] = [rule for rule in errors if totals[rule] == least]


def _size(seen: Observation) -> float:
    return math.sqrt(sum(float(own.norm()) ** 2 for name, own in seen.sketches.items() if " " not in name))


def _is_finite(seen: Observation) -> bool:
    return math.isfinite(seen.loss) and bool(sum(own.sum().cpu() for own in seen.sketches.values()) * 0 == 0)


def why_refused(objection: str) -> str:
    return f"the check found that it changes this model's gradient or numbers: {objection}"
