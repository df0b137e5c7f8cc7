"""A night's results.json, format 1, as its readers need it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swiftguard.core import UserError
from swiftguard.report import wording
from swiftguard.runtime.shared.codec import decode
from swiftguard.runtime.shared.knobs import Settings

FORMAT = 1
FILE_NAME = "results.json"
FITS, DOES_NOT_FIT, ERROR, UNSCHEDULABLE, TIMED_OUT = "fits", "does_not_fit", "error", "unschedulable", "timed_out"
CONCLUSIVE = (FITS, DOES_NOT_FIT)
STATUSES = (*CONCLUSIVE, ERROR, UNSCHEDULABLE, TIMED_OUT)
SPEEDS = {"tokens_per_second": "tokens/s", "seconds_per_step": "s/step"}  # an entry has one at most
_OF_A_NIGHT = ("date", "status", "evidence", "peak_bytes", "limit_bytes", *SPEEDS, "node")
# What a recipe loses: for the key of each count, that of its whole, and the words for a rise.
LOSSES = {
    "rows_lost": ("of_rows", "loses more rows"),
    "tokens_lost": ("of_tokens", "loses more tokens"),
    "images_scaled": ("of_images", "scales more images"),
    "frames_dropped": ("of_frames", "drops more frames"),
}


def read_results(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise UserError(f"{path} has format {document['format']}. Upgrade swiftguard to read it.")
        if all(
            isinstance(entry["job"], str)
            and isinstance(entry["target"], str)
            and all(night["status"] in STATUSES for night in nights_of(entry))
            for entry in document["results"]
        ):
            return document
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise UserError(f"{path} is not the results of a night, or is damaged. Check the path, or move the file away.")


def last_results(folder: Path) -> dict[str, Any]:
    """Of an output folder, which may be new."""
    return read_results(folder / FILE_NAME) if (folder / FILE_NAME).exists() else {"format": FORMAT, "results": []}


def nights_of(entry: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Oldest first, and up to its own."""
    return [{key: night.get(key) for key in _OF_A_NIGHT} for night in (*entry.get("history", ()), entry)]


def is_broken(entry: Mapping[str, Any]) -> bool:
    """It must fit, and has no recipe."""
    return bool(entry.get("must_fit")) and entry["status"] != FITS


def needs_attention(entry: Mapping[str, Any]) -> bool:
    return bool(entry.get("regressed")) or is_broken(entry) or entry["status"] not in CONCLUSIVE


def counts_of(recipe: Mapping[str, Any]) -> dict[str, int | None]:
    """None where there is no recipe, or it could not be counted."""
    loss = recipe.get("data_loss", {})
    kinds = recipe.get("data_loss_kinds", {})
    unnamed = 0 if recipe else None  # a recipe names only the kinds that it loses
    return {
        "rows_lost": loss.get("rows"),
        "of_rows": loss.get("of"),
        "tokens_lost": loss.get("tokens"),
        "of_tokens": loss.get("of_tokens"),
        "tokens_are_estimated": kinds.get("tokens_are_estimated", False),
        "images_scaled": kinds.get("images_scaled", unnamed),
        "of_images": kinds.get("images"),
        "frames_dropped": kinds.get("frames_dropped", unnamed),
        "of_frames": kinds.get("frames"),
    }


def losses_of(entry: Mapping[str, Any]) -> list[str]:
    """Results of earlier releases count only rows."""
    lines = []
    for key, (whole, _) in LOSSES.items() if entry["status"] == FITS else ():
        words = key.replace("_", " ")
        count = entry.get(key, 0)
        if count is None:
            lines.append(f"{words}: not counted")
        elif count:
            share = f" of {entry[whole]:,} ({count / entry[whole]:.1%})" if entry.get(whole) else ""
            lines.append(f"{words}: {count:,}{share}")
    return lines


def keeps_all(entry: Mapping[str, Any]) -> bool:
    """Whether it fits with all of its data."""
    return entry["status"] == FITS and not losses_of(entry)


def settings_of(entry: Mapping[str, Any]) -> str:
    settings = decode(Settings, entry["settings"])
    original = decode(Settings, entry["original"])
    parts = [f"without {name}" for name in entry.get("left_out", ())]
    if settings.changes_from(original) or not parts:
        parts.append(wording.changes(settings, original))
    return ", ".join(parts)
