"""Rounds in which every node says one thing and hears all the others, and the signs of life between them.

A node writes only its own keys, and writes them again and again. So whatever else is put there, or a connection that
has broken, costs no more than a moment.
"""

from __future__ import annotations

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from swiftguard.core import EXIT_OWN_ERROR, UserError
from swiftguard.nodes import messages
from swiftguard.nodes.messages import Beat, Said
from swiftguard.nodes.store import NoStore, Store

SILENCE_SECONDS = 45
_PARTING_SECONDS = 10
_EAGER_SECONDS, _IDLE_SECONDS = 0.03, 0.5  # between exchanges, when a round has just begun and otherwise
_LONGEST_PAUSE = 5  # seconds between two readings of the clock, unless this process was suspended
_KILLED = 128 + signal.SIGKILL


class Lost(UserError):
    """A node is gone, or cannot be heard."""

    def __init__(self, message: str, stopped_with: int | None = None) -> None:
        super().__init__(message)
        self.stopped_with = stopped_with  # its exit code, if a signal told it to stop


class Silent(Lost):
    """It may be only the supervisors that are cut off from each other, and that may pass."""


class _RunningClock:
    """Stands still while this process does. A scheduler may suspend all nodes, and none has then been silent."""

    def __init__(self) -> None:
        self._seconds, self._read_at, self._lock = 0.0, time.monotonic(), threading.Lock()

    def now(self) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            self._seconds += min(self._read_at - before, _LONGEST_PAUSE)
            return self._seconds


@dataclass
class _Peer:
    beat: Beat | None = None
    token: str | None = None  # once its beat has been seen to change, and to greet this node
    heard: float = inf  # when it was last alive, and understood
    said: dict[int, Said] = field(default_factory=dict)  # by round


