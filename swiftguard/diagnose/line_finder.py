"""Finds the lines that hold a cue without walking the text, and samples them in a flood."""

from __future__ import annotations

Hit = tuple[int, int, int]  # where the line starts, where the cue is, where the line ends

_REACH = 2048
_MOST_CREDIT = 4096
_BYTES_PER_CREDIT = 64 << 10
_STRIDE = 128 << 10
_LAST = 3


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
        # A search for one byte is many times faster than a search for several.
        start = text.find(cue[:1], start)
        if start < 0 or text.find(cue[-1:], start) < 0:
            return []
        found = last_hits(text, cue, start)
        if len(found) == _LAST:
            stop = found[-1][0]
            while (at := text.find(cue, start, stop)) >= 0:
                found.append(_line_at(text, at))
                start = found[-1][2]
                if self.is_sampling:
                    start += _STRIDE
                else:
                    self._credit -= 1
        return found


def last_hits(text: bytes, cue: bytes, start: int = 0) -> list[Hit]:
    found: list[Hit] = []
    end = len(text)
    while len(found) < _LAST and (at := text.rfind(cue, start, end)) >= 0:
        hit = _line_at(text, at)
        found.append(hit)
        end = hit[0]
    return found


def _line_at(text: bytes, cue: int) -> Hit:
    start = cue - _REACH if cue > _REACH else 0
    start = text.rfind(b"\n", start, cue) + 1 or start
    start = text.rfind(b"\r", start, cue) + 1 or start
    end = cue + _REACH
    for separator in (b"\n", b"\r"):
        if (at := text.find(separator, cue, end)) >= 0:
            end = at
    return start, cue, end
