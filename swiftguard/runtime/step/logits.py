"""Logits that are never whole: the output layer runs a slice of positions at a time, once something is asked of them.

The model's and the trainer's own code runs unchanged on a stand-in. What treats each position alike is noted for later,
such as soft-capping or a cast. What picks positions picks hidden states. What reduces the vocabulary runs in slices.
Anything else gets the real tensor, which is right and saves nothing.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Sequence

import torch

from ..patches import replaced
from .slices import recomputed

_ELEMENTWISE = frozenset(
    ("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "pow", "exp", "log", "tanh", "clamp")
)
_CASTS = frozenset(("float", "double", "half", "bfloat16", "to", "detach", "contiguous", "clone"))
_NORMALISING = frozenset(("softmax", "log_softmax"))
_TOTALS = frozenset(("sum", "mean", "nansum", "nanmean"))
_REDUCING = _TOTALS | {"logsumexp", "amax"}
_RESHAPING = frozenset(("view", "reshape", "flatten", "squeeze", "unsqueeze"))
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv neg pow lt le gt ge eq ne matmul getitem setitem"
_OF_THE_SHAPE = frozenset(("shape", "ndim", "size", "dim", "numel"))
_OF_THE_SAMPLE = frozenset(("dtype", "device", "is_cuda", "requires_grad", "is_floating_point"))


@dataclass
class Chunking:
    """What all logits of a training have in common."""

    size: int  # positions in a slice
    needed_whole: list[str] = field(default_factory=list)  # the first operation for which more than a slice was
    wants_best: bool = False  # an argmax was asked for, so it is taken along with the next loss


@dataclass(eq=False, repr=False)
class LazyLogits:
    """A dataclass, since DDP searches those for the tensors that lead it to the weights in use."""

    hidden: Any  # one row for each position
    head: Callable[[Any], Any]
    then: Callable[[Any], Any]  # what has been done to the head's output since
    positions: Any  # the rows of `hidden`, in the shape of the logits without the vocabulary
    sample: Any  # the logits of one position
    best: Any  # the argmax of each row of `hidden`, or -1
    chunking: Chunking
    has_early_gradient: bool  # it is worked out with the value, which saves running the head again
    real: Any = None

    @classmethod
    def of(cls, hidden: Any, head: Callable[[Any], Any], chunking: Chunking, *, is_frozen: bool) -> LazyLogits:
        rows = hidden.reshape(-1, hidden.shape[-1])
        positions, sample = torch.arange(len(rows), device=rows.device), head(rows[:1])
        is_early = is_frozen and sample.dtype != torch.float16  # which underflows without the loss scale
        shaped, best = positions.view(hidden.shape[:-1]), torch.full_like(positions, -1)
        return cls(rows, head, lambda logits: logits, shaped, sample, best, chunking, is_early)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return _dispatch(function, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if name in _OF_THE_SHAPE or name in _OF_THE_SAMPLE:
            return getattr(self._without_values() if name in _OF_THE_SHAPE else self.sample, name)
        method = getattr(torch.Tensor, name)
        return functools.partial(_dispatch, method, self) if callable(method) else getattr(self.whole(name), name)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (_dispatch(torch.Tensor.__getitem__, self, row) for row in range(len(self)))

    def whole(self, operation: str) -> Any:
        if self.real is None:
            if self.positions.numel() > self.chunking.size and not self.chunking.needed_whole:
                self.chunking.needed_whole.append(operation)
            with torch.set_grad_enabled(self.sample.requires_grad):
                self.real = self.then(self.head(self.hidden[self.positions.reshape(-1)])).reshape(self.shape)
        return self.real

    def lazily(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`function` of these logits and the further arguments. None if that needs them whole."""
        if name in _RESHAPING:
            wanted = function(self._without_values(), *args, **kwargs)
            keeps_rows = wanted.shape[-1:] == self.shape[-1:] and wanted.dtype == self.dtype
            return self._at(self.positions.reshape(wanted.shape[:-1])) if keeps_rows else None
        if name == "getitem":
            return self._at(self.positions[..., None][args[0]][..., 0]) if self._picks_positions(args[0]) else None
        if name in ("split", "chunk") and not self._is_last(args[1] if len(args) > 1 else kwargs.get("dim", 0)):
            return tuple(self._at(part[..., 0]) for part in function(self.positions[..., None], *args, **kwargs))
        if name == "cross_entropy":
            return self._cross_entropy(function, *args, **kwargs)
        if name in _TOTALS and not args and not kwargs:
            return function(self._reduced(lambda logits: function(logits, -1)))
        if not self._is_last(args[0] if args else kwargs.get("dim", kwargs.get("axis"))):
            return None
        options = {key: value for key, value in kwargs.items() if key not in ("dim", "axis")}
        return self._along_the_vocabulary(name, function, args[1:], options)

    def _along_the_vocabulary(self, name: str, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if name in _NORMALISING:
            return self.deferred(function, (self, -1, *args), options)
        if name in _REDUCING:
            return self._reduced(lambda logits: function(logits, -1, *args, **options))
        if name == "gather" and (index := args[0] if args else options["index"]).shape[:-1] == self.positions.shape:
            return self._reduced(lambda logits, own: logits.gather(-1, own), index.reshape(-1, index.shape[-1]))
        if name == "argmax" and not args and not options:
            self.chunking.wants_best, known = True, self.best[self.positions].to(self.device)
            with torch.no_grad():
                return self._reduced(lambda logits: logits.argmax(-1)) if bool((known < 0).any()) else known
        return None

    def _cross_entropy(self, function: Any, target: Any, reduction: str = "mean", **options: Any) -> Any:
        is_unusual = any(options.get(name) is not None for name in ("weight", "size_average", "reduce"))
        if is_unusual or self.ndim != 2 or target.shape != self.positions.shape:
            return None

        def loss(logits: Any, own: Any, positions: Any) -> Any:
            if self.chunking.wants_best:
                self.best[positions] = logits.detach().argmax(-1).to(self.best.device)
            return function(logits, own, reduction="none", **options)

        losses = self._reduced(loss, target, self.positions)
        if reduction == "mean":
            return losses.sum() / (target != options.get("ignore_index", -100)).sum()
        return losses.sum() if reduction == "sum" else losses

    def deferred(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_cast: bool = False) -> Any:
        """`args` has these logits among it. None if another argument differs from position to position."""
        lazies = [value for value in args if isinstance(value, LazyLogits)]
        others = [value for value in (*args, *kwargs.values()) if not any(value is lazy for lazy in lazies)]
        if any(lazy.positions is not self.positions for lazy in lazies) or not all(map(_is_constant, others)):
            return None
        later = as_now(function, self.device.type)

        def applied(values_of: Callable[[LazyLogits], Any]) -> Any:
            return later(*(values_of(value) if isinstance(value, LazyLogits) else value for value in args), **kwargs)

        result = copy.copy(self)
        result.sample, result.then = applied(lambda lazy: lazy.sample), lambda raw: applied(lambda lazy: lazy.then(raw))
        if not (is_cast and torch.promote_types(self.dtype, result.dtype) == result.dtype):
            result.best = torch.full_like(self.best, -1)
        return result

    def _reduced(self, reduce: Callable[..., Any], *columns: Any) -> Any:
        """`reduce` gets a slice of the logits, and its part of each of the `columns`."""

        def run(hidden: Any, *own: Any) -> Any:
            return reduce(self.then(self.head(hidden)), *own)

        has_gradient = torch.is_grad_enabled() and self.sample.requires_grad
        is_early = self.has_early_gradient and all(column.shape[1:].numel() == 1 for column in columns)
        each = (_EarlyGradient.apply if is_early else recomputed) if has_gradient else lambda run, *own: run(*own)
        with torch.set_grad_enabled(has_gradient):
            columns = self.hidden.index_select(0, self.positions.reshape(-1)), *columns
            values = torch.cat([each(run, *own) for own in zip(*(c.split(self.chunking.size) for c in columns))])
        return values.reshape((*self.positions.shape, *values.shape[1:]))

    def _at(self, positions: Any) -> LazyLogits:
        result: LazyLogits = copy.copy(self) if torch.is_grad_enabled() else self.detach()
        result.positions = positions
        return result

    def _picks_positions(self, index: Any) -> bool:
        """Whether it leaves the vocabulary whole, and last."""
        entries = index if isinstance(index, tuple) else (index,)
        if any(isinstance(entry, (list, LazyLogits)) for entry in entries) or not entries:
            return False
        dimensions = (entry.ndim if getattr(entry, "dtype", None) == torch.bool else 1 for entry in entries)
        reaches_it = sum(dimensions) >= self.ndim or any(entry is Ellipsis for entry in entries)
        last = entries[-1]
        return not reaches_it or last is Ellipsis or (isinstance(last, slice) and last == slice(None))

    def _is_last(self, dimension: Any) -> bool:
        return isinstance(dimension, int) and dimension in (-1, self.ndim - 1)

    def _without_values(self) -> Any:
        return torch.empty((*self.positions.shape, self.sample.shape[-1]), dtype=self.dtype, device="meta")


class _EarlyGradient(torch.autograd.Function):  # type: ignore[misc,unused-ignore]
    """For one value at each position, which depends on nothing that is trained but that position's hidden state."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], hidden: Any, *columns: Any) -> Any:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            values = run(hidden, *columns)
            context.save_for_backward(*torch.autograd.grad(values.sum(), hidden))
        context.columns = len(columns)
        return values.detach()

    @staticmethod
    def backward(context: Any, outer: Any) -> tuple[Any, ...]:
        (inner,) = context.saved_tensors
        return None, (outer.reshape(-1, 1).to(inner.device) * inner).to(inner.dtype), *[None] * context.columns


def _dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__[2:-2] if function.__name__.startswith("__") else function.__name__
    lazies, result = [value for value in args if isinstance(value, LazyLogits)], None
    if lazies and all(lazy.real is None for lazy in lazies):
        if name in _ELEMENTWISE or name in _CASTS:
            result = lazies[0].deferred(function, args, kwargs, is_cast=name in _CASTS)
        elif len(lazies) == 1 and lazies[0] is args[0]:
            result = lazies[0].lazily(name, function, args[1:], kwargs)
    if result is not None:
        return result
    return function(*_made_whole(args, name), **dict(zip(kwargs, _made_whole(list(kwargs.values()), name))))


def _made_whole(value: Any, operation: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_made_whole(part, operation) for part in value)
    return value.whole(operation) if isinstance(value, LazyLogits) else value


def _is_constant(value: Any) -> bool:
    if torch.is_tensor(value):
        return not value.ndim and not value.requires_grad
    return not isinstance(value, LazyLogits)


def as_now(function: Callable[..., Any], device_type: str, modules: Sequence[Any] = ()) -> Callable[..., Any]:
    """It will run under today's autocast and gradient mode, and with the switches that the `modules` have now.

    A reference model is often the trained one with its adapters switched off, and its logits are read after that.
    """
    precision = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    has_gradient = torch.is_grad_enabled()
    switches = [
        (module, {name: value for name, value in vars(module).items() if isinstance(value, (bool, str, list))})
        for module in modules
    ]

    def later(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(device_type, *precision, cache_enabled=False))
            stack.enter_context(torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()))
            for module, values in switches:
                stack.enter_context(replaced(module, **values))
            return function(*args, **kwargs)

    return later


def _add_operator(name: str) -> None:
    setattr(LazyLogits, name, lambda self, *args: _dispatch(getattr(torch.Tensor, name), self, *args))


for _operator in _OPERATORS.split():
    _add_operator(f"__{_operator}__")
