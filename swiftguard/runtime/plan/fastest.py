"""The fastest plan for settings that fit: the size of a piece, and how many layers it need not checkpoint."""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import Callable, Collection, NamedTuple

from ..shared.cost import BatchCost, piece_cost
from ..shared.knobs import Settings
from ..shared.plan import CHUNK, Budget, Plan
from ..shared.protocol import Batch, Row
from ..shared.search import MeasureRequest, Mode, Reading, Trial
from .forecast import MARGIN, Forecast
from .scaling import shaped, shrunk

_FIRST_TOKENS = 256
_GROWTH = 4  # from one measured piece to the next; its root where attention is eager
_WORTH_MEASURING = 1.1  # times the tokens of the last piece
_ALL_SPARED = (1 << 30, 1 << 30)
_SLICE_SHARE = 0.03  # of the limit, for a slice of the logits
_NOISE = 0.01  # of the limit: a batch may read so much higher under a plan, and that not cost the run its speed
_BYTES_PER_LOGIT = 10
_LARGEST_SLICE = 4096
_HEAP_BYTES = 24 << 20  # from 32 MiB on, glibc maps each block anew, and the kernel clears every page of it
_WIDTH_PER_POSITION = 8  # with a wider head, reading its weights for so few positions costs more than that


class _Device(NamedTuple):
    busy: int  # tokens in a piece; with fewer, it waits for Python
    ample: int  # more are no faster
    overhead: int  # see `Budget.overhead`


_CARD = _Device(2048, 16384, 512)
_STREAMING = _Device(8192, 8192, 4096)  # each piece fetches the weights, and a larger one leaves fewer resident
_CPU = _Device(256, 1024, 32)


class _Passed(NamedTuple):
    cost: BatchCost
    peak: int
    reach: int  # the tokens that would fill the room, if all that it took grew with them
    work: MeasureRequest


class Fast(NamedTuple):
    plan: Plan
    peak: int
    work: MeasureRequest  # that has this peak


