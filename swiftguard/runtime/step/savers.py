"""The savers: ways to run a step in less memory, with the same gradient. They patch the model only during a step."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from typing import Any, Callable, Iterator

import torch

from ..offload.host_memory import HostStore, Pinned
from ..patches import replaced
from ..shared.plan import CHUNK, FOR_SPEED, TILE, Plan
from ..trainers.sharding import gathers_its_weights
from ..weights import models_of
from . import fused_layers, lean_adapters  # noqa: F401 (they define savers)
from .chunked_loss import head_of as head_of
from .logits import Chunking
from .saver import Patch, Saver, Step, note_a_failure, why_it_fails
from .slices import in_tiles, positions_in

_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp")
_TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vpm")
_CHECKPOINT = "_gradient_checkpointing_func"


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
    least_tokens = TILE

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "the router's loss reads all positions at once" if balances_experts else ""

    def patches(self, model: Any) -> Iterator[Patch]:
        return ((mlp, "forward", self._mlp) for mlp in _outermost(model, _MLP_NAMES))

    def _mlp(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        plan = self._step.plan
        positions = positions_in(args[0]) if len(args) == 1 and not kwargs else 0
        count = -(-positions // tile_for(plan, positions)) if positions > plan.savers[self.name] else 1
        if self._step.gathers_weights and positions:  # each tile gathers the weights, so all ranks run as many
            count = _on_any_rank(count, args[0].device)
        if count < 2:
            return forward(*args, **kwargs)
        self._note_its_use()
        if self._step.gathers_weights:  # a rank that began again would gather more often than the others
            return in_tiles(forward, args[0], count)
        return self._or_as_typed(lambda: in_tiles(forward, args[0], count), lambda: forward(*args))


class ActivationOffload(Saver):
    name = "activation_offload"
    needs_checkpointing = True

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._store = HostStore(self._remembered("pinned", Pinned))

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "the run is in host memory already" if trainer.args.device.type == "cpu" else ""

    def patches(self, model: Any) -> Iterator[Patch]:
        return ((layer, _CHECKPOINT, self._checkpoint) for layer in model.modules() if _CHECKPOINT in vars(layer))

    def _checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_long = len(args) > 1 and positions_in(args[1]) > self._step.plan.savers[self.name]
        is_wanted = is_long and torch.is_grad_enabled()
        hooks = self._or_as_typed(lambda: self._store.send(args[1]), lambda: None) if is_wanted else None
        if hooks is None:
            return original(*args, **kwargs)
        self._note_its_use()
        with hooks:
            return original(*args, **kwargs)


class SparedLayers(Saver):
    """The last layers are not checkpointed, since the backward pass frees what they keep before it recomputes any."""

    name = "spared_layers"
    needs_checkpointing = True
    _spared = 0

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "" if main_stack(trainer.model) else "the model's layers are not checkpointed one by one"

    def patches(self, model: Any) -> Iterator[Patch]:
        layers = [own for own in self._remembered(model, lambda: main_stack(model)) if _CHECKPOINT in vars(own)]
        for number, layer in enumerate(layers):
            yield layer, _CHECKPOINT, functools.partial(self._checkpoint, number, len(layers))

    def _checkpoint(self, number: int, count: int, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._step
        hidden: Any = args[0] if args else getattr(function, "keywords", {}).get("hidden_states")
        tokens = positions_in(hidden)
        if not (tokens and torch.is_grad_enabled()):
            return original(function, *args, **kwargs)
        if not step.gathers_weights:
            self._spared = step.plan.layers_spared(count, tokens)
        elif number == 0:  # a layer that is run again gathers its weights again, which all ranks must join
            self._spared = step.plan.layers_spared(count, _on_any_rank(tokens, hidden.device))
        is_spared = number >= count - self._spared
        step.layers.update(run=tokens, recomputed=0 if is_spared else tokens)
        if not is_spared:
            return original(function, *args, **kwargs)
        self._note_its_use()
        return function(*args, **kwargs)


# A later one's patch goes around an earlier one's: tiles around a fused MLP, and sparing around the offload.
KINDS = {kind.name: kind for kind in Saver.__subclasses__()}


class Savers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._memory: dict[Any, Any] = {}
        self.chunking = Chunking(CHUNK)
        self.used: set[str] = set()
        self.failures: dict[str, str] = {}  # why each is left out of all further steps
        self.layers: Counter[str] = Counter()  # tokens times layers, "run" and "recomputed", under `Plan.spared`

    @contextlib.contextmanager
    def patched(self, plan: Plan, *, keeps_logits: bool) -> Iterator[None]:
        self.chunking.size = plan.chunk
        kinds = [kind for name, kind in KINDS.items() if name in plan.switches and name not in self.failures]
        models = models_of(self._trainer) if kinds else []
        gathers_weights = any(map(gathers_its_weights, models))
        shared = self.chunking, self.used, self._trainer, self.layers, self.failures, self._memory
        savers = [kind(Step(plan, keeps_logits, gathers_weights, *shared)) for kind in kinds]
        with contextlib.ExitStack() as undo:
            for model, saver in itertools.product(models, savers):
                for module, name, wrapper in saver.safe_patches(model):
                    undo.enter_context(replaced(module, **{name: functools.partial(wrapper, getattr(module, name))}))
            yield

    def stand_aside(self, plan: Plan, error: Exception) -> bool:
        """After a step's error that none could catch, as in the backward pass. Whether a redo would run otherwise.

        Those that save memory stay, or an OOM would hide an error that is the trainer's own.
        """
        names = [name for name in plan.savers if name in FOR_SPEED and name not in self.failures]
        for name in names:
            note_a_failure(self.failures, name, why_it_fails(error))
        return bool(names)


def tile_for(plan: Plan, positions: int) -> int:
    """Large tiles are quicker, but fewer than four would save little."""
    return min(plan.tile, max(TILE, -(-positions // 4)))


def _on_any_rank(count: int, device: Any) -> int:
    most = torch.tensor(count, device=device)
    torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
    return int(most)


def main_stack(model: Any) -> Any:
    """The layers of the language model, whose positions are the piece's tokens."""
    in_towers = {part for tower in _outermost(model, _TOWER_NAMES) for part in tower.modules()}
    lists = (own for own in model.modules() if isinstance(own, torch.nn.ModuleList) and own not in in_towers)
    stacks = [own for own in lists if all(hasattr(layer, "gradient_checkpointing") for layer in own)]

    def size(stack: Any) -> int:
        return sum(getattr(weight, "ds_numel", weight.numel()) for weight in stack.parameters())

    return max(stacks, key=size, default=())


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
