"""A whole log in, a `Failure` or its JSON out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, BinaryIO

from swiftguard.core import GIB, Failure
from swiftguard.diagnose.scanner import Scanner


def diagnose_stream(file: BinaryIO) -> Failure:
    from swiftguard.diagnose.formats import printed_output  # a supervised run does not wait for its imports

    return _diagnose(printed_output(file))


def diagnose_text(text: str) -> Failure:
    return _diagnose([text.encode(errors="replace")])


def _diagnose(chunks: Iterable[bytes]) -> Failure:
    scanner = Scanner()
    for chunk in chunks:
        scanner.feed(chunk)
    scanner.finish()
    return scanner.failure


def as_json(failure: Failure) -> dict[str, Any]:
    return {
        "kind": failure.kind.value,
        "phase": failure.phase.value if failure.phase else None,
        "requested_gib": _in_gib(failure.requested),
        "capacity_gib": _in_gib(failure.capacity),
        "step": failure.step,
        "advice": failure.advice,
        "message": failure.message or None,
    }


def _in_gib(size: int | None) -> float | None:
    if size is None:
        return None
    return round(size / GIB, 2) or float(f"{size / GIB:.2g}")
