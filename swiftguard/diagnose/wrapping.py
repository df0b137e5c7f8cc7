"""Lines that a terminal, a pager or a mail program broke, put together again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from swiftguard.diagnose.lines import LONGEST_LINE, split_prefix
from swiftguard.diagnose.patterns import lazy
from swiftguard.diagnose.reports import read_report

_WIDTHS = range(60, 400)
_UNFINISHED_FRAME = lazy(r'File(?: ?"[^"]*(?:",?(?: ?line(?: ?\d+,?(?: ?in)?)?)?)?)? *$')
_FILLS_ITS_WIDTH = lazy(r"%\||[│┃╮╯|] *$")  # a bar or a box is drawn to the edge, and ends there
_BEGINS_A_LINE = lazy(r'  |File "|Traceback |[│┃╭╰]| ?\[[^\]]{4,}\]|\d{4}-\d\d-\d\d|.{0,40}%\|')


def unwrapped(lines: Sequence[str]) -> list[tuple[int, str]]:
    """Each line as it was printed, with the index of its first piece."""
    lines = [line.rstrip() for line in lines]  # a copy from a terminal may be padded, or not
    width = _width(lines)
    cuts = [at for at, line in enumerate(lines[:-1]) if _looks_cut(line, width)]
    margin = _margin([lines[at + step] for at in cuts for step in (0, 1)])
    whole = dict(enumerate(lines))
    for first in cuts:
        last = first
        while first in whole and last + 1 < len(lines) and len(whole[first]) < LONGEST_LINE:
            piece, rest = lines[last], lines[last + 1].removeprefix(margin)
            if not (_looks_cut(piece, width) or _is_unfinished_frame(whole[first])) or _stands_alone(rest):
                break
            # A shorter piece was broken at a space, or has lost the space at its end, unless that was inside a path.
            is_mid_word = len(piece) >= width > 0 or whole[first].count('"') == 1
            whole[first] += rest if is_mid_word else f" {rest}"
            last += 1
            del whole[last]
    return list(whole.items())


def _width(lines: Sequence[str]) -> int:
    """A length that several lines have, and fewer exceed. 0 if there is none."""
    lengths = Counter(len(line) for line in lines if len(line) >= _WIDTHS.start and not _FILLS_ITS_WIDTH().search(line))
    longer = 0
    for length, count in sorted(lengths.items(), reverse=True):
        if length in _WIDTHS and count > max(1, longer):
            return length
        longer += count
    return 0


def _margin(lines: Sequence[str]) -> str:
    """What a collector put before every piece."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*lines, strict=False))
    return split_prefix("".join(column[0] for column in columns))[0]


def _looks_cut(line: str, width: int) -> bool:
    is_full = width > 0 and abs(width - len(line)) <= 1 and not _FILLS_ITS_WIDTH().search(line)
    return is_full or _is_unfinished_frame(line)


def _is_unfinished_frame(line: str) -> bool:
    return "  File" in line and bool(_UNFINISHED_FRAME().search(line))


def _stands_alone(line: str) -> bool:
    return bool(_BEGINS_A_LINE().match(line)) or read_report(line) is not None
