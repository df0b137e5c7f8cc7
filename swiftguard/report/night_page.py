"""What the page of a night shows: the jobs × targets grid, with regressions first, and past nights."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from swiftguard.core import Command
from swiftguard.report import charts, results, wording
from swiftguard.store.files import is_stream
from swiftguard.units import format_size

_TONES = {results.FITS: "good", results.DOES_NOT_FIT: "warn", results.UNSCHEDULABLE: "idle"}
_RAY_ID = re.compile("[0-9a-f]{56}")  # which earlier releases stored in the place of a host's name


def night_page(document: Mapping[str, Any], folder: Path, page: Path) -> dict[str, Any]:
    """The results lie in `folder`, and are to be shown at `page`."""
    entries = ({"date": document.get("date"), **entry} for entry in document["results"])
    cells = [_cell(number, entry, _link(entry, folder, page)) for number, entry in enumerate(entries)]
    rows: dict[str, dict[str, dict[str, Any]]] = {}
    for cell in cells:
        rows.setdefault(cell["job"], {})[cell["target"]] = cell
    counts = Counter(cell["status"] for cell in cells)
    return {
        "date": str(document.get("date", "")),
        "targets": list(dict.fromkeys(cell["target"] for cell in cells)),
        "rows": sorted(rows.items(), key=lambda row: min(map(_urgency, row[1].values()))),
        "cells": sorted(cells, key=_urgency),
        "regressions": [cell for cell in cells if cell["regressed"]],
        "broken": list(filter(results.is_broken, cells)),
        "failures": [cell for cell in cells if results.needs_attention(cell) and not cell["regressed"]],
        "counts": [(status.replace("_", " "), counts[status]) for status in results.STATUSES],
    }


def _urgency(cell: Mapping[str, Any]) -> int:
    return 0 if cell["regressed"] else 1 if results.needs_attention(cell) else 2


def _link(entry: Mapping[str, Any], folder: Path, page: Path) -> str | None:
    """To its recipe, or else its last good one. It is relative, so that the folder can be moved, or served."""
    stored = Path(entry.get("recipe") or entry.get("last_good_recipe") or "")
    path = next(filter(os.path.isfile, (folder / "recipes" / stored.name, stored)), None)
    if path is None:
        return None
    return path.resolve().as_uri() if is_stream(page) else quote(os.fsencode(os.path.relpath(path, page.parent)))


def _speed(key: str, figure: float) -> str:
    return f"{wording.rounded(figure)} {results.SPEEDS[key]}"


def _night(night: Mapping[str, Any]) -> dict[str, Any]:
    timed = next((key for key in results.SPEEDS if night[key]), None)
    shown = {
        "day": str(night["date"] or "")[:16].replace("T", " "),
        "host": _RAY_ID.sub("", night["node"] or ""),
        "timed": timed,
        "speed": _speed(timed, night[timed]) if timed else "",
    }
    return {**night, **shown}


def _over_nights(nights: list[dict[str, Any]], key: str, words: Callable[[Any], str]) -> dict[str, Any] | None:
    line = charts.sparkline([night[key] for night in nights])
    if line is None:
        return None
    figures = [words(night[key]) if night[key] else None for night in nights]
    return {"key": key, "line": line, "figures": figures, "range": (words(line.least), words(line.most))}


def _cell(number: int, entry: Mapping[str, Any], link: str | None) -> dict[str, Any]:
    command = entry.get("command") and Command(tuple(entry["command"]), entry.get("env") or {})
    nights = list(map(_night, results.nights_of(entry)))
    timed = next((night["timed"] for night in reversed(nights) if night["timed"]), None)  # a line has one unit
    shown = {
        "anchor": f"search-{number}",
        "label": entry["status"].replace("_", " "),
        "tone": "bad" if results.is_broken(entry) else _TONES.get(entry["status"], "bad"),
        "link": link,
        "host": nights[-1]["host"],
        "speed": nights[-1]["speed"],
        "nights": nights,
        "peaks": _over_nights(nights, "peak_bytes", format_size),
        "speeds": timed and _over_nights(nights, timed, partial(_speed, timed)),
        "changes": entry.get("settings") and results.settings_of(entry),
        "losses": results.losses_of(entry),
        "line": command and wording.shell_line(command),
    }
    return defaultdict(lambda: None, {**entry, **shown})  # results of earlier releases lack some keys
