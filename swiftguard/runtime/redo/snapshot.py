"""Putting objects back as they were, without knowing which of them a trainer will change."""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import random
import types
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import torch

from ..weights import shard_of
from .reach import GENERATORS, SEQUENCES, Reach, assign, entries

_MOST_ITEMS = 10_000  # of a larger container, only a list's growth is undone
MOST_COPIED = 1 << 18  # elements of a tensor; a change to a larger one is noticed
_MOST_SAMPLED = 2048  # elements of a weight


class Irreversible(Exception):
    """Something has changed that cannot be put back."""


def sample_of(tensor: Any) -> Any:
    flat = shard_of(tensor).detach().reshape(-1)
    return flat[:: len(flat) // _MOST_SAMPLED + 1 | 1].clone()


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


class Snapshot:
    """The random states, and all within a reach. It may be restored many times, and waits for no device until then."""

    def __init__(self, reach: Reach | tuple[()], modules: Iterable[Any] = (), weights: Iterable[Any] = ()) -> None:
        """The buffers and attributes of `modules` count too. `weights` are not copied, and must not change."""
        cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._states = [(own, state_of(own)) for own in (random, np.random, torch.default_generator, *cards)]
        self._undo: list[Callable[[], object]] = []
        self._weights = [(weight, sample_of(weight)) for weight in weights]
        for _, value in reach:
            self._note(value)
        for module in modules:
            for value in (module, module._buffers, *module._buffers.values()):
                self._note(value)

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for generator, state in self._states:
            set_state(generator, state)
        if not all(sample_of(weight).allclose(sample, 0, 0, equal_nan=True) for weight, sample in self._weights):
            raise Irreversible("the weights have changed")

    def has_drawn(self) -> bool:
        """Whether a random number was drawn since."""
        return any(_comparable(state_of(generator)) != _comparable(state) for generator, state in self._states)

    def _note(self, value: Any) -> None:
        if isinstance(value, GENERATORS):
            if not isinstance(value, random.SystemRandom):
                self._states.append((value, state_of(value)))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= _MOST_ITEMS:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter):
            self._note_tensor(shard_of(value))
        elif isinstance(value, (*SEQUENCES, set)):
            if len(value) <= _MOST_ITEMS:
                self._undo.append(functools.partial(_refill, value, list(value)))
            elif isinstance(value, list):
                self._undo.append(functools.partial(value.__delitem__, slice(len(value), None)))
        elif len(own := entries(value)) <= _MOST_ITEMS:
            self._undo.append(functools.partial(_reassign, value, dict(own)))

    def _note_tensor(self, tensor: Any) -> None:
        if tensor.is_meta or tensor.is_inference() or tensor.layout is not torch.strided:
            return
        version = tensor._version
        kept = tensor.detach().clone() if tensor.numel() <= MOST_COPIED else None

        def undo() -> None:
            if kept is None and tensor._version != version:
                raise Irreversible(f"a tensor of {tensor.numel():,} elements has changed")
            if kept is not None and not kept.equal(tensor):
                tensor.data.copy_(kept)

        self._undo.append(undo)


@contextlib.contextmanager
def rewinding(reach: Reach) -> Iterator[Snapshot]:
    snapshot = Snapshot(reach)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _comparable(state: Any) -> bytes:
    return bytes(state.cpu().numpy()) if torch.is_tensor(state) else pickle.dumps(state)


def _refill(container: Any, items: list[Any]) -> None:
    if len(container) != len(items) or not all(map(operator.is_, container, items)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _reassign(holder: Any, before: dict[Any, Any]) -> None:
    """Key by key, since other threads may be using it. What an import has added stays, as the import does."""
    now = entries(holder)
    added = [key for key, value in list(now.items()) if key not in before and not isinstance(value, types.ModuleType)]
    for key in added:
        if isinstance(holder, type):
            delattr(holder, key)
        elif not isinstance(holder, types.CellType):
            now.pop(key, None)  # type: ignore[attr-defined]
    for key, value in before.items():
        if key not in now or now[key] is not value:
            assign(holder, key, value)
