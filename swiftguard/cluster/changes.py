"""What has changed for one job and target since the last night. Both nights are entries of results.json."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from swiftguard.core import MIB
from swiftguard.report import wording
from swiftguard.report.results import CONCLUSIVE, DOES_NOT_FIT, FITS, LOSSES
from swiftguard.runtime.shared.knobs import KNOBS
from swiftguard.units import format_size

Entry = Mapping[str, Any]

MORE_MEMORY = 0.05
_NOISE = 8 * MIB
_ESTIMATE_NOISE = 0.05  # an estimate of the tokens rests on as many rows as there was time to encode
_MEASURED = ("status", "settings", "evidence", "peak_bytes", *LOSSES, "versions")


def last_measured(entry: Entry | None) -> Entry | None:
    """A night that ended in an error measured nothing, so the one before it is still the standard."""
    if entry is not None and entry["status"] in CONCLUSIVE:
        return {key: entry.get(key) for key in _MEASURED}
    return entry and entry.get("last_measured")


def compare(before: Entry | None, now: Entry) -> tuple[str | None, bool]:
    """The change in words, and whether it is a regression."""
    if before is None:
        return "new", False
    measured = last_measured(before) or {}
    worse, other = [], []
    if now["status"] == DOES_NOT_FIT and measured.get("status") == FITS:
        worse.append("no longer fits")
    elif now["status"] not in CONCLUSIVE and before["status"] == FITS:
        worse.append(f"no longer has a recipe: {now['status']}")
    elif now["status"] != before["status"]:
        other.append(f"now {now['status']}, was {before['status']}")
    if now["status"] == FITS == measured.get("status"):
        worse += _costs(measured, now)
        if not worse and (moved := _moved(measured["settings"], now["settings"])):
            other.append(f"settings changed: {', '.join(moved.values())}")
    versions = before.get("versions") or measured.get("versions")
    if versions and now["versions"] and (moved := _moved(versions, now["versions"], "absent")):
        other.append(f"versions moved: {', '.join(moved.values())}")
    return "; ".join((*worse, *other)) or None, bool(worse)


def _costs(before: Entry, now: Entry) -> Iterator[str]:
    moved, settings = _moved(before["settings"], now["settings"]), now["settings"]
    # A smaller value that the command itself asks for is the user's choice, not the search's.
    leaner = [
        text
        for knob, text in moved.items()
        if knob in KNOBS
        and KNOBS[knob].saves
        and KNOBS[knob].is_leaner(settings.get(knob), before["settings"].get(knob))
        and settings.get(knob) != now["original"].get(knob)
    ]
    if leaner:
        yield f"needs smaller settings: {', '.join(leaner)}"
    old, new = before["peak_bytes"], now["peak_bytes"]
    is_comparable = old and new and before["evidence"] == now["evidence"] and (leaner or not moved)
    if is_comparable and new - old > max(MORE_MEMORY * old, _NOISE):
        yield f"needs {new / old - 1:.0%} more memory: {format_size(old)} → {format_size(new)}"
    for key, (_, words) in LOSSES.items():
        is_estimated = key in ("tokens_lost", "frames_dropped") and now.get("tokens_are_estimated")
        noise = _ESTIMATE_NOISE if is_estimated else 0
        if before.get(key) is not None and (now.get(key) or 0) > before[key] * (1 + noise):
            yield f"{words}: {before[key]:,} → {now[key]:,}"


def _moved(old: Entry, new: Entry, missing: object = False) -> dict[str, str]:
    pairs = {name: (old.get(name, missing), new.get(name, missing)) for name in {**old, **new}}
    return {name: f"{name} {wording.value(a)} → {wording.value(b)}" for name, (a, b) in pairs.items() if a != b}
