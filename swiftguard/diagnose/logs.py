"""A whole log in, a `Failure` or its JSON out."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any, BinaryIO

from swiftguard.core import GIB, Failure
from swiftguard.diagnose.scanner import Scanner

_CHUNK = 1 << 20
_SNIFFED = 512


def diagnose_stream(file: BinaryIO) -> Failure:
    scanner = Scanner()
    for chunk in _ascii_compatible_chunks(file):
        scanner.feed(chunk)
    scanner.finish()
    return scanner.failure


def diagnose_text(text: str) -> Failure:
    scanner = Scanner()
    scanner.feed(text.encode(errors="replace"))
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


def _ascii_compatible_chunks(file: BinaryIO) -> Iterator[bytes]:
    chunk = b""
    while len(chunk) < _SNIFFED and (more := file.read(_CHUNK)):
        chunk += more
    encoding = _wide_encoding(chunk[:_SNIFFED])
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    while chunk:
        yield decoder.decode(chunk).encode() if decoder else chunk
        chunk = file.read(_CHUNK)


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
