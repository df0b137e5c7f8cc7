"""A night's results.json, format 1, as its readers need it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swiftguard.core import UserError
from swiftguard.knobs import Settings
from swiftguard.report import wording
from swiftguard.runtime.codec import decode

FORMAT = 1
FILE_NAME = "results.json"
FITS, DOES_NOT_FIT, ERROR, UNSCHEDULABLE, TIMED_OUT = "fits", "does_not_fit", "error", "unschedulable", "timed_out"
CONCLUSIVE = (FITS, DOES_NOT_FIT)
STATUSES = (*CONCLUSIVE, ERROR, UNSCHEDULABLE, TIMED_OUT)


def read_results(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise UserError(f"{path} has format {document['format']}. Upgrade swiftguard to read it.")
        if all(
            isinstance(entry["job"], str) and isinstance(entry["target"], str) and entry["status"] in STATUSES
            for entry in document["results"]
        ):
            return document
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise UserError(f"{path} is not the results of a night, or is damaged. Check the path, or move the file away.")


def needs_attention(entry: Mapping[str, Any]) -> bool:
    return bool(entry.get("regressed")) or entry["status"] not in CONCLUSIVE


def settings_of(entry: Mapping[str, Any]) -> str:
    return wording.changes(decode(Settings, entry["settings"]), decode(Settings, entry["original"]))
