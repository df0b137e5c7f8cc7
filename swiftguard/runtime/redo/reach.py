"""Finding the state of a training without knowing its names: all that can be reached from a few objects."""

from __future__ import annotations

import builtins
import collections
import functools
import random
import types
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Mapping, Tuple

import numpy as np
import torch

from ..trainers.authors import OURS, callbacks_and_hooks, is_users, package_of, users_modules
from ..weights import modules_of, plain_optimizer

Path = Tuple[Any, ...]

GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
SEQUENCES = (list, collections.deque)
_CELL = "cell_contents"
_CODE = (type, types.FunctionType, types.MethodType, types.CellType, functools.partial)
_PLAIN = (str, bytes, int, float, type(None), types.ModuleType)
# Other threads use these libraries' objects, or they are only read.
_SHARED = frozenset({"threading", "_thread", "queue", "multiprocessing", "concurrent", "asyncio"})
_READ = frozenset({"logging", "datasets", "pyarrow", "pandas", "tokenizers", "deepspeed", "tqdm", "wandb", "swanlab"})
# The tensors of a sleeping vLLM have no memory behind them, and a connection cannot be put back.
_ELSEWHERE = frozenset({"vllm", "requests", "urllib3", "httpx", "aiohttp"})
_NEVER = _SHARED | _READ | _ELSEWHERE | OURS
_NOT_IN_A_STEP = _NEVER | {"torch", "transformers", "accelerate", "peft"}
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module())) - {"_buffers"}


@dataclass(frozen=True)
class Reach:
    roots: Mapping[Any, Any]
    closed: frozenset[str]  # the packages whose objects are not looked into, unless they are roots
    most_listed: int  # a longer sequence is data, whose items are only read
    apart: frozenset[int] = frozenset()  # the ids of objects that are left out
    depth: int = 5  # from the trainer to the numbers inside its metrics
    most_keyed: int = 1024  # a larger mapping is a vocabulary
    _dead_ends: set[type] = field(default_factory=set)  # classes found to be closed; a step makes several walks

    def __iter__(self) -> Iterator[tuple[Path, Any]]:
        """Each tensor, array, generator and holder once, with the keys that lead to it."""
        seen = {*self.apart, id(vars(builtins))}  # every module leads to the latter
        level: list[tuple[Path, Any]] = [((name,), root) for name, root in self.roots.items()]
        for distance in range(self.depth + 1):
            further: list[tuple[Path, Any]] = []
            for path, value in level:  # which grows, since code only leads to state, and is no step towards it
                is_root = not distance and len(path) == 1
                if id(value) not in seen and (held := self._held(value, is_root=is_root)) is not None:
                    seen.add(id(value))
                    yield path, value
                    found = [((*path, key), own) for key, own in held if type(own) not in self._dead_ends]
                    (level if isinstance(value, _CODE) else further).extend(found)
            level = further

    def _held(self, value: Any, *, is_root: bool) -> Iterable[tuple[Any, Any]] | None:
        """None for what is not looked into."""
        if isinstance(value, _PLAIN):
            self._dead_ends.add(type(value))
            return None
        if isinstance(value, dict):
            return list(value.items()) if is_root or len(value) <= self.most_keyed else ()
        if isinstance(value, (*SEQUENCES, tuple, set)):
            return enumerate(list(value)) if len(value) <= self.most_listed else ()
        if isinstance(value, torch.nn.Parameter):
            return None if "torch" in self.closed else vars(value).items()
        if isinstance(value, (torch.Tensor, np.ndarray, *GENERATORS)):
            return ()
        if isinstance(value, functools.partial):
            return enumerate((value.func, *value.args, *value.keywords.values()))
        if isinstance(value, types.MethodType):
            return enumerate((value.__self__, value.__func__))
        if isinstance(value, types.FunctionType):
            return _captured(value) if is_users(value) else None
        if isinstance(value, (type, types.CellType)):
            return entries(value).items() if is_users(value) or not isinstance(value, type) else None
        return self._attributes(value, is_root)

    def _attributes(self, value: Any, is_root: bool) -> Iterable[tuple[Any, Any]] | None:
        is_light_module = isinstance(value, torch.nn.Module) and "torch" in self.closed
        if not is_root and (is_light_module or package_of(value) in self.closed):
            self._dead_ends.add(type(value))
            return None
        own = dict(entries(value))  # in one go, since another thread may add to it
        if not own or (not is_root and not _SHARED.isdisjoint(type(item).__module__ for item in own.values())):
            return None
        left_out = _OF_ANY_MODULE if is_light_module else ()
        pairs = [pair for pair in own.items() if pair[0] not in left_out] if left_out else own.items()
        return [("__class__", type(value)), *pairs]


def name_of(path: Path) -> str:
    return ".".join(key for key in path if isinstance(key, str) and key not in ("noted", "__class__", _CELL))


def _captured(function: types.FunctionType) -> Iterable[tuple[Any, Any]]:
    """Of its defaults, which may be a cache, only generators count."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return enumerate((*(function.__closure__ or ()), *(value for value in defaults if isinstance(value, GENERATORS))))


def entries(holder: Any) -> Mapping[Any, Any]:
    """What a mapping, a closure's cell, a class or any other object holds."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, type):
        return {name: value for name, value in vars(holder).items() if not name.startswith(("__", "_abc"))}
    try:
        if isinstance(holder, types.CellType):
            return {_CELL: holder.cell_contents}
        own = object.__getattribute__(holder, "__dict__")  # a proxy's own `__getattr__` may do anything
    except (AttributeError, ValueError):
        return {}
    return own if isinstance(own, dict) else {}


def assign(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, (type, types.CellType)):
        setattr(holder, key, value)
    else:
        (holder if isinstance(holder, dict) else vars(holder))[key] = value


def _users_roots(trainer: Any) -> dict[Any, Any]:
    modules = {("module", place): module for place, module in enumerate(modules_of(trainer)) if is_users(module)}
    others = {("callback", place): own for place, own in enumerate(callbacks_and_hooks(trainer))}
    parts = (trainer, trainer.data_collator, trainer.train_dataset, *modules.values(), *others.values())
    variables = {name: vars(module) for name, module in users_modules(parts).items()}
    return {"trainer": trainer, **modules, **others, **variables}


def of_a_step(trainer: Any) -> Reach:
    """What a pass may change besides the gradients and the libraries' buffers. It is quick to walk."""
    # The loop changes these between a step's batches, and would not do so again.
    callbacks = (own for own in trainer.callback_handler.callbacks if is_users(getattr(own, "on_substep_end", None)))
    apart = (getattr(trainer, "_tr_loss", None), *callbacks)
    return Reach(_users_roots(trainer), _NOT_IN_A_STEP, most_listed=16, apart=frozenset(map(id, apart)))


def of_everything(trainer: Any, *more: Any) -> Reach:
    others = (*more, plain_optimizer(trainer), *modules_of(trainer))
    return Reach({**_users_roots(trainer), **dict(enumerate(others))}, _NEVER, most_listed=512)
