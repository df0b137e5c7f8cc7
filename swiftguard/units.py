"""Sizes, durations and percentages, as people type and read them."""

from __future__ import annotations

import re

from swiftguard.core import GIB, MIB, UserError

_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d{1,9})?)\s*([a-z%]*)\s*", re.IGNORECASE)
_SIZE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def _quantity(text: str, units: dict[str, int]) -> float | None:
    match = _QUANTITY.fullmatch(text)
    if match is None or match[2].lower() not in units:
        return None
    return float(match[1]) * units[match[2].lower()]


def parse_size(text: str) -> int:
    size = _quantity(text, _SIZE_UNITS | {"": 1})
    if size is None or not MIB <= size < 1 << 60:
        raise UserError(
            f"{text!r} is not a size of 1 MiB or more. Write a number and a unit, such as 24GiB or 2600MiB."
        )
    return int(size)


def parse_duration(text: str) -> float:
    seconds = _quantity(text, _TIME_UNITS)
    if not seconds:
        raise UserError(f"{text!r} is not a duration. Write a number and a unit, such as 90s, 30m or 2h.")
    return seconds


def parse_percent(text: str) -> float:
    """The share, from 0 to 1."""
    percent = _quantity(text, {"": 1, "%": 1})
    if percent is None or percent > 100:
        raise UserError(f"{text!r} is not a percentage. Write a number from 0 to 100.")
    return percent / 100


def parse_headroom(text: str) -> float:
    share = parse_percent(text)
    if share == 1:
        raise UserError("the headroom must be under 100 percent, or nothing could fit.")
    return share


def format_size(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def to_gib(size: int | None) -> float | None:
    return None if size is None else round(size / GIB, 2)