class FastPlanner:
    """It measures only what is expected to fit, since an OOM may end the launch."""

    def __init__(
        self, forecast: Forecast, settings: Settings, peak: int, parts: Collection[str], run: Callable[[Trial], Reading]
    ) -> None:
        """`peak` is that of the settings. `parts` may be used: switches of a plan, "pieces" and "regrouping"."""
        side = forecast.predictor(settings)
        self._forecast = forecast
        self._settings = settings
        self._parts = parts
        self._run = run
        self._data = side.data
        self._device = _CPU if forecast.search.on_cpu else _STREAMING if settings.streamed_layers else _CARD
        # A model that fills most of the device leaves no headroom to any piece.
        self._room = max(forecast.room, min(peak, forecast.limit - (forecast.limit - side.resident) / 4))
        self._most = max(self._room, peak, min(peak + forecast.limit * _NOISE, forecast.budget(MARGIN)))
        self._resident = side.resident
        self._stranded = 2 if side.fragments else 1
        self._most_rows = settings.rows_per_step if "regrouping" in parts else forecast.search.original.batch_size
        self._growth = _GROWTH**0.5 if forecast.survey.eager_attention and not settings.attention else _GROWTH
        unsplit = settings.with_batch(1) if "pieces" in parts else settings
        self._heaviest = forecast.data(unsplit).batches(False)
        self._base = Plan(chunk=self._slice(peak)).with_switches(dict.fromkeys({*parts} - {"spared_layers"}, True))

    def find(self) -> Fast | None:
        spares = self._settings.checkpointing and "spared_layers" in self._parts and not self._settings.streamed_layers
        first = replace(self._base, spared=_ALL_SPARED if spares else None)
        piece = self._largest_piece(first, self._ample())
        if not spares or piece is None:
            return self._confirmed(self._base, piece or (self._busy_piece() if spares else None))
        low = min(piece.reach, int(piece.cost.tokens * self._growth))
        proven = piece.cost.tokens
        if piece.reach < min(self._device.busy, self._ample()):
            piece = self._busy_piece() or piece
        longest = self._most_tokens(piece)
        ways = [(proven, proven)]
        if longest <= low:
            ways.insert(0, (low, low))
        elif self._growth == _GROWTH and (checkpointed := self._measure(self._base, self._data.work(self._heaviest))):
            ways.insert(0, (low, max(low, checkpointed.reach)))
        found = (self._confirmed(replace(self._base, spared=way), piece) for way in dict.fromkeys(ways))
        return next(filter(None, found), None)

    def with_resident_layers(self, fast: Fast) -> Fast:
        """All was measured with every layer streamed. Those that the room then left can hold come back."""
        sizes = self._forecast.survey.resident_sizes
        spare = self._forecast.room - fast.peak - (fast.peak - self._resident) * (self._stranded - 1)
        count = next((count for count in range(1, len(sizes)) if sizes[count] <= spare), len(sizes) - 1)
        plan = replace(fast.plan, streamed_layers=count)
        passed = self._measure(plan, fast.work) if count < len(sizes) - 1 else None
        if passed is None:
            return fast._replace(plan=replace(plan, streamed_layers=len(sizes) - 1))
        return Fast(plan, passed.peak, fast.work)

    def _slice(self, peak: int) -> int:
        survey = self._forecast.survey
        vocabulary = survey.vocabulary or 1
        if self._device is _CPU:
            size = max(1, _HEAP_BYTES // (4 * vocabulary))
            return min(CHUNK, size) if size * _WIDTH_PER_POSITION >= survey.hidden_size else CHUNK
        size = int(self._forecast.limit * _SLICE_SHARE) // (_BYTES_PER_LOGIT * vocabulary)
        return CHUNK if peak > self._forecast.room else max(CHUNK, min(_LARGEST_SLICE, size // CHUNK * CHUNK))

    def _ample(self) -> int:
        """Few steps have twice the tokens of an ordinary one."""
        rows = self._data.ordinary_rows()
        ordinary = sum(row.length * row.sequences for row in rows) / len(rows) * self._most_rows
        return min(self._device.ample, ceil(2 * ordinary))

    def _busy_piece(self) -> _Passed | None:
        """With every layer checkpointed."""
        return self._largest_piece(self._base, min(self._device.busy, self._ample()))

    def _largest_piece(self, plan: Plan, wanted: int) -> _Passed | None:
        best = None
        tokens = min(_FIRST_TOKENS, wanted)
        while True:
            work = self._piece(tokens)
            if best and self._cost(work.batches[0]).tokens < best.cost.tokens * _WORTH_MEASURING:
                return best
            passed = self._measure(plan, work)
            if passed is None or passed.peak > self._room:
                return best
            best = passed
            tokens, last = min(wanted, passed.reach, int(tokens * self._growth)), tokens
            if tokens < last * _WORTH_MEASURING:
                return best

    def _piece(self, tokens: int) -> MeasureRequest:
        """The rows that take the most memory for so many tokens."""
        survey = self._forecast.survey
        pool = sorted(self._data.rows(False), key=lambda row: (sum(row.images), row.length), reverse=True)
        work = self._data.work()
        if self._cost((pool[0],)).tokens > tokens:
            work = shrunk(work, pool[0], max(1, tokens // pool[0].sequences), survey)
        rows: list[Row] = []
        for row in (shaped(own, work, survey) for own in pool for _ in range(min(own.count, self._most_rows))):
            if not rows or (len(rows) < self._most_rows and self._cost((*rows, row)).tokens <= tokens):
                rows.append(replace(row, opens_step=False))
        return replace(work, batches=(tuple(rows),))

    def _confirmed(self, plan: Plan, piece: _Passed | None) -> Fast | None:
        """On the heaviest rows, which run alone, and on the evaluation."""
        if "pieces" in self._parts:
            if piece is None:
                return None
            budget = Budget((self._limits(piece.cost),), None, self._device.overhead, "regrouping" in self._parts)
            plan = replace(plan, budget=budget)
        passed = self._measure(plan, self._data.work(self._heaviest, self._data.batches(True)))
        if passed is None or passed.peak > self._most:
            return None
        if piece and plan.budget and plan.spared and piece.cost.tokens > plan.spared[0]:  # it has not run so
            piece = self._measure(plan, self._piece(piece.cost.tokens))
            if piece is None or piece.peak > self._most:
                return None
        highest = piece if piece and piece.peak > passed.peak else passed
        # Then some piece, of a size between those that were measured, spares layers until the room is full.
        fills_the_room = plan.spared and self._most_tokens(piece) > plan.spared[0]
        return Fast(plan, max(highest.peak, int(self._room) if fills_the_room else 0), highest.work)

    def _most_tokens(self, piece: _Passed | None) -> int:
        """In that piece, or in one of the heaviest batches."""
        return max(piece.cost.tokens if piece else 0, *(self._cost(batch).tokens for batch in self._heaviest))

    def _limits(self, cost: BatchCost) -> tuple[int, ...]:
        """What takes no memory of its own under this plan must not keep rows apart."""
        if self._growth == _GROWTH:
            cost = cost._replace(attention=cost.tokens**2)
        if "chunked_loss" in self._parts or self._settings.chunked_loss:
            cost = cost._replace(logits=cost.tokens)
        return cost.drivers

    def _measure(self, plan: Plan, work: MeasureRequest) -> _Passed | None:
        work = replace(work, typical_batch=work.typical_batch[:1])
        reading = self._run(Trial(Mode.FAST, self._settings, "planning for speed", work, plan=plan))
        if reading.ran_out:
            return None
        self._resident = min(self._resident, *(max(measure.resident) for measure in reading.measures))
        passed = []
        for measure in (own for own in reading.measures if not own.evaluation):
            cost = self._cost(measure.batch)
            rise = max(1, max(measure.peaks) - self._resident) * self._stranded
            reach = int(cost.tokens * max(0, self._room - self._resident) / rise)
            passed.append(_Passed(cost, max(max(own.peaks) for own in reading.measures), reach, work))
        return min(passed, key=lambda own: own.reach)

    def _cost(self, rows: Batch) -> BatchCost:
        return piece_cost(rows, self._base.with_switches(vars(self._settings)), self._forecast.survey)
