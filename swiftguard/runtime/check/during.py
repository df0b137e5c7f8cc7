"""The check during the run: the real batch, cut two ways, before any of it reaches the optimizer.

It has two parts. The whole batch with its rows shortened shows a loss that ties rows together, and what a saver does.
A few rows at their real length show what depends on the length, or on the batch's width.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Iterator, NamedTuple, Sequence

from .. import ranks
from ..redo import oom
from ..redo.snapshot import Irreversible
from ..shapes import width_of
from ..shared.plan import WEIGHTINGS, Budget, Plan
from ..shared.protocol import Check, Row
from ..shortening import MOST_TOKENS, shortened
from ..step.allowance import Allowance
from ..step.batches import Batch
from ..step.pieces import Cut
from ..step.savers import KINDS
from ..step.splitter import Splitter
from ..trainers.authors import runs_users_code, wrote_the_loss
from .before import uneven_groups
from .comparing import Comparer, Finding, NotFinite, Unmeasurable, why_refused
from .observing import Calling, Side
from .packing import packed_finding
from .savers import in_small_slices

_SHORT = 64  # tokens in a row
_CHEAP = 48  # tokens in the shortened batch that each step gets
_PACKED = 128  # tokens in the one that shows whether packed rows are kept apart
# The tokens that the real rows may take, in those of their batch.
_FIRST_SHARE = 2.0
_LATER_SHARE = 0.4
_MOST_SAMPLED = 4  # rows that stand in at each step for those that cannot be shortened


class Pair(NamedTuple):
    typed: Cut
    typed_plan: Plan
    changed: Cut
    changed_plan: Plan
    is_short: bool

    @property
    def shows_ties(self) -> bool:
        """Whether some rows share a piece on the typed side."""
        return self.typed.batch.count > len(self.typed.pieces)


class Verdict(NamedTuple):
    plan: Plan  # that may be run
    refusals: dict[str, str]  # for "pieces" and for switches
    differences: dict[str, float]


class Vetter:
    def __init__(self, comparer: Comparer, splitter: Splitter, check: Check, sample: Batch | None) -> None:
        """`check` and its `sample` are those from before step 1."""
        self._comparer = comparer
        self._observer = comparer.observer
        self._observer.has_collectives = check.has_collectives
        self._observer.is_settled = True
        self._stepper = stepper = comparer.observer.stepper
        self._splitter = splitter
        self._sample = sample
        self._in_lockstep = check.in_lockstep
        self._is_measured = not check.inconclusive
        # Pieces that a rule allows need no comparison that cannot be made.
        self._is_known = check.weighting is not None and not wrote_the_loss(stepper.trainer)
        self._may_change = runs_users_code(stepper.trainer)
        # These are of the model, and slow to turn, so they are compared once.
        self._proven = {"attention", "checkpointing"}.intersection(check.differences)
        if stepper.evaluation:
            idle = (name for name, kind in KINDS.items() if not kind.helps_evaluation)
            self._proven = {"checkpointing", *idle, *check.differences} - {"pieces"}
        self._has_packed = "packing" in check.differences
        self._steps = 0
        self._widest = 0
        self._passed: set[str] = set()

    @property
    def may_be_skipped(self) -> bool:
        """Whether a step may go on if no comparison finds room."""
        return self._is_known

    def count_a_step(self) -> None:
        self._steps += 1

    def vet(self, cut: Cut, plan: Plan, calling: Calling) -> Verdict:
        """For a step that the plan changes. An OOM is left to the caller if the change cannot go on without this."""
        changes = {*plan.switches, *([] if cut.is_whole else ["pieces"])}
        if changes <= self._proven:
            return Verdict(plan, {}, {})
        width = 0 if cut.is_whole else math.ceil(4 * math.log2(width_of(cut.batch.inputs)))
        is_thorough = not self._steps & self._steps - 1 or width > self._widest or not changes <= self._passed
        if self._in_lockstep:
            doubts = ranks.least([-is_thorough, -self._may_change], self._stepper.trainer.args.device)
            is_thorough, self._may_change = map(bool, doubts)
        if not is_thorough and not self._may_change:
            return Verdict(plan, {}, {})
        self._calling = calling
        with self._observer.quietly():
            why = self._why_not_packed(cut, plan) if plan.packing and is_thorough else None
            verdict = self._verdict(cut, plan.without(["packing"] if why else []), is_thorough)
            verdict.refusals.update({"packing": why} if why else {})
        verdict = _allowing_least(ranks.from_all(verdict)) if self._in_lockstep else verdict
        if verdict.differences or not self._stepper.trainer.args.fp16:  # else it may have overflowed, and is still due
            self._widest = max(self._widest, width)
            self._passed |= changes
            self._proven |= changes & {"attention", "checkpointing"}
        return verdict

    def _why_not_packed(self, cut: Cut, plan: Plan) -> str | None:
        """On a whole batch, since this step's own pieces may hold one row each, and the next step's more."""
        batch = self._shortened(cut.batch, plan, _PACKED) or self._sample
        if batch is None:
            rows = sorted(self._splitter.shapes(cut.batch, plan), key=_heaviness)
            batch = _part(cut.batch, rows[:2], plan) if len(rows) > 2 else cut.batch
        plain = plan.without(set(plan.switches) - self._proven)
        typed = Side(self._observer, [Cut.whole(batch)], plain, self._calling)
        packed = Side(self._observer, [Cut.whole(batch)], replace(plain, packing=True), self._calling)
        try:
            why = packed_finding(self._comparer, typed, packed, is_hasty=False).objection
        except Exception as error:
            leaves_others_waiting = self._observer.has_collectives and not isinstance(error, Unmeasurable)
            if leaves_others_waiting or isinstance(error, Irreversible):
                raise
            is_oom = oom.is_oom(error, self._stepper.trainer.args.device)
            oom.described(error)
            oom.release()
            is_excused = (is_oom or isinstance(error, NotFinite)) and self._has_packed
            why = None if is_excused else f"it could not be checked ({str(error)[:200]})"
        self._has_packed = not self._observer.any_rank(why)
        return None if self._has_packed else why or "it was refused on another rank"

    def _verdict(self, cut: Cut, plan: Plan, is_thorough: bool) -> Verdict:
        switches = [name for name in plan.switches if name not in self._proven]
        found = self._finding(cut, plan, is_thorough, is_hasty=False)
        if found is None:
            return Verdict(plan, {}, {})
        if not found.objection:
            names = [*switches, *([] if cut.is_whole else ["pieces"])]
            return Verdict(plan, {}, dict.fromkeys(names, found.difference))
        refusals = {}
        for name in switches:
            alone = self._finding(Cut.whole(cut.batch), plan.without({*switches} - {name}), False, is_hasty=True)
            if alone and alone.objection:
                refusals[name] = why_refused(alone.objection)
        if cut.is_whole:
            refusals = refusals or dict.fromkeys(switches, why_refused(found.objection))
            return Verdict(plan.without(refusals), refusals, {})
        plan = plan.without(refusals)
        for other in self._other_ways(plan, skips_this_one=not refusals):
            recut = self._splitter.cut(cut.batch, other)
            recut = Cut.into(cut.batch, _groups(cut), other) if recut.is_whole and cut.batch.can_slice else recut
            if not self._observer.any_rank(recut.is_whole):
                own = self._finding(recut, other, True, is_hasty=True)
                if own and not own.objection:
                    return Verdict(other, refusals, {"pieces": own.difference})
        return Verdict(replace(plan, weighting=None), {**refusals, "pieces": found.objection}, {})

    def _other_ways(self, plan: Plan, *, skips_this_one: bool) -> Iterator[Plan]:
        weightings = [plan.weighting] if self._stepper.evaluation else dict.fromkeys([plan.weighting, *WEIGHTINGS])
        ways = itertools.product(dict.fromkeys([plan.keeps_width, True]), weightings)
        for keeps_width, weighting in itertools.islice(ways, int(skips_this_one), None):
            yield replace(plan, weighting=weighting, keeps_width=keeps_width)

    def _finding(self, cut: Cut, plan: Plan, is_thorough: bool, *, is_hasty: bool) -> Finding | None:
        """None if nothing could be compared, and a rule or the check before step 1 allows the change."""
        found = []
        # A row alone shows no tie.
        has_seen_company = cut.is_whole or self._is_known
        failure: Exception = Unmeasurable("no part of its batch can be run two ways")
        for pair in self._pairs(cut, plan, is_thorough):
            if not self._is_matched(pair) or pair is None:
                continue
            typed = Side(self._observer, [pair.typed], pair.typed_plan, self._calling)
            changed = Side(self._observer, [pair.changed], pair.changed_plan, self._calling)
            try:
                if not (self._is_measured or self._is_known or cut.is_whole or self._stepper.evaluation):
                    if self._comparer.is_added_aside(typed):
                        return Finding(1.0, "a layer adds a gradient of its own for each batch")
                    self._is_measured = True
                found.append(self._comparer.compare(typed, changed, is_short=pair.is_short, is_hasty=is_hasty))
                has_seen_company |= pair.shows_ties
            except Exception as error:
                if self._observer.has_collectives and not isinstance(error, Unmeasurable):
                    raise
                oom.described(error)
                oom.release()
                failure = error
                if type(error) is Unmeasurable and not self._is_known:
                    return Finding(1.0, str(error))
            if found and (found[-1].objection or (has_seen_company and not is_thorough)):
                return found[-1]
        if found and has_seen_company:
            return max(found)
        may_overflow = self._stepper.trainer.args.fp16 and not self._stepper.evaluation  # and the step is then skipped
        if self._is_known or (self._is_measured and cut.is_whole) or (may_overflow and isinstance(failure, NotFinite)):
            return None
        if oom.is_oom(failure, self._stepper.trainer.args.device) and not self._in_lockstep:
            raise failure
        return Finding(1.0, f"it could not be checked ({str(failure)[:200]})")

    def _is_matched(self, pair: Pair | None) -> bool:
        """Ranks that talk within a pass must make as many."""
        counts = [len(pair.typed.pieces), len(pair.changed.pieces)] if pair else [0, 0]
        if not self._observer.has_collectives:
            return True
        least = ranks.least([*counts, *(-count for count in counts)], self._stepper.trainer.args.device)
        return least[:2] == [-count for count in least[2:]]

    def _pairs(self, cut: Cut, plan: Plan, is_thorough: bool) -> Iterator[Pair | None]:
        """As many on every rank. Unless it `is_thorough`, only the first that can be run is."""
        yield self._short_pair(cut, plan, is_thorough)
        if cut.is_whole and plan.packing and is_thorough:
            rows = sorted(self._splitter.shapes(cut.batch, plan), key=_heaviness)
            pair = self._light_pair(cut.batch, plan, rows) if len(rows) > 1 else None
            yield pair and pair._replace(changed=pair.typed)
        if not cut.is_whole:
            rows = sorted(self._splitter.shapes(cut.batch, plan), key=_heaviness)
            wide = self._wide_pair(cut, plan, rows) if is_thorough else None
            # Only rows that run whole show how the pieces' numbers merge, and the short ones may have found no room.
            is_enough = wide and wide.shows_ties and self._stepper.rules
            yield None if is_enough else self._light_pair(cut.batch, plan, rows)
            yield wide

    def _short_pair(self, cut: Cut, plan: Plan, is_thorough: bool) -> Pair | None:
        batch = self._shortened(cut.batch, plan, MOST_TOKENS if is_thorough else _CHEAP)
        groups = _groups(cut)
        if batch is None and self._sample is not None:
            batch = self._sample if is_thorough else self._sample.with_rows(self._sample.rows[:_MOST_SAMPLED])
            groups = uneven_groups(batch.count)
        if batch is None:
            return None
        if not is_thorough and len(groups) > 2:  # each in its turn against the rest
            own = groups[self._steps % len(groups)]
            groups = [own, [place for place in range(batch.count) if place not in own]]
        typed_plan = plan.without(set(plan.switches) - self._proven)
        changed = Cut.whole(batch) if cut.is_whole else Cut.into(batch, groups, plan)
        return Pair(Cut.whole(batch), typed_plan, changed, in_small_slices(plan, batch), is_short=True)

    def _shortened(self, batch: Batch, plan: Plan, most_tokens: int) -> Batch | None:
        try:
            short = batch.with_rows(shortened(batch.rows, most_tokens)) if batch.rows else None
            shapes = self._splitter.shapes(short, plan) if short else []
        except Exception:  # the collator does not take them
            return None
        is_short = all(1 < shape.length <= _SHORT and not shape.images for shape in shapes)
        return short if shapes and is_short else None

    def _wide_pair(self, cut: Cut, plan: Plan, rows: Sequence[Row]) -> Pair | None:
        """Some rows as slices of the typed batch, against the same rows as the plan would run them."""
        sliced = replace(plan, keeps_width=True)
        wide = self._splitter.shapes(cut.batch, sliced)
        allowance = Allowance(_sliced_otherwise(plan), self._splitter.collation)
        most = sum(1 for _ in itertools.takewhile(allowance.fits, (wide[: 1 + own] for own in range(len(wide)))))
        if most < 1 + self._observer.has_collectives:  # the noise takes memory too, and there an OOM ends the launch
            return None
        share = _LATER_SHARE if "pieces" in self._passed else _FIRST_SHARE
        count = min(len(rows), max(1 + (most > 3), int(share * sum(row.length for row in rows) / wide[0].length)))
        places = [rows[len(rows) * number // count].index for number in range(count)]
        part = cut.batch.part(places)
        size = max(1, most // 2)
        slices = [range(start, min(start + size, count)) for start in range(0, count, size)]
        groups = [own for group in _groups(cut) if (own := [places.index(at) for at in group if at in places])]
        if len(groups) == 1 or plan.keeps_width:
            groups = [own for group in groups for own in (group[:1], group[1:]) if own]
        typed = Cut.into(part, slices, sliced) if len(slices) > 1 else Cut.whole(part)
        return Pair(typed, _sliced_otherwise(sliced), Cut.into(part, groups, plan), plan, is_short=False)

    def _light_pair(self, batch: Batch, plan: Plan, rows: Sequence[Row]) -> Pair | None:
        """Its two lightest rows together, against each alone."""
        held = list(rows[:2]) * (1 + self._observer.has_collectives)
        budget = plan.budget or Budget()
        # A limit on the rows is one for the longest of them.
        has_room = len(held) * rows[1].length <= (budget.rows or len(held)) * rows[-1].length
        allowance = Allowance(replace(plan, budget=replace(budget, rows=None), packing=False), self._splitter.collation)
        if not has_room or not allowance.fits(held):
            return None
        pair = _part(batch, rows[:2], plan)
        return Pair(Cut.whole(pair), _sliced_otherwise(plan), Cut.into(pair, [[0], [1]], plan), plan, is_short=False)


def _part(batch: Batch, rows: Sequence[Row], plan: Plan) -> Batch:
    places = [row.index for row in rows]
    is_collated = batch.can_collate and not plan.keeps_width
    return batch.with_rows([batch.rows[place] for place in places]) if is_collated else batch.part(places)


def _groups(cut: Cut) -> list[list[int]]:
    return [list(piece.places) for piece in cut.pieces]


def _heaviness(row: Row) -> tuple[bool, int]:
    return not row.supervised, row.length


def _sliced_otherwise(plan: Plan) -> Plan:
    """Real rows may need the savers on both sides."""
    return replace(plan, packing=False, chunk=plan.chunk * 3 // 4, tile=plan.tile * 3 // 4)


def _allowing_least(verdicts: Sequence[Verdict]) -> Verdict:
    refusals = {name: why for verdict in verdicts for name, why in verdict.refusals.items()}
    plan = replace(verdicts[0].plan, keeps_width=any(verdict.plan.keeps_width for verdict in verdicts))
    if len({verdict.plan.weighting for verdict in verdicts}) > 1:
        refusals.setdefault("pieces", "the ranks' pieces agree under different weights")
        plan = replace(plan, weighting=None)
    return Verdict(plan.without(refusals), refusals, verdicts[0].differences)
