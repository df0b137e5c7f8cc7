"""Keeping the rows that a loader's collator is given. Fetching them again would not give a stream's, or random ones."""

from __future__ import annotations

import collections
import contextlib
import pickle
import sys
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch

from ..collating import Collate, copied
from ..patches import replaced, wrap

_LARGE = 1 << 16  # elements


class _Borrowed(NamedTuple):
    """In the place of a row's tensor that is also in the batch, so that a worker need not send its images twice."""

    start: int
    shape: tuple[int, ...]

    def of(self, whole: Any) -> Any:
        shape = torch.Size(self.shape)
        return whole.reshape(-1)[self.start :][: shape.numel()].view(shape)


class _Parcel(NamedTuple):
    inputs: Any
    rows: bytes | _Boxed


class _Boxed:
    """What memory pinning does not look into."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows


class _KeepingCollator:
    def __init__(self, collate: Collate, is_in_a_worker: bool) -> None:
        self.collate = collate
        self._is_in_a_worker = is_in_a_worker

    def __call__(self, rows: Any) -> _Parcel:
        kept = []
        with contextlib.suppress(Exception):  # without its rows, a batch can still run as typed
            kept = list(map(copied, rows))
        inputs = self.collate(rows)
        if not self._is_in_a_worker:
            with contextlib.suppress(Exception):
                _share(kept, inputs)
            return _Parcel(inputs, _Boxed(kept))
        try:  # as bytes, since each tensor that is sent takes shared memory and a file descriptor
            return _Parcel(inputs, pickle.dumps(_lent(kept, inputs)))
        except Exception:
            return _Parcel(inputs, _Boxed([]))


def _lent(rows: list[Any], inputs: Any) -> list[Any]:
    for row, key, place in _places(rows, inputs):
        row[key] = place
    return rows


def _share(rows: list[Any], inputs: Any) -> None:
    """So that keeping the rows does not hold their images twice."""
    for row, key, place in _places(rows, inputs):
        view = place.of(inputs[key])
        if view.equal(row[key]):
            row[key] = view


def _places(rows: list[Any], inputs: Any) -> Iterator[tuple[dict[str, Any], str, _Borrowed]]:
    """Of the rows' tensors that a large one of the batch seems to hold end to end."""
    for key, whole in inputs.items() if isinstance(inputs, Mapping) else ():
        owners = [row for row in rows if isinstance(row, dict) and torch.is_tensor(row.get(key))]
        is_large = torch.is_tensor(whole) and whole.numel() > _LARGE
        if is_large and sum(row[key].numel() for row in owners if row[key].dtype == whole.dtype) == whole.numel():
            start = 0
            for row in owners:
                size = row[key].numel()
                yield row, key, _Borrowed(start, tuple(row[key].shape))
                start += size


def _small_tensors(inputs: Any) -> dict[str, Any]:
    items = inputs.items() if isinstance(inputs, Mapping) else ()
    return {key: value for key, value in items if torch.is_tensor(value) and value.numel() <= 16 * _LARGE}


class Kept:
    """The rows of one batch."""

    def __init__(self, parcel: _Parcel, collate: Collate) -> None:
        self.collate = collate
        self._rows = parcel.rows
        self._marks = _small_tensors(parcel.inputs)

    def belongs_to(self, inputs: Any) -> bool:
        theirs = _small_tensors(inputs)
        if any(key not in theirs or theirs[key].shape != mark.shape for key, mark in self._marks.items()):
            return False
        return all(mark.cpu().equal(theirs[key].cpu()) for key, mark in self._marks.items())

    def rows(self, inputs: Any) -> list[Any]:
        if isinstance(self._rows, _Boxed):
            return self._rows.rows
        rows: list[Any] = pickle.loads(self._rows)
        for row in (row for row in rows if isinstance(row, dict)):
            for key, value in row.items():
                if isinstance(value, _Borrowed):
                    row[key] = value.of(inputs[key]).cpu()
        return rows


class Keeper:
    """Has the rows of the latest batches that any loader gave while it listened."""

    _listening: Keeper | None = None
    _is_installed = False

    def __init__(self, most: int) -> None:
        self.latest: collections.deque[Kept] = collections.deque(maxlen=most)
        if not Keeper._is_installed:  # for good, since a loader's workers may outlive the training
            Keeper._is_installed = True
            module = sys.modules["torch.utils.data.dataloader"]
            wrap(module.DataLoader, "_get_iterator", Keeper._start)
            wrap(module._BaseDataLoaderIter, "__next__", Keeper._next)

    def forget_all_but(self, ahead: int) -> None:
        """A loader fetches that many batches before they are asked for."""
        while len(self.latest) > ahead:
            self.latest.popleft()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        outer = Keeper._listening
        Keeper._listening = self
        try:
            yield
        finally:
            Keeper._listening = outer

    @staticmethod
    def _start(original: Callable[[Any], Any], loader: Any) -> Any:
        if Keeper._listening is None or loader.batch_sampler is None:
            return original(loader)
        with replaced(loader, collate_fn=_KeepingCollator(loader.collate_fn, loader.num_workers > 0)):
            return original(loader)

    @staticmethod
    def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
        parcel = original(iterator)
        if not isinstance(parcel, _Parcel):
            return parcel
        if Keeper._listening is not None:
            Keeper._listening.latest.append(Kept(parcel, iterator._collate_fn.collate))
        return parcel.inputs
