"""Finds the lines that hold a cue without walking the text, and samples them in a flood."""

from __future__ import annotations

from typing import NamedTuple

_REACH = 2048
_MOST_CREDIT = 4096
_BYTES_PER_CREDIT = 16 << 10
_STRIDE = 16 << 10
_LAST = 4


class Hit(NamedTuple):
    start: int
    cue: int
    end: int


class Sieve:
    """Reading a line in Python costs as much as searching kilobytes, so lines are paid for with credit.

    Without credit it gives the first hit, one for each stride, and the last few: the newest state is what matters.
    """

    def __init__(self) -> None:
        self._credit = float(_MOST_CREDIT)

    def earn(self, size: int) -> None:
        self._credit = min(_MOST_CREDIT, self._credit + size / _BYTES_PER_CREDIT)

    @property
    def is_sampling(self) -> bool:
        return self._credit < 1

    def hits(self, text: bytes, cue: bytes, start: int = 0) -> list[Hit]:
        found: list[Hit] = []
        # A search for one byte is many times faster than a search for several.
        at = text.find(cue, start) if text.find(cue[-1:], start) >= 0 else -1
        while at >= 0:
            hit = _line_at(text, at)
            found.append(hit)
            if self.is_sampling:
                at = text.find(cue, hit.end + _STRIDE)
                if at < 0:
                    return found + self.last_hits(text, cue, hit.end)
            else:
                self._credit -= 1
                at = text.find(cue, hit.end)
        return found

    @staticmethod
    def last_hits(text: bytes, cue: bytes, start: int = 0) -> list[Hit]:
        found: list[Hit] = []
        end = len(text)
        while len(found) < _LAST and (at := text.rfind(cue, start, end)) >= 0:
            found.append(_line_at(text, at))
            end = found[-1].start
        return found[::-1]


def _line_at(text: bytes, cue: int) -> Hit:
    start = max(0, cue - _REACH)
    start = max(start, text.rfind(b"\n", start, cue) + 1)
    start = max(start, text.rfind(b"\r", start, cue) + 1)
    end = min(len(text), cue + _REACH)
    for separator in (b"\n", b"\r"):
        if (at := text.find(separator, cue, end)) >= 0:
            end = at
    return Hit(start, cue, end)
