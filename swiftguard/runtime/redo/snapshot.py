"""Putting objects back as they were, without knowing which of them a trainer will change."""

from __future__ import annotations

import collections
import functools
import random
import types
from typing import Any, Callable, Iterable

import numpy as np
import torch

from ..step.pieces import random_state

_MOST_ITEMS = 10_000  # a larger container is data or a vocabulary, which is only read
_MOST_VISITED = 512  # of one container's items
_MOST_ELEMENTS = 1 << 18  # a larger tensor is not copied; a change to it is noticed
MOST_SAMPLED = 2048  # elements of a tensor
_PLAIN = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, torch.nn.Parameter)
# Other threads use these libraries' objects, or they are only read.
_SHARED = frozenset({"threading", "_thread", "queue", "multiprocessing", "concurrent", "asyncio"})
_NOT_VISITED = _SHARED | {"logging", "datasets", "pyarrow", "tokenizers", "deepspeed", "tqdm", "wandb", "swanlab"}


class Irreversible(Exception):
    """Something has changed that cannot be put back."""


def sample_of(tensor: Any) -> Any:
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // MOST_SAMPLED + 1 | 1].clone()


class Snapshot:
    """The random states, and what can be reached from `roots` within `depth` steps. It may be restored many times."""

    def __init__(self, roots: Iterable[Any], depth: int, weights: Iterable[Any] = ()) -> None:
        """`weights` are not copied, and must not change."""
        self._undo: list[Callable[[], object]] = [random_state()]
        self._weights = [(weight, sample_of(weight)) for weight in weights]
        seen, level = set(), list(roots)
        for distance in range(depth + 1):
            found = []
            for value in level:
                if not isinstance(value, _PLAIN) and id(value) not in seen:
                    seen.add(id(value))
                    found += self._note(value, is_root=not distance)
            level = found

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        if not all(sample_of(weight).allclose(sample, 0, 0, equal_nan=True) for weight, sample in self._weights):
            raise Irreversible("the weights have changed")

    def _note(self, value: Any, *, is_root: bool) -> list[Any]:
        """Returns what it leads to."""
        if isinstance(value, (dict, list, set, collections.deque, tuple)):
            return self._note_container(value) if len(value) <= _MOST_ITEMS else []
        if torch.is_tensor(value):
            self._note_tensor(value)
        elif isinstance(value, (torch.Generator, np.random.RandomState)):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self._undo.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.MethodType):
            return [value.__self__]
        elif _library(value) not in _NOT_VISITED and isinstance(getattr(value, "__dict__", None), dict):
            is_shared = not is_root and not _SHARED.isdisjoint(map(_library, vars(value).values()))
            return [] if is_shared else self._note_container(vars(value))
        return []

    def _note_container(self, container: Any) -> list[Any]:
        items = _items(container)
        if not isinstance(container, tuple):
            self._undo.append(lambda: _refill(container, items))
        return items if len(items) <= 2 * _MOST_VISITED else []

    def _note_tensor(self, tensor: Any) -> None:
        if tensor.is_meta or tensor.is_inference() or tensor.layout is not torch.strided:
            return
        version, kept = tensor._version, tensor.detach().clone() if tensor.numel() <= _MOST_ELEMENTS else None

        def undo() -> None:
            if kept is None and tensor._version != version:
                raise Irreversible(f"a tensor of {tensor.numel():,} elements has changed")
            if kept is not None and not kept.equal(tensor):
                tensor.data.copy_(kept)

        self._undo.append(undo)


def _library(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _items(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(new is old for new, old in zip(now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
