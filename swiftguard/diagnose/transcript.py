"""A bounded memory of the output: its start, its end, and the surroundings of a few pinned places."""

from __future__ import annotations

_TAIL = 256 << 10
_AROUND_PIN = 64 << 10
_START = _AROUND_PIN  # the pin whose surroundings begin with the first byte


class Transcript:
    def __init__(self) -> None:
        self.tail = bytearray()
        self.tail_start = 0
        self._pins: dict[int, tuple[int, bytes] | None] = {_START: None}
        self._bookmark = _START

    @property
    def end(self) -> int:
        return self.tail_start + len(self.tail)

    def append(self, lines: bytes) -> None:
        if len(self.tail) > 2 * _TAIL:
            self._trim()
        self.tail += lines

    def pin(self, offset: int) -> None:
        self._pins.setdefault(offset, None)

    def bookmark(self, offset: int) -> None:
        """A pin that stays until the next bookmark."""
        if self._bookmark != _START:
            del self._pins[self._bookmark]
        self._bookmark = offset
        self.pin(offset)

    def unpin_before(self, offset: int) -> None:
        self._pins = {pin: kept for pin, kept in self._pins.items() if pin >= offset or pin in (_START, self._bookmark)}

    def excerpt(self, since: int) -> tuple[bytes, int]:
        """What is remembered from a little before `since`, and where `since` falls in it."""
        pieces = [*sorted(kept for kept in self._pins.values() if kept), (self.tail_start, bytes(self.tail))]
        text, start, reached = b"", 0, max(0, since - _AROUND_PIN)
        for offset, piece in pieces:
            if offset > reached:
                text, reached = text + b"\n", offset
            fresh = piece[reached - offset :]
            if reached <= since:
                start = len(text) + min(len(fresh), since - reached)
            text += fresh
            reached += len(fresh)
        return text, start

    def _trim(self) -> None:
        cut = len(self.tail) - _TAIL
        for pin, kept in self._pins.items():
            at = pin - self.tail_start
            if kept is None and at - _AROUND_PIN < cut:
                first = max(0, at - _AROUND_PIN)
                self._pins[pin] = (self.tail_start + first, bytes(self.tail[first : at + _AROUND_PIN]))
        del self.tail[:cut]
        self.tail_start += cut
