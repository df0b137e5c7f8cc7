"""The check before step 1: a whole typed batch, shortened, is run the typed way and each other way."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace
from typing import Any, Iterable, Iterator, Sequence

import torch

from .. import ranks
from ..patches import replaced
from ..redo import oom
from ..redo.snapshot import Irreversible, sample_of
from ..shared.cost import divisors
from ..shared.plan import FOR_SPEED, WEIGHTINGS, Plan
from ..shared.protocol import Check
from ..shortening import shortened
from ..step.batches import Batch
from ..step.pieces import Cut
from ..step.run import Call
from ..trainers.hf_rows import Source
from ..weights import shard_of, trained_weights
from .comparing import MOST_DRIFT, Comparer, Finding, Unmeasurable
from .observing import Side
from .packing import packed_finding
from .rules import by_rule
from .savers import SaverCheck, in_small_slices, ruled_out

_PIXELS = 112 * 112
_FRAMES = 4
_LEAST_ROWS = 4  # of a command whose batch is one row, since --fastest may join those
_LARGEST_ADAPTER = 1 << 24  # elements of one matrix
_NOISE = 4099  # random numbers, which are repeated; a prime, so that rows differ
_NOT_CUT = "its collator gives another batch each time, and that batch cannot be sliced"


def uneven_groups(count: int) -> list[list[int]]:
    """One row, two, and the rest in halves: any row that leans on another loses some of its company."""
    bounds = sorted({0, *(min(bound, count) for bound in (1, 3, (count + 3) // 2, count))})
    groups = [list(range(start, end)) for start, end in zip(bounds, bounds[1:])]
    return groups if count > 3 else [[place] for place in range(count)]


def samples_of(source: Source, size: int, comparer: Comparer) -> Iterator[Batch]:
    """Of the same rows on every rank: the one to be preferred, and others in case the trainer cannot run that."""
    adapter = comparer.observer.stepper.adapter
    wanted = size if size > 1 else _LEAST_ROWS
    fetched = wanted + 1 + wanted // 4  # those that stay heavy are left out
    with adapter.capped(_PIXELS, _FRAMES):
        rows = [source.item(len(source) * place // fetched) for place in range(fetched)]
    for own in (shortened(rows), rows):
        lightest = sorted(range(fetched), key=lambda place: _weight_of(source, own[place]))
        counts = [wanted >> shift for shift in range(wanted.bit_length())]
        for count in (count for count in counts if count >= min(2, size) and (own is not rows or count < 4)):
            chosen = [own[place] for place in sorted(lightest[:count])]
            with contextlib.suppress(Exception):  # the next one may suit the collator
                yield Batch.of(chosen, source.collator, comparer.observer.stepper.reach)


def _weight_of(source: Source, row: Any) -> tuple[bool, int]:
    """Short rows are all as good, but one with no label has no gradient."""
    try:
        shape = source.shape(0, row)
    except Exception:
        return True, 0
    return not shape.supervised, shape.length // 64


def without_parts(check: Check, names: Iterable[str], error: Exception) -> Check:
    return replace(check, savers={**check.savers, **dict.fromkeys(names, _why_unchecked(error))})


def _why_unchecked(error: Exception) -> str:
    return f"it could not be checked ({oom.described(error).strip().splitlines()[-1][:200]})"


class Checker:
    def __init__(self, comparer: Comparer, typed: Plan) -> None:
        """`typed` undoes what the launch's flags have changed."""
        self._comparer = comparer
        self._observer = comparer.observer
        self._stepper = comparer.observer.stepper
        self._adapter = self._stepper.adapter
        self._trainer = self._stepper.trainer
        self._typed = typed
        self._first_loss: float | None = None
        self._base: tuple[Plan, bool] | None = None  # what savers are tried on top of, and whether experts are balanced
        self.sample: Batch | None = None
        self.fault: str | None = None

    def check(self, source: Source | None) -> Check:
        """Ranks may differ by rounding, or by an OOM, so all take the verdict that allows least."""
        try:
            with self._observer.quietly():
                own = self._check(source)
        except Unmeasurable as error:
            own = by_rule(self._adapter, str(error))
        except Exception as error:
            if self._adapter.checks_together() or isinstance(error, Irreversible):
                raise
            own = self.after_a_failure(error)
        if self._first_loss is not None:
            own = replace(own, gathers=self._observer.has_gathers, has_collectives=self._observer.has_collectives)
        found: list[Check] = ranks.from_all(own)
        names = [name for other in found for name in other.savers]  # a rank that went by rules has more
        return replace(
            next((other for other in found if other.why_whole), found[0]),
            weighting=own.weighting if all(other.weighting == own.weighting for other in found) else None,
            by_flags=all(other.by_flags for other in found),
            checkpointing=all(other.checkpointing for other in found),
            in_lockstep=any(other.in_lockstep or other.gathers or other.has_collectives for other in found),
            savers={name: max(other.savers.get(name, "it could not be checked") for other in found) for name in names},
            keeps_width=any(other.keeps_width for other in found),
            gathers=any(other.gathers for other in found),
            has_collectives=any(other.has_collectives for other in found),
        )

    def after_a_failure(self, error: Exception) -> Check:
        is_oom = oom.is_oom(error, self._trainer.args.device)
        text = oom.described(error)
        self.fault = None if is_oom else text
        if self._adapter.checks_together():  # some ranks may have got no loss, and all must prove the undo or none
            self._first_loss = self.sample = None
        return by_rule(self._adapter, "there was no memory for it" if is_oom else "it failed")

    def with_parts(self, check: Check, names: Iterable[str]) -> Check:
        """With a verdict on those too. `check` leaves out the parts for speed, which most commands never use."""
        if self._base is None or self.sample is None:  # rules have decided on all of them
            return check
        plan, is_tied = self._base
        reasons = ruled_out(self._adapter, balances_experts=is_tied)
        reasons = {name: reasons[name] for name in names if name in reasons and name not in check.savers}
        typed = self._side([Cut.whole(self.sample)], self._typed)
        savers = SaverCheck(self._stepper, functools.partial(self._switched, self.sample, typed), dict(reasons))
        packs = savers.reasons.pop("packing", None) == ""
        try:
            with self._observer.quietly(), self._adapters_off_zero():
                savers.run(plan)
                if packs:
                    savers.reasons["packing"] = self._why_not_packed(self.sample, typed, plan, savers.differences)
        except Exception as error:
            if self._adapter.checks_together() or isinstance(error, Irreversible):
                raise
            unchecked = _why_unchecked(error)
            savers.reasons = {name: why or unchecked for name, why in reasons.items()}
        everyones = ranks.from_all({**reasons, **savers.reasons})
        differences = {name: float(f"{value:.2g}") for name, value in savers.differences.items()}
        return replace(
            check,
            savers={**check.savers, **{name: max(own[name] for own in everyones) for name in reasons}},
            differences={**check.differences, **differences},
        )

    def prove_the_undo(self) -> None:
        """The check's batch must give the loss that it gave before anything had run."""
        if self.sample is None or self._first_loss is None or not math.isfinite(self._first_loss):
            return
        try:
            with self._observer.quietly():
                loss = self._side([Cut.whole(self.sample)], self._typed).take(1)[0].loss
        except Exception as error:
            if self._observer.has_collectives or not oom.is_oom(error, self._trainer.args.device):
                raise
            return
        if not math.isclose(loss, self._first_loss, rel_tol=min(1e-6 + 4 * self._comparer.noise.loss, MOST_DRIFT)):
            raise Irreversible(f"the same batch gave a loss of {self._first_loss:.6g} before, and now {loss:.6g}")

    def _check(self, source: Source | None) -> Check:
        batch = self._first_that_runs(source or self._adapter.rows(self._trainer.get_train_dataloader()))
        with self._adapters_off_zero():
            typed = self._side([Cut.whole(batch)], self._typed)
            sketches = typed.take(1)[0].sketches
            if self._observer.any_rank(not any(own.any() for own in sketches.values())):
                raise Unmeasurable("the typed gradient is zero")
            is_tied = self._adapter.balances_experts() or self._comparer.is_added_aside(typed)
            plan, pieces = self._in_pieces(batch, typed)
            if is_tied:
                pieces = pieces._replace(objection="a router's loss balances the experts within each batch")
            found = {"pieces": pieces}
            if not pieces.objection and not plan.keeps_width:
                found["flags"] = self._by_flags(batch, typed)
            switched = self._typed
            if not self._adapter.checkpoints_under(switched) and not self._adapter.why_irreversible():
                found["checkpointing"] = self._switched(batch, typed, replace(switched, checkpointing=True))
                switched = replace(switched, checkpointing=not found["checkpointing"].objection)
            compare = functools.partial(self._switched, batch, typed)
            self._base = switched, is_tied
            reasons = ruled_out(self._adapter, balances_experts=is_tied)
            savers = SaverCheck(self._stepper, compare, {key: reasons[key] for key in reasons if key not in FOR_SPEED})
            savers.run(switched)
            self._comparer.must_follow_the_loss(typed)
        differences = {**{name: own.difference for name, own in found.items()}, **savers.differences}
        return Check(
            None if pieces.objection or self._adapter.why_unguarded() else plan.weighting,
            "flags" in found and not found["flags"].objection and self._stepper.merges_nothing and batch.can_collate,
            "checkpointing" not in found or not found["checkpointing"].objection,
            {name: float(f"{value:.2g}") for name, value in differences.items()},
            savers=savers.reasons,
            why_whole=pieces.objection,
            keeps_width=plan.keeps_width,
            moves_buffers=any(name.startswith("the buffer") for name in sketches) or self._moves_own_buffers(typed),
        )

    def _why_not_packed(self, batch: Batch, typed: Side, plan: Plan, differences: dict[str, float]) -> str:
        packed = self._side([Cut.whole(batch)], replace(plan, packing=True))
        differences["packing"], objection = packed_finding(self._comparer, typed, packed, is_hasty=True)
        return objection or ("" if self._stepper.packing.is_used else "its batches have no padding to leave out")

    def _first_that_runs(self, source: Source) -> Batch:
        failure: Exception = Unmeasurable("its collator takes none of the check's batches")
        for batch in samples_of(source, self._trainer.args.per_device_train_batch_size, self._comparer):
            try:
                self._first_loss = self._side([Cut.whole(batch)], self._typed).take(1)[0].loss
            except Exception as error:
                if self._observer.has_collectives or isinstance(error, Irreversible):
                    raise
                oom.described(error)
                oom.release()
                failure = error
            else:
                self.sample = batch
                return batch
        raise failure

    def _in_pieces(self, batch: Batch, typed: Side) -> tuple[Plan, Finding]:
        """The first weighting that agrees. Without one, the finding is that of the closest."""
        if batch.count < 2 or not (batch.can_collate or batch.can_slice):
            return self._typed, Finding(1.0, _NOT_CUT if batch.count > 1 else "it takes one row at a time")
        tried: dict[Any, Finding] = {}
        for keeps_width in (False, True) if batch.can_collate and batch.can_slice else (False,):
            for weighting in WEIGHTINGS:
                plan = replace(self._typed, weighting=weighting, keeps_width=keeps_width)
                cut = Cut.into(batch, uneven_groups(batch.count), plan)
                key = (keeps_width, *(piece.weight for piece in cut.pieces))
                if key not in tried:
                    tried[key] = self._comparer.compare(typed, self._side([cut], plan), is_hasty=True)
                    if not tried[key].objection:
                        return plan, tried[key]
        return self._typed, min(tried.values())

    def _by_flags(self, batch: Batch, typed: Side) -> Finding:
        """The trainer's own accumulation over the fewest equal parts."""
        size = divisors(batch.count)[1]
        parts = batch.cut([range(start, start + size) for start in range(0, batch.count, size)], keeps_width=False)
        cuts = [Cut.whole(Batch(inputs, size, self._stepper.reach)) for inputs in parts]
        return self._comparer.compare(typed, self._side(cuts, self._typed), is_hasty=True)

    def _switched(self, batch: Batch, typed: Side, plan: Plan) -> Finding:
        return self._comparer.compare(
            typed, self._side([Cut.whole(batch)], in_small_slices(plan, batch)), is_hasty=True
        )

    def _moves_own_buffers(self, typed: Side) -> bool:
        return any("_buffers" in path for path in typed.take(1)[0].changes)

    def _side(self, cuts: Sequence[Cut], plan: Plan) -> Side:
        return Side(self._observer, cuts, plan, self._calling)

    @contextlib.contextmanager
    def _calling(self, cuts: Sequence[Cut]) -> Iterator[Call]:
        with replaced(self._trainer.args, gradient_accumulation_steps=len(cuts)):
            _, call = self._adapter.fetch([cut.batch.inputs for cut in cuts])
            with self._adapter.micro_batch(is_last=False):
                yield call

    @contextlib.contextmanager
    def _adapters_off_zero(self) -> Iterator[None]:
        """At their zero start, half of them get no gradient."""
        noise = torch.randn(_NOISE, generator=torch.Generator().manual_seed(0)) * 0.02
        with contextlib.ExitStack() as undo:
            for weight in trained_weights(self._trainer):
                data = shard_of(weight).data
                is_adapter = len(getattr(weight, "ds_shape", weight.shape)) > 1 and data.numel() <= _LARGEST_ADAPTER
                if is_adapter and not sample_of(data).any() and not data.any():
                    undo.callback(data.copy_, torch.zeros((), dtype=data.dtype).expand(data.shape))
                    data.copy_(noise.to(data).repeat(data.numel() // len(noise) + 1)[: data.numel()].view(data.shape))
            yield
