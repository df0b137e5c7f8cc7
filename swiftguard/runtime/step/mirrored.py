"""Labels and masks that keep a copy on the host, so that reading them does not wait for the card."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch.utils._pytree import tree_flatten, tree_map

# What losses and metrics do to them first. Each is exact, draws nothing, and changes nothing in place.
_FOLLOWED = frozenset(
    ("getitem", "ne", "eq", "pad", "roll", "contiguous", "view", "reshape", "flatten", "int", "argmax", "min")
)
_READING = frozenset(("cpu", "item", "tolist"))


class Mirrored(torch.Tensor):  # type: ignore[misc,unused-ignore]
    """Any other operation gives a plain tensor, and after a change in place the copy is not used."""

    plain: Any
    on_host: Any
    version: int

    @classmethod
    def of(cls, plain: Any, on_host: Any) -> Any:
        if plain.is_inference():  # it keeps no version
            return plain
        tensor = plain.as_subclass(cls)
        vars(tensor).update(plain=plain, on_host=on_host, version=plain._version)
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def call(side: str) -> Any:
            given = tree_map(lambda own: getattr(own, side) if isinstance(own, cls) else own, (args, kwargs or {}))
            return function(*given[0], **given[1])

        name = function.__name__[2:-2] if function.__name__.startswith("__") else function.__name__
        tensors = [own for own in tree_flatten((args, kwargs))[0] if torch.is_tensor(own)]
        is_known = all(isinstance(own, cls) and own.plain._version == own.version for own in tensors)
        if is_known and name in _READING:
            found = call("on_host")
            return found.clone() if torch.is_tensor(found) else found
        result = call("plain")
        if same := [own for own in tensors if isinstance(own, cls) and own.plain is result]:
            return same[0]
        is_followed = is_known and name in _FOLLOWED and type(result) is torch.Tensor
        return cls.of(result, call("on_host")) if is_followed else result


def mirror(sent: Any, collated: Any) -> None:
    """In `sent`, which is `collated` on the card. A batch that was there already is waited for now, and not again."""
    for name in ("labels", "attention_mask") if isinstance(sent, Mapping) else ():
        tensor = sent.get(name)
        if type(tensor) is torch.Tensor and tensor.is_cuda and tensor.is_contiguous() and not tensor.requires_grad:
            sent[name] = Mirrored.of(tensor, collated[name].to("cpu", copy=True).contiguous())
