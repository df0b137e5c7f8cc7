"""The savers: ways to run a step in less memory, with the same gradient. They patch the model only during a step."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from ..offload.host_memory import HostStore
from ..patches import replaced
from ..shared.plan import CHUNK, TILE, Plan
from ..weights import models_of
from .logits import Chunking, LazyLogits, as_now
from .saver import Patch, Saver, Step
from .slices import in_tiles, positions_in

_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp")
_TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vpm")
_CHECKPOINT = "_gradient_checkpointing_func"


class ChunkedLoss(Saver):
    name = "chunked_loss"
    why_unused = "the model makes its logits in no output layer that can be run in slices"
    helps_evaluation = True
    least_tokens = CHUNK

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "" if hasattr(torch, "get_autocast_dtype") else "its torch is older than 2.4"

    def patches(self, model: Any) -> Iterator[Patch]:
        head = head_of(model)
        if head is not None and not self._step.keeps_logits:
            yield head, "_call_impl", functools.partial(self._head, head)  # outside the module's hooks

    def _head(self, head: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step = self._step
        is_long = len(args) == 1 and not kwargs and positions_in(args[0]) > (0 if step.is_zero3 else step.chunking.size)
        is_plain = type(head) is torch.nn.Linear and "forward" not in vars(head)
        if not is_long or (step.is_zero3 and not is_plain):
            return call(*args, **kwargs)
        (hidden,) = args
        is_frozen = not any(weight.requires_grad for weight in head.parameters())
        if step.is_zero3:
            hidden, call = _gathered_once(head, call, hidden)
        self._note_its_use()
        later = as_now(call, hidden.device.type, list(head.modules()))
        return LazyLogits.of(hidden, later, step.chunking, is_frozen=is_frozen)


class DetachedTower(Saver):
    """For checkpointing's sake, a hook makes a tower's first output need a gradient, which nothing then uses."""

    name = "detached_tower"
    why_unused = "no frozen vision tower builds a graph"

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "" if _frozen_towers(trainer.model) else cls.why_unused

    def patches(self, model: Any) -> Iterator[Patch]:
        parts = (part for tower in _frozen_towers(model) for part in tower.modules())
        return ((part, "_call_impl", self._detached) for part in parts if part._forward_hooks)

    def _detached(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if not (type(output) is torch.Tensor and output.requires_grad and output.is_leaf):
            return output
        self._note_its_use()
        return output.detach()


class TiledMlp(Saver):
    name = "tiled_mlp"
    why_unused = "the model has no MLP that takes only the hidden states"
    helps_evaluation = True
    least_tokens = TILE

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "the router's loss reads all positions at once" if balances_experts else ""

    def patches(self, model: Any) -> Iterator[Patch]:
        return ((mlp, "forward", self._mlp) for mlp in _outermost(model, _MLP_NAMES))

    def _mlp(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        plan = self._step.plan
        positions = positions_in(args[0]) if len(args) == 1 and not kwargs else 0
        count = -(-positions // plan.tile) if positions > plan.savers[self.name] else 1
        if self._step.is_zero3 and positions:  # each tile gathers the weights, so all ranks run as many
            most = torch.tensor(count, device=args[0].device)
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            count = int(most)
        if count < 2:
            return forward(*args, **kwargs)
        self._note_its_use()
        return in_tiles(forward, args[0], count)


class ActivationOffload(Saver):
    name = "activation_offload"
    needs_checkpointing = True

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._store = HostStore()

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "the run is in host memory already" if trainer.args.device.type == "cpu" else ""

    def patches(self, model: Any) -> Iterator[Patch]:
        return ((layer, _CHECKPOINT, self._checkpoint) for layer in model.modules() if _CHECKPOINT in vars(layer))

    def _checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_long = len(args) > 1 and positions_in(args[1]) > self._step.plan.savers[self.name]
        if not (is_long and torch.is_grad_enabled()):
            return original(*args, **kwargs)
        self._note_its_use()
        return self._store.checkpoint(original, *args, **kwargs)


KINDS = {kind.name: kind for kind in Saver.__subclasses__()}


class Savers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.chunking = Chunking(CHUNK)
        self.used: set[str] = set()

    @contextlib.contextmanager
    def patched(self, plan: Plan, *, keeps_logits: bool) -> Iterator[None]:
        self.chunking.size = plan.chunk
        models = models_of(self._trainer) if KINDS.keys() & plan.switches else []
        is_zero3 = any(hasattr(weight, "ds_id") for model in models for weight in model.parameters())
        step = Step(plan, keeps_logits, is_zero3, self.chunking, self.used)
        savers = [kind(step) for name, kind in KINDS.items() if name in plan.switches]
        with contextlib.ExitStack() as undo:
            for module, name, wrapper in (own for model in models for saver in savers for own in saver.patches(model)):
                undo.enter_context(replaced(module, **{name: functools.partial(wrapper, getattr(module, name))}))
            yield


def head_of(model: Any) -> Any:
    return getattr(model, "get_output_embeddings", lambda: None)()


def _frozen_towers(model: Any) -> list[Any]:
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
