"""A tensor that passes for one on the card, and fetches its values for each operation that reads them.

So no code has to know of it: not the backward pass, an adapter that reads its base's weight, or a merge.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .visits import Matrix

_OWN = ("matrix", "_is_param")


class StreamedTensor(torch.Tensor):  # type: ignore[misc,unused-ignore]
    """A `Matrix`, or a view of one. Autograd saves it as it is, and so holds no memory of the card."""

    matrix: Matrix
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, matrix: Matrix, like: Any = None) -> Any:
        """With the shape, strides and type of `like`, or else whole."""
        offset = 0 if like is None else like.storage_offset()
        like = matrix.host if like is None else like
        layout = {"strides": like.stride(), "storage_offset": offset, "dtype": like.dtype}
        with torch.inference_mode(False):  # a view of a weight has a version, in any mode
            tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, device=matrix.streamer.device, **layout)
        tensor.matrix = matrix
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.is_view:
            return _viewed(operation, args, kwargs)
        if torch.Tag.inplace_view in operation.tags:
            raise NotImplementedError(f"swiftguard cannot apply {operation} to a weight of streamed_layers")
        if operation._schema.is_mutable:
            return _written(operation, args, kwargs)
        args, kwargs = tree_map_only(StreamedTensor, StreamedTensor.on_card, (args, kwargs))
        return operation(*args, **kwargs)

    def on_card(self) -> Any:
        return self._view_of(self.matrix.arrived())

    def on_host(self) -> Any:
        return self._view_of(self.matrix.host)

    def _view_of(self, whole: Any) -> Any:
        flat = whole.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    @property
    def data(self) -> Any:
        return StreamedTensor.of(self.matrix, self)

    @data.setter
    def data(self, value: Any) -> None:
        """torch's own would take the new shape, and leave the old values."""
        if value.device != self.device:
            become(self, value)
            return
        if not isinstance(value, StreamedTensor):
            value = StreamedTensor.of(Matrix(self.matrix.streamer, self.matrix.layer, value))
        torch.Tensor.data.__set__(self, value)
        self.matrix = value.matrix

    def data_ptr(self) -> int:
        """Libraries find tied weights by it."""
        return int(self.on_host().data_ptr())

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self.of(copy.deepcopy(self.matrix, memo), self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.on_host().clone()  # a view would take its whole file along
        plain = torch.nn.Parameter(plain, self.requires_grad) if isinstance(self, torch.nn.Parameter) else plain
        return plain.__reduce_ex__(protocol)


def become(weight: Any, value: Any) -> None:
    """Streamed or plain, as `value` is. It stays the same object, which an optimizer or a tied module may hold."""
    is_a_weight = issubclass(type(value), torch.nn.Parameter)  # of a library's own kind
    other = value if is_a_weight else torch.nn.Parameter(value, weight.requires_grad)
    vars(other).update({name: own for name, own in vars(weight).items() if name not in _OWN})
    torch.utils.swap_tensors(weight, other)


def _viewed(operation: Any, args: Any, kwargs: Any) -> Any:
    parts = operation.decompose(*args, **kwargs)  # in inference mode, `to` and `reshape` come whole
    if parts is not NotImplemented:
        return parts
    tensor, *others = args
    shapes = operation(tensor._view_of(torch.empty_like(tensor.matrix.host, device="meta")), *others, **kwargs)
    return tree_map_only(torch.Tensor, lambda like: StreamedTensor.of(tensor.matrix, like), shapes)


def _written(operation: Any, args: Any, kwargs: Any) -> Any:
    """Each matrix that it changes goes back to the host."""
    arguments = operation._schema.arguments
    given = {**dict(zip((own.name for own in arguments), args)), **kwargs}
    changed = tree_leaves([given.get(own.name) for own in arguments if own.alias_info and own.alias_info.is_write])
    streamed = {id(own): own for own in tree_leaves(given) if isinstance(own, StreamedTensor)}
    wholes = {own.matrix: own.matrix.arrived() for own in streamed.values()}
    views = {key: own._view_of(wholes[own.matrix]) for key, own in streamed.items()}
    args, kwargs = tree_map_only(StreamedTensor, lambda own: views[id(own)], (args, kwargs))
    result = operation(*args, **kwargs)
    for matrix in {own.matrix for own in changed if isinstance(own, StreamedTensor)}:
        matrix.keep(wholes[matrix])
        if matrix.on_card is not wholes[matrix]:  # it has come again since, with its old values
            matrix.leave()
    origins = {id(view): streamed[key] for key, view in views.items()}
    return tree_map_only(torch.Tensor, lambda own: origins.get(id(own), own), result)
