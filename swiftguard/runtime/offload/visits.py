"""Which of a model's matrices are on the card: those of its resident layers, and of two that visit."""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch

from .streamers import LOADED
from .weight_store import STORE, is_mapped, on_the_host


class Matrix:
    def __init__(self, streamer: Streamer, layer: int, value: Any) -> None:
        self.streamer = streamer
        self.layer = layer
        self.on_card: Any = None
        self._arrival: Any = None  # the event at the end of its copy
        self.keep(value)
        streamer.layers[layer].add(self)

    def __del__(self) -> None:
        self.leave()

    def __deepcopy__(self, memo: dict[int, Any]) -> Matrix:
        self._wait()
        twin = copy.copy(self)
        twin.on_card = None
        twin.streamer = copy.deepcopy(self.streamer, memo)
        twin.streamer.layers[self.layer].add(twin)
        return twin

    @property
    def host(self) -> Any:
        return self._unpinned if self._pinned is None else self._pinned

    def keep(self, value: Any) -> None:
        """What it is from now on."""
        self._unpinned = on_the_host(value)
        self._pinned: Any = None

    def unpin(self) -> None:
        if self._unpinned is not None:
            self._pinned = None

    def fetch(self, side: Any, *, is_a_visit: bool) -> None:
        """The memory is the computing stream's, and new each time: a view of an earlier visit is never overwritten."""
        if self.on_card is not None:
            return
        with torch.inference_mode(False):  # it may outlast an evaluation
            on_card = torch.empty_like(self.host, device=self.streamer.device)
            side.wait_stream(torch.cuda.current_stream(self.streamer.device))
            with torch.cuda.stream(side):
                on_card.copy_(self.host, non_blocking=True)
                self._arrival = side.record_event()
                self.on_card = on_card
                if is_a_visit and self._pinned is None:
                    self._pin()

    def _pin(self) -> None:
        """At its first visit, so that a layer that turns out to stay is not pinned for nothing."""
        self._pinned = STORE.pinned_copy(self.on_card)
        if self._pinned is not None and not is_mapped(self._unpinned):
            self._unpinned = None

    def arrived(self) -> Any:
        self.streamer.turn_to(self)
        self._wait()
        return self.on_card

    def leave(self) -> None:
        self._wait()  # so that the allocator may hand its memory out again at once
        self.on_card = None

    def _wait(self) -> None:
        if self._arrival is not None:
            torch.cuda.current_stream(self.streamer.device).wait_event(self._arrival)
            self._arrival = None


class Streamer:
    """Of one model. A matrix comes when it is first used, so an OOM falls in a step, which can be done again."""

    def __init__(self, device: Any, depth: int) -> None:
        self.device = device
        self.layers: list[weakref.WeakSet[Matrix]] = [weakref.WeakSet() for _ in range(depth)]
        self._streamed = self._spread(depth)
        self._visitors: list[int] = []  # the layer at work, and the one beside it
        self._place: tuple[int, bool] | None = None
        self._side = torch.cuda.Stream(device)
        LOADED.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Streamer:
        twin = Streamer(self.device, len(self.layers))
        twin.turn(len(self._streamed))
        return twin

    def _spread(self, count: int) -> list[int]:
        """Evenly, so that the resident layers between two give a copy more time."""
        depth = len(self.layers)
        count = min(count, depth)
        return [layer for layer in range(depth) if (layer + 1) * count // depth > layer * count // depth]

    def resident_size(self, count: int) -> int:
        streamed = self._spread(count)
        return sum(
            own.host.nbytes for number, layer in enumerate(self.layers) if number not in streamed for own in layer
        )

    def turn(self, count: int) -> None:
        if min(count, len(self.layers)) == len(self._streamed):
            return
        self._streamed = self._spread(count)
        self._visitors = []
        self._place = None
        for number, layer in enumerate(self.layers):
            for matrix in layer:
                matrix.leave() if number in self._streamed else matrix.unpin()

    def turn_to(self, matrix: Matrix) -> None:
        """It is fetched, if need be. So is the next streamed layer, while this one computes."""
        place = matrix.layer, torch._C._current_graph_task_id() != -1
        if place != self._place:
            self._place = None
            self._move(*place)
            self._place = place
        matrix.fetch(self._side, is_a_visit=matrix.layer in self._streamed)

    def _move(self, layer: int, is_backward: bool) -> None:
        order = self._streamed[::-1] if is_backward else self._streamed
        ahead = [own for own in order if (own <= layer if is_backward else own >= layer)]
        wanted = ahead[:2] if layer in ahead else ahead[:1]
        visitors = list(dict.fromkeys([*wanted, *self._visitors]))  # a pass turns round where the last ones are
        for number in visitors[2:]:
            for matrix in self.layers[number]:
                matrix.leave()
        self._visitors = visitors[:2]
        for number in dict.fromkeys([layer, *wanted]):
            for matrix in self.layers[number]:
                matrix.fetch(self._side, is_a_visit=number in self._streamed)
