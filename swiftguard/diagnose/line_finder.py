"""Finds the lines that hold a keyword without reading every line, and samples them when there are too many."""

from __future__ import annotations

Hit = tuple[int, int, int]  # where the line starts, where the keyword is, where the line ends

_REACH = 2048
_MOST_LINES = 4096
_BYTES_PER_LINE = 64 << 10  # this much output adds one line to the budget
_STRIDE = 128 << 10
_LAST = 3


class LineFinder:
    """Reading a line in Python costs as much as searching kilobytes, so there is a budget of lines.

    With none left it gives the first hit, one for each stride, and the last few: the newest state is what matters.
    """

    def __init__(self) -> None:
        self._budget = float(_MOST_LINES)

    def add_budget(self, size: int) -> None:
        self._budget = min(_MOST_LINES, self._budget + size / _BYTES_PER_LINE)

    @property
    def is_sampling(self) -> bool:
        return self._budget < 1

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
                    self._budget -= 1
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
