"""Telling the user what lower data limits lose, and where those rows are."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import replace
from itertools import zip_longest

from swiftguard.core import GIB, DataLoss, Job, Verdict
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Row

_ROWS_NAMED = 5


def tell_data_loss(console: Console, job: Job, verdict: Verdict, original: Settings) -> None:
    assert verdict.settings is not None
    for line in wording.data_loss(job, original, verdict.settings, verdict.loss):
        console.warn(f"the data changes: {line}")
    for place, row in zip_longest(verdict.loss.places, verdict.loss.examples[: len(verdict.loss.places)]):
        console.say(f"  {place}" + (f': "{row.text[:40]}…"' if row and row.text else ""))


def with_places(loss: DataLoss, job: Job) -> DataLoss:
    """They hold none of a row's words, so they may be stored and exported."""
    places = (
        f"{_place(row, job)}, {row.length:,} tokens" + f", and {row.count - 1} like it" * (row.count > 1)
        for row in loss.examples[:_ROWS_NAMED]
    )
    return replace(loss, places=loss.places or tuple(places))


def _place(row: Row, job: Job) -> str:
    """The trainer numbers rows after shuffling them, so the file's own line is found by the row's words."""
    spellings = {
        json.dumps(row.text, ensure_ascii=ascii_only)[1:-1].encode(errors="replace") for ascii_only in (True, False)
    }
    for path in job.inputs if len(row.text) > 20 else ():
        with contextlib.suppress(OSError):
            if path.lower().endswith((".jsonl", ".json", ".csv", ".txt")) and os.path.getsize(path) < GIB:
                with open(path, "rb") as file:
                    long_lines = ((number, line) for number, line in enumerate(file, start=1) if len(line) > row.length)
                    for number, line in long_lines:
                        if any(spelling in line for spelling in spellings):
                            return f"{wording.short_path(path)}, line {number}"
    return f"row {row.index} in the trainer's order"