class Peers:
    def __init__(self, store: Store, prefix: str, count: int, place: int | None) -> None:
        self.count, self.place = count, place
        self._store, self._prefix, self._clock = store, prefix, _RunningClock()
        self._beat = Beat(os.urandom(8).hex(), 0, 0)
        self._spoken: dict[int, str] = {}  # the last two rounds, since no node is further behind
        self._spoken_at = -inf
        self._others: dict[int, _Peer] = {}
        self._error: str | None = None
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._has_left, self._is_closed = threading.Event(), False
        threading.Thread(target=self._keep_in_touch, daemon=True).start()

    def gather(self, wait: Callable[[], object], seconds: float = inf, **word: Any) -> list[Said]:
        """Every node's word, in their order and as it arrives. `word` is one field of `Said`."""
        number, deadline = self._beat.round + 1, self._clock.now() + seconds
        text = messages.write(Said(self._beat.token, number, **word))
        own = messages.read(Said, text)
        if own is None:
            raise Lost("what this node has measured cannot be sent to the others")
        with self._lock:
            self._spoken = {n: spoken for n, spoken in self._spoken.items() if n == number - 1} | {number: text}
            self._beat, self._spoken_at = replace(self._beat, round=number, step=None), self._clock.now()
        self._wake.set()
        while True:
            loss, heard = self.loss(), self._heard(number)  # in this order: a node speaks before it leaves
            heard = {place: said for place, said in heard.items() if all(getattr(said, n) is not None for n in word)}
            if self.place is not None and len(heard) == self.count - 1:
                return [heard.get(place, own) for place in range(self.count)]
            if loss:
                raise loss
            if self._clock.now() > deadline:
                missing = [place for place in range(self.count) if place != self.place and place not in heard]
                has_store = self.place is not None and any(peer.beat for peer in self._others.values())
                names = _named(missing if has_store or self.place == 0 else [0])
                raise Lost(f"no swiftguard answered on {names} within {seconds:g} s")
            wait()

    def ahead(self) -> list[Said]:
        """What other nodes have said in the round that this one has yet to join."""
        return list(self._heard(self._beat.round + 1).values())

    def share_step(self, step: int | None) -> int | None:
        """Takes the last one that this node's trainer has shown, and gives the furthest of the others in this round."""
        with self._lock:
            self._beat = replace(self._beat, step=step)
        return max((b.step for b in self._recent_beats() if b.step and b.round == self._beat.round), default=None)

    def share_work(self, is_at_work: bool) -> bool:
        """Takes whether this node's rehearsal is at work, and gives whether another's is."""
        with self._lock:
            self._beat = replace(self._beat, is_at_work=is_at_work)
        return any(beat.is_at_work for beat in self._recent_beats())

    def loss(self) -> Lost | None:
        if self._error:
            return Lost(self._error)
        with self._lock:
            known = [(place, peer, peer.beat) for place, peer in self._others.items() if peer.token and peer.beat]
        # A node that has only followed another out is named last.
        known.sort(key=lambda entry: (not entry[2].was_stopped, entry[2].exit_code == EXIT_OWN_ERROR))
        for place, _, beat in known:
            if beat.was_stopped:
                return Lost(f"node {place} was told to stop", beat.exit_code)
            if beat.exit_code is not None:
                how = "was killed" if beat.exit_code == _KILLED else f"has ended with exit code {beat.exit_code}"
                return Lost(f"swiftguard on node {place} {how}")
        silent = [place for place, peer, _ in known if self._clock.now() - peer.heard > SILENCE_SECONDS]
        if silent:  # without node 0 there is no store, and all seem silent
            return Silent(f"{_named([0] if 0 in silent else silent)} gave no sign of life for {SILENCE_SECONDS} s")
        return None

    def leave(self, exit_code: int, *, was_stopped: bool = False) -> None:
        """Node 0 keeps the store until the others have read its last word."""
        with self._lock:
            self._beat = replace(self._beat, exit_code=exit_code, was_stopped=was_stopped)
        self._wake.set()
        deadline = self._clock.now() + _PARTING_SECONDS
        while self._recent_beats() and not self._has_left.is_set() and self._clock.now() < deadline:
            time.sleep(0.01)  # also if all others have left, since node 0 waits for this one
        while self.place == 0 and self._clock.now() < deadline:
            if all(beat.exit_code is not None for beat in self._recent_beats()):
                break
            time.sleep(0.01)
        self._is_closed = True
        self._store.close()

    def _recent_beats(self) -> list[Beat]:
        recent = self._clock.now() - SILENCE_SECONDS
        with self._lock:
            return [peer.beat for peer in self._others.values() if peer.token and peer.beat and peer.heard > recent]

    def _heard(self, number: int) -> dict[int, Said]:
        with self._lock:
            return {place: peer.said[number] for place, peer in self._others.items() if number in peer.said}

    def _keep_in_touch(self) -> None:
        """In a thread, since the supervisor may be held up for long by a reader of its output."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are to wake the main thread
        try:
            while self.place is None and not self._is_closed:
                self.place = self._store.place(f"{self._prefix}/places")
                time.sleep(_IDLE_SECONDS if self.place is None else 0)
            if self.place not in range(self.count):
                raise NoStore(f"more than {self.count} nodes have come")
            self._others = {place: _Peer() for place in range(self.count) if place != self.place}
            for count in itertools.takewhile(lambda _: not self._is_closed, itertools.count(1)):
                self._wake.clear()
                self._exchange(count)
                self._spoken_at = self._clock.now() if count == 1 else self._spoken_at  # the store took long to start
                is_eager = self._clock.now() - self._spoken_at < 2
                self._wake.wait(_EAGER_SECONDS if is_eager else _IDLE_SECONDS)
        except NoStore as error:
            self._error = str(error)

    def _exchange(self, count: int) -> None:
        beats = {place: peer.beat for place, peer in self._others.items()}
        greeted = tuple(other.token for other in beats.values() if other and other.round <= 1)
        with self._lock:
            beat, spoken = replace(self._beat, count=count, greeted=greeted), self._spoken
        # What all have answered in a later round is wiped: they watch that key for the next word, all through a launch.
        oldest = min(other.round if other else 0 for other in beats.values())
        values = {self._key(self.place, number): text if number >= oldest else "" for number, text in spoken.items()}
        values[self._key(self.place)] = messages.write(beat)
        rounds = [number for number in (beat.round, beat.round + 1) if number]
        wanted = [(p, n) for p, peer in self._others.items() for n in rounds if n not in peer.said]
        keys = [*map(self._key, self._others), *itertools.starmap(self._key, wanted)]
        will = beat if beat.exit_code is not None else replace(beat, count=count + 1, exit_code=_KILLED)
        found = self._store.exchange(values, keys, {self._key(self.place): messages.write(will)})
        said = {pair: messages.read(Said, found.get(self._key(*pair))) for pair in wanted}
        with self._lock:
            for place, peer in self._others.items():
                new = messages.read(Beat, found.get(self._key(place)))
                words = {number: said.get((place, number)) for number in rounds}
                self._note(peer, new, words, beat.token, self._clock.now())
        if beat.exit_code is not None:
            self._has_left.set()

    @staticmethod
    def _note(peer: _Peer, beat: Beat | None, said: dict[int, Said | None], own_token: str, now: float) -> None:
        is_new = bool(beat and peer.beat and beat.token == peer.beat.token and beat.count > peer.beat.count)
        if beat and (is_new or peer.token is None):
            peer.beat = beat
            if is_new and peer.token is None and beat.exit_code is None and own_token in beat.greeted:
                peer.token, peer.heard = beat.token, now
        valid = {n: word for n, word in said.items() if word and (word.token, word.round) == (peer.token, n)}
        peer.said = {number: word for number, word in peer.said.items() if number in said} | valid
        # A node whose words never arrive whole is as good as gone.
        if beat and is_new and peer.token and all(number in peer.said for number in said if number <= beat.round):
            peer.heard = now

    def _key(self, place: int | None, number: int | None = None) -> str:
        return f"{self._prefix}/{place}/{'beat' if number is None else number % 2}"


def _named(places: list[int]) -> str:
    return f"node{'s' * (len(places) > 1)} {', '.join(map(str, places))}"
