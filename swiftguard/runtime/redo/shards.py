"""Putting the state of DeepSpeed or of FSDP 2 back to where it was between two steps. No tensor is copied."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import operator
import sys
from typing import Any, Iterable

import torch

from ..trainers.sharding import engines_of, fsdp2_groups_of, fsdp2_roots_of
from ..weights import trained_weights
from .snapshot import sample_of

_CONTAINERS = (dict, list, set, collections.deque)
_WITH_STATE = ("deepspeed.runtime", "deepspeed.utils.timer")
_COUNTERS = ("global_steps", "skipped_steps", "micro_steps", "micro_step_id", "loss_scale")
_HOOKS = ("forward_hooks", "backward_hooks")  # a generation takes ZeRO-3's off and adds new ones, and that stands
_COUNTS_OF_A_MODULE = ("applied_pre_backward_ref_cnt", "ds_grads_remaining")


class Shards:
    """Those of a run that is not sharded are its gradients."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._engines = engines_of(trainer)
        self._roots = fsdp2_roots_of(trainer)
        self._weights = trained_weights(trainer)
        gathering = [engine for engine in self._engines if engine.zero_optimization_stage() == 3]
        self._modules = [module for engine in gathering for module in engine.module.modules()]
        self._gathered = [own for engine in gathering for own in engine.module.parameters() if hasattr(own, "ds_id")]

    @property
    def masters(self) -> list[Any]:
        """ZeRO's optimizer steps these in the place of the weights."""
        optimizer = self._engines[0].optimizer if self._engines else None
        names = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat")
        return [master for name in names for master in getattr(optimizer, name, ())]

    @property
    def own(self) -> list[Any]:
        """What no `Snapshot` may look into: it would put back only a part."""
        modules = (module for root in self._roots for module in root.modules())
        states = [module._get_fsdp_state() for module in modules if hasattr(type(module), "_get_fsdp_state")]
        groups = [group for root in self._roots for group in fsdp2_groups_of(root)]
        return [*self.masters, *self._gathered, *states, *groups]

    def note(self) -> Noted:
        stack = getattr(sys.modules.get("deepspeed.runtime.zero.parameter_offload"), "FWD_MODULE_STACK", [])
        return Noted(
            _copies_from([*self._engines, stack]),
            {id(module): dict(own) for module in self._modules if (own := vars(module).get("_external_params"))},
            [weight.is_external_param for weight in self._gathered],
            [weight for weight in self._gathered if weight.ds_status.name == "AVAILABLE"],
        )

    def rewind(self, noted: Noted) -> None:
        """Nothing may be in flight. It needs no other rank, and `regather` must follow."""
        for root in self._roots:
            _rewind_fsdp2(root)
        for weight in self._weights:
            weight.grad = None
            if hasattr(weight, "grad_accum"):
                weight.grad_accum = None
        self._release(noted)
        for container, kept in noted.copies:
            if isinstance(kept, dict):
                kept.update({name: container[name] for name in _HOOKS if name in container})
            if not _is_as(container, kept):
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(kept)
        for coordinator in self._coordinators():
            for value in (*vars(coordinator).values(), *vars(type(coordinator)).values()):
                if hasattr(value, "cache_clear"):  # only one rank may have filled it
                    value.cache_clear()
        if self._trainer.is_deepspeed_enabled:
            self._drop_zeros_gradients(self._engines[0])

    def regather(self, noted: Noted) -> None:
        """ZeRO-3 keeps its small weights whole between steps."""
        if noted.available:
            noted.available[0].all_gather(noted.available)

    def fingerprint(self, noted: Noted) -> dict[str, Any]:
        """After `rewind`. Ranks that differ in it would go on to different collectives, or to different weights."""
        owners = [own for engine in self._engines for own in (engine, engine.optimizer)]
        are_alike = not (self._gathered or self._roots)
        return {
            "what could not be put back": sum(not _is_as(*pair) for pair in noted.copies),
            "their gradients": sum(weight.grad is not None for weight in self._weights),
            "their weights": _digest(self._weights) if are_alike else None,
            "ZeRO's counters": [str(getattr(owner, name, None)) for owner in owners for name in _COUNTERS],
            "ZeRO's trace": [_outline_of(coordinator) for coordinator in self._coordinators()],
            "the weights that are whole": [
                [weight.ds_id for weight in noted.available],
                [weight.ds_id for weight in self._gathered if weight.ds_status.name != "NOT_AVAILABLE"],
                [group.is_sharded for root in self._roots for group in fsdp2_groups_of(root)],
            ],
            "the weights that modules borrow": [len(vars(own).get("_external_params", ())) for own in self._modules],
        }

    def _release(self, noted: Noted) -> None:
        """Whatever was gathered may hold another rank's zeros. The shards are sound."""
        for weight, is_external in zip(self._gathered, noted.are_external):
            weight.ds_active_sub_modules.clear()
            weight.is_external_param = is_external
            # Its own `partition` would wait for a gather that may have failed half way.
            sys.modules["deepspeed.runtime.zero.partition_parameters"].free_param(weight)
        for module in self._modules:
            own = vars(module)
            own.update({name: 0 for name in _COUNTS_OF_A_MODULE if name in own})
            own.get("ds_recompute_parameters", set()).clear()
            if "_external_params" in own:  # learnt in a forward pass, so a rank that got further would gather more
                own["_external_params"] = dict(noted.borrowed.get(id(module), {}))
            if hasattr(module._parameters, "_in_forward"):
                module._parameters._in_forward = False

    def _coordinators(self) -> list[Any]:
        """Older releases have one for training and one for evaluation."""
        found = []
        for engine in self._engines:
            own = getattr(getattr(engine.optimizer, "parameter_offload", engine.optimizer), "__dict__", {})
            found += [own.get("param_coordinator"), *own.get("param_coordinators", {}).values()]
        return list(filter(None, found))

    def _drop_zeros_gradients(self, engine: Any) -> None:
        """Those in buffers that it keeps. A weight that the next step leaves unused would be stepped by them."""
        optimizer = engine.optimizer
        own = vars(optimizer)
        buffers = [own.get("grad_partitions_flat_buffer"), *own.get("grad_partitions_flat_buffers", {}).values()]
        for buffer in (*buffers, *(master.grad for master in self.masters)):
            if buffer is not None:
                buffer.zero_()
        if not optimizer.optimizer.state:  # views would keep a rehearsal's moments alive
            for mapping in filter(None, (getattr(weight, "_hp_mapping", None) for weight in self._weights)):
                mapping.optim_fragment = None


