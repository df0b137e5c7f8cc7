"""What the page of a night shows: the jobs × targets grid, with regressions first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from swiftguard.core import Command
from swiftguard.report import results, wording

_TONES = {results.FITS: "good", results.DOES_NOT_FIT: "warn", results.UNSCHEDULABLE: "idle"}


def night_page(document: Mapping[str, Any]) -> dict[str, Any]:
    cells = [_cell(number, entry) for number, entry in enumerate(document["results"])]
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
        "failures": [cell for cell in cells if results.needs_attention(cell) and not cell["regressed"]],
        "counts": [(status.replace("_", " "), counts[status]) for status in results.STATUSES],
    }


def _urgency(cell: Mapping[str, Any]) -> int:
    return 0 if cell["regressed"] else 1 if results.needs_attention(cell) else 2


def _cell(number: int, entry: Mapping[str, Any]) -> dict[str, Any]:
    command = entry.get("command") and Command(tuple(entry["command"]), entry.get("env") or {})
    shown = {
        "anchor": f"search-{number}",
        "label": entry["status"].replace("_", " "),
        "tone": _TONES.get(entry["status"], "bad"),
        "changes": entry.get("settings") and results.settings_of(entry),
        "losses": results.losses_of(entry),
        "line": command and wording.shell_line(command),
    }
    return defaultdict(lambda: None, {**entry, **shown})  # results of earlier releases lack some keys
