"""The micro-batch that a recipe may name after rescues, from the pieces that have run."""

from __future__ import annotations

from operator import le
from typing import Sequence

from ..shapes import tokens_in
from ..shared.cost import cost_of, divisors
from ..shared.plan import Plan
from ..shared.protocol import Row
from ..step.pieces import Cut
from ..step.splitter import Splitter
from ..trainers.hf import TrainerAdapter
from .meters import held_outside
from .survey import frees_gradients

_SMALL_MASK = 1 << 25  # pairs of tokens. Fused attention keeps nothing else for each of them
_A_NEIGHBOUR = 512 << 20  # more than a process adds outside its allocator after its first step

Drivers = Sequence[int]


class Proven:
    """A size holds if that many of each split batch's longest rows weigh no more than some piece that has run.

    The piece with the longest row says little: it is kept small to save padding, or because a neighbour took memory.
    """

    def __init__(self, adapter: TrainerAdapter, splitter: Splitter) -> None:
        self._splitter = splitter
        self._is_eager = adapter.has_eager_attention()
        self._first_is_lighter = frees_gradients(adapter)
        self._sizes = divisors(adapter.trainer.args.per_device_train_batch_size)
        self._device = adapter.trainer.args.device
        self._steps = 0
        self._most_tokens = 0
        self._passed: list[Drivers] = []
        self._outside = 0  # when the last of them passed
        self._needed: dict[int, Drivers] = {}  # by size
        self._fewest: int | None = None  # rows in a piece with its batch's longest

    @property
    def rows(self) -> int | None:
        """None until an OOM has forced a split."""
        held = (size for size, needed in self._needed.items() if any(all(map(le, needed, own)) for own in self._passed))
        return self._fewest and max([self._fewest, *held])

    def note_an_oom(self) -> None:
        """What passed before holds only if a neighbour is to blame. Else the training itself may have grown."""
        if not self._passed or held_outside(self._device) < self._outside + _A_NEIGHBOUR:
            self._most_tokens = 0
            self._passed = []

    def note(self, cuts: Sequence[Cut], plan: Plan) -> None:
        """The batches of a step that has passed."""
        self._steps += 1
        has_its_state = self._steps > 1  # the optimizer makes it after the first
        pieces = [(cut, piece) for cut in cuts for piece in cut.pieces if piece.weight and has_its_state]
        for cut, piece in pieces[self._first_is_lighter :]:
            if tokens_in(piece.inputs) > self._most_tokens:
                self._most_tokens = tokens_in(piece.inputs)
                shapes = self._splitter.shapes(cut.batch, plan)
                if own := [row for row in shapes if not piece.places or row.index in piece.places]:
                    self._passed.append(self._drivers(own))
                    self._outside = held_outside(self._device)
        for cut in (cut for cut in cuts if not cut.is_whole and plan.tokens is not None):
            self._fewest = min(len(cut.pieces[0].places), self._fewest or cut.batch.count)
            longest_first = sorted(self._splitter.shapes(cut.batch, plan), key=lambda row: -row.length)
            for size in self._sizes:
                own_needs = self._drivers(longest_first[:size])
                self._needed[size] = list(map(max, own_needs, self._needed.get(size, own_needs)))

    def _drivers(self, rows: Sequence[Row]) -> Drivers:
        cost = cost_of(tuple(rows), self._splitter.collation)
        return (cost if self._is_eager or cost.attention > _SMALL_MASK else cost._replace(attention=0)).drivers
