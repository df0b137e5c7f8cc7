"""The host memory of a launch on emulated cards."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from swiftguard.supervise.nvml import Gpu

_SAMPLE_SECONDS = 0.005


class HostWatch:
    """What its processes hold at the start, and the most that the ranks then add.

    Nothing is written to a tensor that leaves an emulated card, so it shows in the data segment alone.
    """

    def __init__(self, processes: Sequence[psutil.Process], gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._resident = 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                self._resident += process.memory_full_info().pss
        self._ranks = [process for process in processes if self._on_the_cards(process)]
        self._at_the_start = [self._beside_the_cards(rank) for rank in self._ranks]
        self._most = self._at_the_start
        self._is_over = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    @property
    def peak(self) -> int:
        return self._resident + sum(self._most) - sum(self._at_the_start)

    def __enter__(self) -> HostWatch:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._is_over.wait(_SAMPLE_SECONDS):
            self._most = list(map(max, self._most, map(self._beside_the_cards, self._ranks)))

    def _beside_the_cards(self, rank: psutil.Process) -> int:
        """An emulated card's memory is part of the data segment, and may change between two readings."""
        before = self._on_the_cards(rank)
        try:
            data: int = rank.memory_info().data
        except psutil.Error:
            return 0
        after = self._on_the_cards(rank)
        return data - after if before == after > 0 else 0

    def _on_the_cards(self, process: psutil.Process) -> int:
        return sum(gpu.processes().get(process.pid, 0) for gpu in self._gpus)
