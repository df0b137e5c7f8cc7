"""A log as it was saved (compressed, in another encoding, or inside JSON), to the UTF-8 that the program printed."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from charset_normalizer import from_bytes
from filetype import guess_extension

from swiftguard.core import MIB, UserError

Chunks = Iterator[bytes]

_CHUNK = MIB
_OPENERS: dict[str, Callable[[Any], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_UNPACKERS = {"zst": "zstdcat", "zip": "unzip -p", "lz4": "lz4cat", "7z": "7z e -so"}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030"]
_NOTEBOOK = rb'\s*\{\s*"(?:cells|metadata|nbformat)"'
_LARGEST_NOTEBOOK = 256 * MIB
_LINE_KEYS = ("log", "MESSAGE", "message", "textPayload")  # Docker, journald, and the clouds' collectors
_EXPORT = rb'\s*(?:\[\s*\{|\{\s*"events")'  # the clouds' command lines print one array of records
_EXPORTED_LINE = rb'"(?:%s)": ?"[^"\\]*(?:\\.[^"\\]*)*"' % "|".join(_LINE_KEYS).encode()
_DOCKER_PIECE = 16 << 10  # Docker cuts a longer line into several records


def printed_output(file: BinaryIO) -> Chunks:
    return _with_controls(_out_of_json(_in_utf8(_decompressed(iter(lambda: file.read(_CHUNK), b"")))))


def _with_controls(chunks: Chunks) -> Chunks:
    """rsyslog, and so SageMaker, writes a control character as `#` and its octal number."""
    head, chunks = _peek(chunks)
    if not re.search(rb"#015.{0,80}%\||#033\[", head):
        return chunks
    return (chunk.replace(b"#015", b"\r").replace(b"#033", b"\x1b") for chunk in chunks)


def _out_of_json(chunks: Chunks) -> Chunks:
    head, chunks = _peek(chunks)
    if re.match(_NOTEBOOK, head):
        return _notebook_outputs(chunks)
    if re.match(_EXPORT, head) and re.search(_EXPORTED_LINE, head):
        return _unwrapped_lines(chunks, _exported_lines)
    if any(_line_in(line) is not None for line in re.split(rb"[\r\n]+", head, maxsplit=3)[:3]):
        return _unwrapped_lines(chunks if b"\n" in head else (chunk.replace(b"\r", b"\n") for chunk in chunks))
    return chunks


def _peek(chunks: Chunks) -> tuple[bytes, Chunks]:
    """The first bytes, and all the chunks again."""
    head = bytearray()
    while len(head) < _CHUNK and (chunk := next(chunks, None)) is not None:
        head += chunk
    return bytes(head), itertools.chain([bytes(head)], chunks)


class _Reader(io.RawIOBase):
    """Chunks as a file."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _decompressed(chunks: Chunks) -> Chunks:
    head, chunks = _peek(chunks)
    form = guess_extension(head)
    if form in _UNPACKERS:
        raise UserError(f"the log is packed. Pipe it in: {_UNPACKERS[form]} LOG | swiftguard diagnose -")
    if form not in _OPENERS:
        yield from chunks
        return
    try:
        with _OPENERS[form](io.BufferedReader(_Reader(chunks))) as file:
            yield from iter(lambda: file.read1(_CHUNK), b"")
    except EOFError:
        pass  # its writer was killed, which may be the very failure
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"the compressed log is damaged: {error}. Copy it again.") from None


def _in_utf8(chunks: Chunks) -> Chunks:
    head, chunks = _peek(chunks)
    # By default, a few long samples are judged, and a progress bar in one of them counts as the wrong encoding.
    match = from_bytes(_whole_characters(head), steps=16, chunk_size=32, threshold=0.5, cp_isolation=_ENCODINGS).best()
    if match is None or "utf_8" in match.could_be_from_charset:
        return itertools.chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode() for text in codecs.iterdecode(chunks, match.encoding, "replace"))


def _whole_characters(head: bytes) -> bytes:
    if b"\0" in head:
        return head[: len(head) - len(head) % 4]
    return head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] or head


def _unwrapped_lines(chunks: Chunks, unwrap: Callable[[bytes], bytes] = lambda line: _line_in(line) or line) -> Chunks:
    file = io.BufferedReader(_Reader(chunks))
    lines = iter(lambda: file.readline(_CHUNK), b"")
    while batch := list(itertools.islice(lines, 64)):
        yield b"".join(map(unwrap, batch))


def _exported_lines(text: bytes) -> bytes:
    return b"".join(_line_in(b"{%s}" % member) or b"" for member in re.findall(_EXPORTED_LINE, text))


def _line_in(record: bytes) -> bytes | None:
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(record.decode(errors="replace")) if record.startswith(b"{") else {}
        for key in _LINE_KEYS:
            if isinstance(text := fields.get(key), str):
                line = text.encode(errors="replace")
                return line if line.endswith(b"\n") or len(line) >= _DOCKER_PIECE else line + b"\n"
    return None


def _notebook_outputs(chunks: Chunks) -> Chunks:
    """Not the cells' source, which may only mention an error."""
    data = io.BufferedReader(_Reader(chunks)).read(_LARGEST_NOTEBOOK + 1)
    if len(data) > _LARGEST_NOTEBOOK:
        raise UserError(f"the notebook is over {_LARGEST_NOTEBOOK // MIB} MiB. Save the failed cell's output as text.")
    try:
        outputs = [output for cell in json.loads(data)["cells"] for output in cell.get("outputs", ())]
        return iter([_text_of(output).encode(errors="replace") for output in outputs])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return _unwrapped_lines(iter([data]))  # it only began like one


def _text_of(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        return "\n" + "\n".join(output.get("traceback") or [f"{output['ename']}: {output['evalue']}"]) + "\n"
    if "text" in output:
        return "".join(output["text"])
    return "".join(output.get("data", {}).get("text/plain", "")) + "\n"
