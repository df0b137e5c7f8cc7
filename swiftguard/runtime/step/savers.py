"""The savers: ways to run a step in less memory, with the same gradient. They patch the model only during a step."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from ..offload.host_memory import HostStore
from ..patches import replaced
from ..protocol import CHUNK, Plan
from ..weights import models_of
from .logits import Chunking, LazyLogits, as_now
from .slices import in_tiles, positions_in

_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp")
_TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vpm")


class Savers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.chunking = Chunking(CHUNK)
        self.used: set[str] = set()
        self._plan = Plan()
        self._is_zero3 = False

    @contextlib.contextmanager
    def patched(self, plan: Plan, *, keeps_logits: bool) -> Iterator[None]:
        self._plan = plan
        self.chunking.size = plan.chunk
        with contextlib.ExitStack() as undo:

            def around(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
                undo.enter_context(replaced(module, **{name: functools.partial(wrapper, getattr(module, name))}))

            store, models = HostStore(), models_of(self._trainer) if plan.savers else []
            self._is_zero3 = any(hasattr(weight, "ds_id") for model in models for weight in model.parameters())
            for model in models:
                head = head_of(model)
                if "chunked_loss" in plan.savers and head is not None and not keeps_logits:
                    around(head, "_call_impl", functools.partial(self._head, head))  # outside the module's hooks
                for mlp in _outermost(model, _MLP_NAMES) if "tiled_mlp" in plan.savers else ():
                    around(mlp, "forward", self._mlp)
                for tower in frozen_towers(model) if "detached_tower" in plan.savers else ():
                    for part in (part for part in tower.modules() if part._forward_hooks):
                        around(part, "_call_impl", self._detached)
                for layer in model.modules() if "activation_offload" in plan.savers else ():
                    if "_gradient_checkpointing_func" in vars(layer):
                        around(layer, "_gradient_checkpointing_func", functools.partial(self._checkpoint, store))
            yield

    def _head(self, head: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_long = len(args) == 1 and not kwargs and positions_in(args[0]) > self.chunking.size * (not self._is_zero3)
        is_plain = type(head) is torch.nn.Linear and "forward" not in vars(head)
        if not is_long or (self._is_zero3 and not is_plain):
            return call(*args, **kwargs)
        (hidden,), is_frozen = args, not any(weight.requires_grad for weight in head.parameters())
        if self._is_zero3:
            hidden, call = _gathered_once(head, call, hidden)
        self.used.add("chunked_loss")
        later = as_now(call, hidden.device.type, list(head.modules()))
        return LazyLogits.of(hidden, later, self.chunking, is_frozen=is_frozen)

    def _mlp(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        positions = positions_in(args[0]) if len(args) == 1 and not kwargs else 0
        count = -(-positions // self._plan.tile) if positions > self._plan.savers["tiled_mlp"] else 1
        if self._is_zero3 and positions:  # each tile gathers the weights, so all ranks run as many
            most = torch.tensor(count, device=args[0].device)
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            count = int(most)
        if count < 2:
            return forward(*args, **kwargs)
        self.used.add("tiled_mlp")
        return in_tiles(forward, args[0], count)

    def _detached(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For checkpointing's sake, a hook makes a tower's first output need a gradient, which nothing then uses."""
        output = call(*args, **kwargs)
        if not (type(output) is torch.Tensor and output.requires_grad and output.is_leaf):
            return output
        self.used.add("detached_tower")
        return output.detach()

    def _checkpoint(self, store: HostStore, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (
            len(args) < 2
            or positions_in(args[1]) <= self._plan.savers["activation_offload"]
            or not torch.is_grad_enabled()
        ):
            return original(*args, **kwargs)
        self.used.add("activation_offload")
        return store.checkpoint(original, *args, **kwargs)


def head_of(model: Any) -> Any:
    return getattr(model, "get_output_embeddings", lambda: None)()


def frozen_towers(model: Any) -> list[Any]:
    """Those none of whose layers is trained. What follows the layers may be."""

    def is_trained(tower: Any) -> bool:
        layers = (part for part in tower.modules() if isinstance(part, torch.nn.ModuleList))
        return any(weight.requires_grad for part in layers for weight in part.parameters())

    return [tower for tower in _outermost(model, _TOWER_NAMES) if not is_trained(tower)]


def _outermost(module: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """So a mixture of experts is tiled as a whole."""
    for name, child in module.named_children():
        yield from [child] if name in names else _outermost(child, names)


def _gathered_once(head: Any, call: Callable[..., Any], hidden: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Ranks need different numbers of slices, so under ZeRO-3 those run on a copy of the gathered weights."""
    with replaced(head, forward=lambda own: (own.view_as(own), *(weight.clone() for weight in head.parameters()))):
        hidden, *weights = call(hidden)
    return hidden, lambda rows: torch.nn.functional.linear(rows, *weights)
