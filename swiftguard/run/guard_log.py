"""What the guard in the step reports from all ranks, added up, and the fixed settings that it amounts to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from swiftguard.core import Mode, Outcome, Phase, Trial
from swiftguard.diagnose import diagnose_text
from swiftguard.run.channel import Channel
from swiftguard.run.spec import LaunchSpec
from swiftguard.runtime.shared.cost import divisors
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Pace, Refused, Rescued, Tally


@dataclass
class _Needs:
    """Of one Trainer."""

    rows: dict[int, int] = field(default_factory=dict)  # by rank
    eval_rows: int | None = None
    knobs: dict[str, Any] = field(default_factory=dict)
    refused: dict[str, Any] = field(default_factory=dict)  # the knobs that the check put back, with their typed values
    failed_at_one_row: bool = False
    saves_above: Mapping[str, int] = field(default_factory=dict)


class GuardLog:
    def __init__(self) -> None:
        self._needs: dict[int, _Needs] = defaultdict(_Needs)
        self._paces: dict[int, list[Pace]] = defaultdict(list)
        self._counts = {"split": 0, "redone": 0}
        self._counted: set[tuple[str, int, int]] = set()  # another rank's report of these may still come

    def follow(self, channel: Channel) -> list[Rescued]:
        """Takes in what is new, and returns the OOMs among it."""
        if tallies := channel.take(Tally):
            steps = {(name, t.training, t.step) for t in tallies for name in self._counts if getattr(t, name)}
            for name, *_ in steps - self._counted:
                self._counts[name] += 1
            oldest = min((tally.training, tally.step - 1) for tally in tallies)
            self._counted = {step for step in self._counted | steps if step[1:] >= oldest}
        for tally in tallies:
            if tally.rows or tally.eval_rows:
                needs = self._needs[tally.training]
                needs.rows |= {tally.rank: tally.rows} if tally.rows else {}
                needs.eval_rows = _least(needs.eval_rows, tally.eval_rows)
        for pace in channel.take(Pace):
            self._paces[pace.training].append(pace)
        rescues = channel.take(Rescued)
        for rescued in rescues:
            needs = self._needs[rescued.training]
            needs.knobs |= rescued.knobs
            lowest = {
                name: min(tokens, needs.saves_above.get(name, tokens)) for name, tokens in rescued.saves_above.items()
            }
            needs.saves_above = {**needs.saves_above, **lowest}
            needs.failed_at_one_row |= rescued.remedy is None and rescued.rows == 1
        return rescues

    def refusals(self, channel: Channel) -> list[Refused]:
        """Takes in the new ones."""
        refusals = channel.take(Refused)
        for refused in refusals:
            self._needs[refused.training].refused |= refused.knobs
        return refusals

    def other_trainings(self, searched: int) -> list[int]:
        return [training for training, needs in self._needs.items() if training != searched and needs != _Needs()]

    def outcome_of(self, rescued: Rescued, spec: LaunchSpec, limit: int | None) -> Outcome:
        failure = diagnose_text(rescued.traceback)
        phase = Phase.EVAL if rescued.evaluation else failure.phase
        failure = replace(failure, phase=phase, step=rescued.step, held_by_others=None, advice=None)
        trial = Trial(Mode.RESCUE, spec.trial.settings)
        return Outcome(trial, spec.number, failure, limit=limit, survived=True, remedy=rescued.remedy)

    def added_to(self, outcome: Outcome, training: int) -> Outcome:
        """What the check put back did not run, and so neither passed nor failed."""
        refused = self._needs[training].refused
        plan = outcome.trial.plan
        if plan and outcome.passed:  # what is left of it may be all that made the run fit
            plan = replace(plan, budget=None if "batch_size" in refused else plan.budget).without(refused)
        elif refused or self._needs[training].failed_at_one_row:  # a row that has failed alone did so without it
            plan = None
        trial = replace(outcome.trial, settings=_with(outcome.trial.settings, refused), plan=plan)
        outcome = replace(outcome, trial=trial, resolved=outcome.resolved and _with(outcome.resolved, refused))
        settings = outcome.resolved or outcome.trial.settings
        settled = _settled(settings, self._needs[training], has_failed=not outcome.passed)
        tally = Tally(self._counts["split"], self._counts["redone"])
        return replace(
            outcome,
            tally=tally if tally != Tally() else None,
            settled=settled if settled != settings else None,
            saves_above=self._needs[training].saves_above,
            pace=_of_all(self._paces.get(training, ())),
        )


def _of_all(ranks: Sequence[Pace]) -> Pace | None:
    if not ranks:
        return None
    counts = {name: sum(getattr(own, name) for own in ranks) for name in ("tokens", "as_typed", "run")}
    return replace(max(ranks, key=lambda own: own.seconds), **counts)


def _settled(settings: Settings, needs: _Needs, *, has_failed: bool) -> Settings:
    """Those that would have passed where the guard did, or that would have failed where it did."""
    if has_failed:  # what the allocator was given late says nothing of a run that starts with it
        switched = replace(settings, **needs.knobs).with_allocator_of(settings)
        return switched.with_batch(1) if needs.failed_at_one_row else settings
    size = _within(settings.batch_size, _least(*needs.rows.values()))
    eval_size = _within(settings.eval_batch_size, needs.eval_rows)
    return _with(replace(settings.with_batch(size), eval_batch_size=eval_size, **needs.knobs), needs.refused)


def _with(settings: Settings, knobs: Mapping[str, Any]) -> Settings:
    for name, value in knobs.items():
        settings = settings.with_switch(name, value)
    return settings


def _within(size: int, most: int | None) -> int:
    """A divisor, so that each new batch is a part of one that has run."""
    return next(divisor for divisor in divisors(size) if divisor <= (most or size))


def _least(*sizes: int | None) -> int | None:
    return min(filter(None, sizes), default=None)
