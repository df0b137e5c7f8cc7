"""The geometry of the charts. The templates draw it as SVG."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from swiftguard.core import GIB, MIB, Outcome
from swiftguard.runtime.shared.protocol import Row

_BINS = 40


@dataclass(frozen=True)
class Axis:
    title: str
    top: float
    ticks: list[tuple[float, str]]


@dataclass
class Chart:
    x_axis: Axis
    y_axis: Axis
    limit: int | None = None
    marks: list[dict[str, Any]] = field(default_factory=list)
    rules: list[tuple[float, str]] = field(default_factory=list)  # upright, each with its label
    trend: tuple[float, ...] = ()  # the two ends of a line

    width, height = 520, 260
    left, right, top, bottom = 58, 504, 16, 218  # of the area inside the axes

    def x(self, value: float) -> float:
        return round(self.left + (self.right - self.left) * value / self.x_axis.top, 1)

    def y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * value / self.y_axis.top, 1)


@dataclass(frozen=True)
class Point:
    """One batch, or one launch, against the memory that it took."""

    size: int
    peak: int | None
    label: str
    kind: str  # passed, chosen, evaluation, oom


def _axis(title: str, most: float, unit: int = 1, suffix: str = "", finest: float = 1) -> Axis:
    most = max(most / unit, finest)
    magnitude = 10 ** math.floor(math.log10(most / 5))
    step = max(finest, next(factor * magnitude for factor in (1, 2, 5, 10) if most / (factor * magnitude) <= 7))
    values = (index * step for index in range(int(most / step) + 1))
    return Axis(title, most * unit, [(value * unit, f"{value:,.10g}{suffix * bool(value)}") for value in values])


def _memory_axis(most: float) -> Axis:
    unit, suffix = (GIB, " GiB") if most >= GIB else (MIB, " MiB")
    return _axis("", most * 1.14, unit, suffix, finest=0.1)


def memory_by_size(points: Sequence[Point], limit: int | None, title: str) -> Chart | None:
    """An OOM has no peak: it is drawn on the limit."""
    most = max([limit or 0, *(point.peak or 0 for point in points)])
    if not points or not most:
        return None
    chart = Chart(_axis(title, max(point.size for point in points) * 1.12), _memory_axis(most), limit)
    labelled: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: point.kind not in ("chosen", "oom")):
        x, y = chart.x(point.size), chart.y((limit or most) if point.kind == "oom" else point.peak or 0)
        has_room = all(abs(x - other_x) > 56 or abs(y - other_y) > 14 for other_x, other_y in labelled)
        labelled += [(x, y)] * has_room
        chart.marks.insert(0, {"x": x, "y": y, "point": point, "has_label": has_room})
    chart.trend = _trend(chart, [point for point in points if point.kind in ("passed", "chosen")])
    return chart


def _trend(chart: Chart, points: Sequence[Point]) -> tuple[float, ...]:
    """A line up to the limit, if the points lie on one."""
    sizes, peaks = [point.size for point in points], [point.peak or 0 for point in points]
    if len(set(sizes)) < 3 or len(set(peaks)) < 3 or statistics.correlation(sizes, peaks) < 0.98:
        return ()
    slope, base = statistics.linear_regression(sizes, peaks)
    end = min(chart.x_axis.top, ((chart.limit or max(peaks)) - base) / slope)
    return (chart.x(0), chart.y(base), chart.x(end), chart.y(base + slope * end)) if base > 0 else ()


def memory_over_time(outcomes: Sequence[Outcome], is_oom: Callable[[Outcome], bool]) -> Chart | None:
    """The launches, one after another."""
    launches, start = [], 0.0
    for number, group in itertools.groupby(outcomes, key=lambda outcome: outcome.launch):
        own = list(group)
        samples = sorted({sample for outcome in own for sample in outcome.timeline})
        if samples:
            end = start + max(samples[-1][0], sum(outcome.seconds for outcome in own))
            shifted = [(start + seconds, used) for seconds, used in samples]
            launches.append((number, [*shifted, (end, samples[-1][1])], is_oom(own[-1])))
            start = end
    if not launches:
        return None
    limit = next((outcome.limit for outcome in reversed(outcomes) if outcome.limit), None)
    most = max(limit or 0, *(used for _, samples, _ in launches for _, used in samples))
    title, unit = ("seconds", 1) if start < 600 else ("minutes", 60) if start < 36_000 else ("hours", 3600)
    chart = Chart(_axis(title, start * 1.02, unit, finest=0.1), _memory_axis(most), limit)
    for number, samples, ran_out in launches:
        line = [(chart.x(seconds), chart.y(used)) for seconds, used in samples]
        chart.marks.append(
            {"line": " ".join(f"{x},{y}" for x, y in line), "from": line[0], "to": line[-1], "oom": ran_out}
        )
        chart.rules += [(line[0][0], f"#{number}")] * (len(launches) > 1)
    return chart


@dataclass(frozen=True)
class Sparkline:
    points: list[tuple[float, float | None]]  # one for each value; no height where that is missing
    least: float
    most: float

    width, height = 180, 32

    @property
    def path(self) -> str:
        """It is broken where a value is missing."""
        stretches = itertools.groupby(self.points, key=lambda point: point[1] is not None)
        return "".join("M" + "L".join(f"{x} {y}" for x, y in points) for is_known, points in stretches if is_known)


def sparkline(values: Sequence[float | None]) -> Sparkline | None:
    """The newest is at the right end. Its height spans at least a fifth of the largest, so that noise stays flat."""
    known = list(filter(None, values))
    if not known:
        return None
    least, most = min(known), max(known)
    scale = Sparkline.height / max(most - least, most / 5)
    gap = Sparkline.width / max(len(values) - 1, 6)
    places = (round(Sparkline.width - gap * back, 1) for back in reversed(range(len(values))))
    heights = (
        round(Sparkline.height / 2 - (value - (least + most) / 2) * scale, 1) if value else None for value in values
    )
    return Sparkline(list(zip(places, heights, strict=True)), least, most)


def row_lengths(rows: Sequence[Row], cut: int | None) -> Chart | None:
    """Counts are on a logarithmic scale, since the one long row is what matters."""
    if not rows:
        return None
    longest = max(row.length for row in rows)
    width = max(1, math.ceil(longest / _BINS))
    shift = (cut or 0) % width  # so that the cut falls between two bars
    counts: Counter[int] = Counter()
    for row in rows:
        counts[math.ceil((row.length - shift) / width)] += row.count
    decades = len(str(max(counts.values())))
    heights = Axis("", decades + 0.5, [(power + 0.4, f"{10**power:,}") for power in range(decades + 1)])
    chart = Chart(_axis("tokens in a row", max(longest + width, cut or 0) * 1.04), heights)
    for index, count in sorted(counts.items()):
        low, high = max(0, (index - 1) * width + shift), index * width + shift
        y = chart.y(math.log10(max(count, 1)) + 0.4)
        chart.marks.append(
            {
                "x": chart.x(low),
                "y": y,
                "width": max(1.0, round(chart.x(high) - chart.x(low) - 1.5, 1)),
                "height": round(chart.bottom - y, 1),
                "is_cut": cut is not None and high > cut,
                "label": f"{count:,} of {low + 1:,} to {high:,} tokens",
            }
        )
    if cut is not None:
        chart.rules.append((chart.x(cut), f"max_length {cut:,}"))
    return chart