@dataclasses.dataclass(frozen=True)
class Noted:
    copies: list[tuple[Any, Any]]  # each container, with what it held
    borrowed: dict[int, dict[Any, Any]]  # by the id of a module, the weights of others that it gathers
    are_external: list[bool]
    available: list[Any]


def _copies_from(level: list[Any]) -> list[tuple[Any, Any]]:
    """Of every container that these lead to, and of the attributes of DeepSpeed's objects, whose names drift."""
    copies: list[tuple[Any, Any]] = []
    seen = set()
    for value in level:  # which grows
        if id(value) in seen:
            continue
        seen.add(id(value))
        container = value if isinstance(value, _CONTAINERS) else vars(value)
        if type(value).__name__ == "InflightParamRegistry":  # its gathers are dropped, and never waited for
            copies.append((value.data, {}))
            continue
        kept = dict(container) if isinstance(container, dict) else list(container)
        copies.append((container, kept))
        items = kept.values() if isinstance(kept, dict) else kept
        if kinds := set(filter(_holds_state, set(map(type, items)))):
            level.extend(item for item in items if type(item) in kinds)
    return copies


@functools.lru_cache(maxsize=None)
def _holds_state(kind: Any) -> bool:
    if issubclass(kind, _CONTAINERS):
        return True
    is_constant = issubclass(kind, (enum.Enum, tuple)) or kind.__name__.endswith("ParamInTrace")
    is_deepspeeds = str(kind.__module__).startswith(_WITH_STATE) and bool(kind.__dictoffset__)
    return is_deepspeeds and not is_constant and not issubclass(kind, (torch.nn.Module, torch.Tensor))


def _is_as(container: Any, kept: Any) -> bool:
    if len(container) != len(kept):
        return False
    if isinstance(kept, dict):
        return all(key in container and dict.__getitem__(container, key) is value for key, value in kept.items())
    return container == set(kept) if isinstance(container, set) else all(map(operator.is_, container, kept))


def _outline_of(coordinator: Any) -> list[Any]:
    values = [value for _, value in sorted(vars(coordinator).items())]
    sizes = [len(value) for value in values if isinstance(value, (*_CONTAINERS, tuple))]
    return [*sizes, *(str(value) for value in values if isinstance(value, (int, enum.Enum)))]


def _digest(weights: Iterable[Any]) -> int:
    sums = (sample_of(weight).view(torch.uint8).sum() for weight in weights)
    return sum(place * int(own) for place, own in enumerate(sums, start=1))


def _rewind_fsdp2(root: Any) -> None:
    """Its own reset leaves the gradients that it has not yet reduced, and they would be added to the next."""
    root.reset_iter_state()
    for group in fsdp2_groups_of(root):
        for weight in group.fsdp_params:
            weight.unsharded_accumulated_grad = None
            if hasattr(weight, "_unsharded_param"):
                weight._unsharded_param.grad = None
