"""Finds the lines that hold a keyword without walking the text, and samples them in a flood."""

from __future__ import annotations

Hit = tuple[int, int, int]  # where the line starts, where the keyword is, where the line ends

_REACH = 2048
_MOST_CREDIT = 4096
_BYTES_PER_CREDIT = 64 << 10
_STRIDE = 128 << 10
_LAST = 3


class LineFinder:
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

    def hits(self, text: bytes, keyword: bytes, start: int = 0) -> list[Hit]:
        # A search for one byte is many times faster than a search for several.
        start = text.find(keyword[:1], start)
        if start < 0 or text.find(keyword[-1:], start) < 0:
            return []
        found = last_hits(text, keyword, start)
        if len(found) == _LAST:
            stop = found[-1][0]
            while (at := text.find(keyword, start, stop)) >= 0:
                found.append(_line_at(text, at))
                start = found[-1][2]
                if self.is_sampling:
                    start += _STRIDE
                else:
                    self._credit -= 1
        return found


def last_hits(text: bytes, keyword: bytes, start: int = 0) -> list[Hit]:
    found: list[Hit] = []
    end = len(text)
    while len(found) < _LAST and (at := text.rfind(keyword, start, end)) >= 0:
        hit = _line_at(text, at)
        found.append(hit)
        end = hit[0]
    return found


def _line_at(text: bytes, keyword: int) -> Hit:
    start = keyword - _REACH if keyword > _REACH else 0
    start = text.rfind(b"\n", start, keyword) + 1 or start
    start = text.rfind(b"\r", start, keyword) + 1 or start
    end = keyword + _REACH
    for separator in (b"\n", b"\r"):
        if (at := text.find(separator, keyword, end)) >= 0:
            end = at
    return start, keyword, end
