"""Logits that are never whole: the output layer runs a slice of positions at a time, once something is asked of them.

The model's and the trainer's own code runs unchanged on a stand-in. What treats each position alike is noted for later,
such as soft-capping or a cast. What picks positions picks hidden states. What reduces the vocabulary runs in slices.
A pass for a loss leaves out the unlabelled positions, and notes what else is usually asked of the others.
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
from .slices import EarlyGradient, recomputed, slices_of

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
_METRICS: dict[str, Callable[[Any], Any]] = {
    "argmax": lambda logits: logits.argmax(-1),
    "entropy": lambda logits: -((own := logits.float().log_softmax(-1)).exp() * own).sum(-1),
}


@dataclass
class Chunking:
    """What all logits of a training have in common."""

    size: int  # positions in a slice
    needed_whole: list[str] = field(default_factory=list)  # the first operation for which more than a slice was
    metrics: set[str] = field(default_factory=set)  # of `_METRICS`, those asked for, which the next loss takes along


@dataclass
class _Noted:
    """What the latest pass with labels found. Logits that are equal but for a widening cast share it."""

    slots: Any = None  # for each row of the hidden states, its place in the following, or -1
    labels: Any = None
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class LazyLogits:
    """A dataclass, since DDP searches those for the tensors that lead it to the weights in use.

    No function that the graph keeps may refer to one: its noted values would close a cycle that is never collected.
    What says which positions are meant is on the host, so that reading it does not wait for the device.
    """

    hidden: Any  # one row for each position
    head: Callable[..., Any]  # gets some rows, and the `weights`
    weights: Sequence[Any] | None  # None: it trains some that cannot be handed to it
    then: Callable[[Any], Any]  # what has been done to the head's output since
    positions: Any  # the rows of `hidden`, in the shape of the logits without the vocabulary
    wanted: Any  # for each row of `hidden`, whether anything reads what is made of it. The others give 0
    sample: Any  # the logits of one position
    chunking: Chunking
    or_as_typed: Callable[..., Any]  # see `Saver._or_as_typed`
    may_be_early: bool  # whether a gradient may be worked out with its value, which saves running the head again
    noted: _Noted = field(default_factory=_Noted)
    unnormalised: LazyLogits | None = None  # the logits that these are the log_softmax of
    real: Any = None

    @classmethod
    def of(
        cls, hidden: Any, head: Callable[..., Any], weights: Sequence[Any] | None, chunking: Chunking, or_as_typed: Any
    ) -> LazyLogits:
        rows = hidden.reshape(-1, hidden.shape[-1])
        positions = torch.arange(len(rows), device="cpu").view(hidden.shape[:-1])
        wanted = torch.ones(len(rows), dtype=torch.bool, device="cpu")
        sample = head(rows[:1], *weights or ())
        is_early = weights is not None and sample.dtype != torch.float16  # which underflows without the loss scale
        return cls(
            rows, head, weights, lambda logits: logits, positions, wanted, sample, chunking, or_as_typed, is_early
        )

    def only_at(self, mask: Any) -> Any:
        """A value for `wanted`, from a mask in the shape of the positions."""
        wanted = torch.zeros_like(self.wanted)
        wanted[self.positions[mask.cpu()]] = True
        return wanted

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
                logits = self.head(_rows_of(self.hidden, self.positions), *self.weights or ())
                self.real = self.then(logits).reshape(self.shape)
        return self.real

    def lazily(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`function` of these logits and the further arguments. None if that needs them whole."""
        if name in _RESHAPING:
            wanted = function(self._without_values(), *args, **kwargs)
            keeps_rows = wanted.shape[-1:] == self.shape[-1:] and wanted.dtype == self.dtype
            return self._at(self.positions.reshape(wanted.shape[:-1])) if keeps_rows else None
        if name == "getitem":
            entries = args[0] if isinstance(args[0], tuple) else (args[0],)
            index = tuple(entry.cpu() if torch.is_tensor(entry) else entry for entry in entries)
            return self._at(self.positions[..., None][index][..., 0]) if self._picks_positions(index) else None
        if name in ("split", "chunk") and not self._is_last(args[1] if len(args) > 1 else kwargs.get("dim", 0)):
            return tuple(self._at(part[..., 0]) for part in function(self.positions[..., None], *args, **kwargs))
        if name == "div_":  # what these were sliced from stays as it was, which the check would see if that were read
            divided = self.deferred(torch.Tensor.div, (self, *args), kwargs)
            vars(self).update(vars(self if divided is None else divided))
            return None if divided is None else self
        if name == "cross_entropy":
            return self._cross_entropy(function, *args, **kwargs)
        if name in _TOTALS and not args and not kwargs:
            return function(self._along_the_vocabulary(name, function, (), {}))
        if not self._is_last(args[0] if args else kwargs.get("dim", kwargs.get("axis"))):
            return None
        options = {key: value for key, value in kwargs.items() if key not in ("dim", "axis")}
        return self._along_the_vocabulary(name, function, args[1:], options)

    def _along_the_vocabulary(self, name: str, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if name in _NORMALISING:
            result = self.deferred(function, (self, -1, *args), options)
            if result is not None and name == "log_softmax":
                result.unnormalised = self
            return result
        if name == "gather" and (index := args[0] if args else options["index"]).shape[:-1] == self.positions.shape:
            return self.gathered(index)
        is_plain = not args and not options
        if name == "argmax" and is_plain:
            return self.metric(name)
        if name not in _REDUCING:
            return None
        with torch.set_grad_enabled(self._has_gradient):
            return self._for_each_position(name * is_plain, lambda logits: function(logits, -1, *args, **options))

    def metric(self, name: str) -> Any:
        """One of `_METRICS` for each position, with no gradient."""
        self.chunking.metrics.add(name)
        with torch.no_grad():
            return self._for_each_position(name, _METRICS[name])

    def _for_each_position(self, name: str, function: Callable[[Any], Any]) -> Any:
        """The head runs only for the positions where nothing is noted under that name."""
        needed = self.wanted[self.positions]
        if not self._has_noted(name):
            return self._reduced(lambda logits: (function(logits),), needed)[0]
        known = self._recalled(name).to(function(self.sample).dtype)
        needed = needed & (self.noted.slots[self.positions] < 0)
        return known + self._reduced(lambda logits: (function(logits),), needed)[0] if needed.any() else known

    def gathered(self, index: Any) -> Any:
        """A label's logit. Its normaliser and the mean are usually asked for too, and come from the same pass."""
        needed = self.wanted[self.positions]
        source = self if self.unnormalised is None else self.unnormalised._at(self.positions)
        name = "label" if source is self else "log_softmax"
        if index.shape[-1] != 1:
            return self._reduced(lambda logits, own: (logits.gather(-1, own),), needed, index.flatten(0, -2))[0]

        metrics = sorted(self.chunking.metrics)

        def scores(logits: Any, own: Any) -> tuple[Any, ...]:
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            picked = logits.log_softmax(-1).gather(-1, own)[:, 0], logits.gather(-1, own)[:, 0]
            return (*picked, logits.sum(-1), *_metrics_of(logits, metrics))

        labels = index[..., 0].cpu()
        with torch.set_grad_enabled(self._has_gradient):
            if source._has_noted(name):
                slots = source.noted.slots[self.positions][needed]
                if bool((slots >= 0).all()) and source.noted.labels[slots].equal(labels[needed]):
                    return source._recalled(name).to(self.dtype)[..., None]
            normalised, label, total, *along = source._reduced(scores, needed, index.reshape(-1, 1))
            # So written, `label - logsumexp` sends all its gradient to the first of the values, which has it ready.
            found = {"log_softmax": normalised, "label": label, "logsumexp": label - normalised, "sum": total}
            source._note(needed, labels, mean=total / self.sample.shape[-1], **found, **dict(zip(metrics, along)))
            return found[name].to(self.dtype, copy=True)[..., None]

    def mean_with(self, other: LazyLogits, mean: Callable[[Any, Any], Any]) -> Any:
        """`mean` gives that of a slice of these and of the `other`. Each is one row of positions."""
        hidden, head, weights, then = other.hidden, other.head, other.weights or (), other.then

        def of_a_slice(logits: Any, rows: Any) -> tuple[Any]:
            return (mean(logits, then(head(_rows_of(hidden, rows), *weights))).float().expand(len(rows)),)

        with replaced(self.chunking, size=max(1, self.chunking.size // 2)):  # since there are two of everything
            everywhere = torch.ones_like(self.positions, dtype=torch.bool)
            return self._reduced(of_a_slice, everywhere, other.positions, is_summed=True)[0].mean()

    def _cross_entropy(self, function: Any, target: Any, reduction: str = "mean", **options: Any) -> Any:
        is_unusual = any(options.get(name) is not None for name in ("weight", "size_average", "reduce"))
        if is_unusual or self.ndim != 2 or target.shape != self.positions.shape:
            return None

        metrics = sorted(self.chunking.metrics)

        def loss(logits: Any, own: Any) -> tuple[Any, ...]:
            return (function(logits, own, reduction="none", **options), *_metrics_of(logits, metrics))

        labels = target.cpu()  # the number of slices depends on them
        labelled = labels != options.get("ignore_index", -100)
        losses, *along = self._reduced(loss, labelled, target, is_summed=reduction != "none")
        self._note(labelled, labels, **dict(zip(metrics, along)))
        if reduction == "mean":
            return losses.sum() / int(labelled.sum())
        return losses.sum() if reduction == "sum" else losses

    def _note(self, needed: Any, labels: Any, **values: Any) -> None:
        self.noted.slots = torch.full((len(self.hidden),), -1, device="cpu")
        self.noted.slots[self.positions[needed]] = needed.reshape(-1).nonzero()[:, 0]
        self.noted.labels = labels.flatten().clone()
        self.noted.values = {name: own.reshape(-1) for name, own in values.items()}

    def _has_noted(self, name: str) -> bool:
        return name in self.noted.values and (self.noted.values[name].requires_grad or not torch.is_grad_enabled())

    def _recalled(self, name: str) -> Any:
        """0 where nothing is noted."""
        padded = torch.nn.functional.pad(self.noted.values[name], (1, 0))
        return _rows_of(padded, self.noted.slots[self.positions] + 1).reshape(self.positions.shape)

    def deferred(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_cast: bool = False) -> Any:
        """`args` has these logits among it. None if another argument differs from position to position."""
        lazies = [value for value in args if isinstance(value, LazyLogits)]
        others = [value for value in (*args, *kwargs.values()) if not any(value is lazy for lazy in lazies)]
        if any(lazy.positions is not self.positions for lazy in lazies) or not all(map(_is_constant, others)):
            return None
        later = as_now(function, self.device.type)

        thens = {place: value.then for place, value in enumerate(args) if isinstance(value, LazyLogits)}
        constants = [None if place in thens else value for place, value in enumerate(args)]

        def then(raw: Any) -> Any:
            return later(*(thens[at](raw) if at in thens else own for at, own in enumerate(constants)), **kwargs)

        result = copy.copy(self)
        result.then = then
        result.sample = later(*(own.sample if at in thens else own for at, own in enumerate(args)), **kwargs)
        result.unnormalised = None
        if not (is_cast and torch.promote_types(self.dtype, result.dtype) == result.dtype):
            result.noted = _Noted()
        return result

    @property
    def _has_gradient(self) -> bool:
        return bool(torch.is_grad_enabled() and self.sample.requires_grad)

    def _reduced(self, reduce: Callable[..., Any], needed: Any, *columns: Any, is_summed: bool = False) -> list[Any]:
        """The values that `reduce` makes of a slice of the logits and its part of the `columns`. 0 where not `needed`.

        `is_summed`: only the sum of the first is used.
        """
        places = needed.reshape(-1).nonzero()[:, 0]
        # With no position, the weights must still get a gradient, which other ranks wait for.
        run_at = places if len(places) else places.new_zeros(1)
        columns = tuple(_rows_of(column, run_at) for column in columns)
        parts = slices_of(len(run_at), self.chunking.size)
        weights = self.weights or ()
        head = self.head
        then = self.then

        def run(part: slice, hidden: Any, *own: Any) -> Any:
            return reduce(then(head(hidden, *own)), *(column[part] for column in columns))

        is_frozen = not any(weight.requires_grad for weight in weights)
        is_early = self.may_be_early and (is_frozen or is_summed) and all(own[0].numel() == 1 for own in columns)
        with torch.set_grad_enabled(self._has_gradient):
            hidden = _rows_of(self.hidden, self.positions.reshape(-1)[run_at])
            if is_early and torch.is_grad_enabled():
                found = EarlyGradient.apply(run, parts, hidden, *weights)
            else:
                slices = zip(parts, hidden.split([part.stop - part.start for part in parts]))
                found = map(torch.cat, zip(*(recomputed(run, *own, *weights) for own in slices)))
            spread = []
            for values in found:
                whole = values.new_zeros((needed.numel(), *values.shape[1:]))
                whole = whole.index_copy(0, places.to(values.device, non_blocking=True), values[: len(places)])
                spread.append(whole.reshape((*needed.shape, *values.shape[1:])))
        return spread

    def _at(self, positions: Any) -> LazyLogits:
        result: LazyLogits = copy.copy(self) if torch.is_grad_enabled() else self.detach()
        result.positions = positions
        return result

    def _picks_positions(self, entries: tuple[Any, ...]) -> bool:
        """Whether it leaves the vocabulary whole, and last."""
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


def _metrics_of(logits: Any, names: Sequence[str]) -> list[Any]:
    return [_METRICS[name](logits.detach()) for name in names]


def _rows_of(tensor: Any, places: Any) -> Any:
    return tensor.index_select(0, places.reshape(-1).to(tensor.device, non_blocking=True))


def _dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__[2:-2] if function.__name__.startswith("__") else function.__name__
    lazies = [value for value in args if isinstance(value, LazyLogits)]

    def lazily() -> Any:
        if name in _ELEMENTWISE or name in _CASTS:
            return lazies[0].deferred(function, args, kwargs, is_cast=name in _CASTS)
        return lazies[0].lazily(name, function, args[1:], kwargs) if len(lazies) == 1 and lazies[0] is args[0] else None

    def whole() -> Any:
        return function(*_made_whole(args, name), **dict(zip(kwargs, _made_whole(list(kwargs.values()), name))))

    is_lazy = lazies and all(lazy.real is None for lazy in lazies)
    return lazies[0].or_as_typed(lazily, whole) if is_lazy else whole()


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
