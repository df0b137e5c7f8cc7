"""Keeping ranks in step while one of them runs more pieces than the others, or runs a step again."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Callable, Iterator

import torch

from .patches import replaced
from .weights import size_of, trained_weights

_BUCKET_BYTES = 16 << 20
_SMALL_SHARE = 0.02  # of the weights: so few gradients are reduced too quickly for the overlap with backward to matter
_SMALL_BYTES = 32 << 20


def are_several() -> bool:
    return bool(
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )


def ddp_of(trainer: Any) -> Any:
    model = trainer.model_wrapped
    return model if isinstance(model, torch.nn.parallel.DistributedDataParallel) else None


def has_own_rules(ddp: Any) -> bool:
    """For reducing gradients. Frozen weights that it ignores, as streamed ones, have none."""
    ignored = getattr(ddp, "parameters_to_ignore", ())
    trained = (name for name, weight in ddp.module.named_parameters() if weight.requires_grad)
    return bool(getattr(ddp, "_comm_hooks", None)) or any(name in ignored for name in trained)


def rebuild_buckets(ddp: Any) -> None:
    """DDP does so once, on all ranks together, after its first round."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def collectives_so_far() -> int:
    return int(torch.distributed.group.WORLD._get_sequence_number_for_group()) if are_several() else 0


def from_all(value: Any) -> list[Any]:
    values = [value] * (torch.distributed.get_world_size() if are_several() else 1)
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def least(counts: list[int], device: Any) -> list[int]:
    if not are_several() or not counts:
        return counts
    agreed = torch.tensor(counts, device=device)
    torch.distributed.all_reduce(agreed, torch.distributed.ReduceOp.MIN)
    return list(agreed.tolist())


@contextlib.contextmanager
def on_its_own(trainer: Any) -> Iterator[list[str]]:
    """While it lasts, this rank gathers nothing and DDP reduces nothing. The list grows with each gather left out."""
    accelerator, ddp, gathers = trainer.accelerator, ddp_of(trainer), []

    def local(value: Any, *_: Any, **__: Any) -> Any:
        gathers.append("gather")
        return torch.atleast_1d(value) if torch.is_tensor(value) else value

    with contextlib.ExitStack() as undo:
        if are_several():
            undo.enter_context(replaced(accelerator, gather=local, gather_for_metrics=local))
        if ddp is not None:
            undo.enter_context(replaced(ddp, require_forward_param_sync=False))
            undo.enter_context(ddp.no_sync())
            if ddp.find_unused_parameters:  # or step 1 would count the weights that were used here
                undo.callback(ddp.reducer._get_local_used_map().zero_)
        yield gathers


class Reduction:
    """DDP reduces during the last backward pass, which therefore cannot be run again. Few gradients can wait."""

    def __init__(self, trainer: Any, *, may_wait: bool) -> None:
        self._ddp = ddp = ddp_of(trainer)
        weights = trained_weights(trainer)
        trained, everything = size_of(weights), size_of(trainer.model.parameters())
        buckets: dict[Any, list[Any]] = {}
        for weight, end in zip(weights, itertools.accumulate(size_of([weight]) for weight in weights)):
            buckets.setdefault((weight.dtype, weight.device, end // _BUCKET_BYTES), []).append(weight)
        self._buckets = list(buckets.values())
        may_wait = may_wait and ddp is not None and not has_own_rules(ddp)
        self._waits = may_wait and trained < max(_SMALL_BYTES, everything * _SMALL_SHARE)

    @contextlib.contextmanager
    def watched(self, on_its_way: Callable[[], None]) -> Iterator[None]:
        """Tells when a forward pass has ended whose backward pass reduces. Until then, DDP has not noticed it."""

        def after_forward(*_: Any) -> None:
            if self._ddp.require_backward_grad_sync:
                on_its_way()

        with self._ddp.module.register_forward_hook(after_forward) if self._ddp else contextlib.nullcontext():
            yield

    def begin_step(self) -> None:
        """What DDP shares in a step's first forward pass, since that may be a check's, or be run again."""
        if self._ddp is None:
            return
        rebuild_buckets(self._ddp)
        if self._ddp.will_sync_module_buffers():
            self._ddp._sync_buffers()
            self._ddp.require_forward_param_sync = False

    def begin_again(self) -> None:
        """After a step that all ranks gave up. They got unequally far, so only some would share the buffers again."""
        if self._ddp is not None:
            self._ddp.require_forward_param_sync = False
        self.begin_step()

    @property
    def is_due(self) -> bool:
        """Whether DDP would itself reduce in the next backward pass."""
        return self._ddp is not None and self._ddp.require_backward_grad_sync and not self._waits

    def held_back(self) -> Any:
        return self._ddp.no_sync() if self._waits else contextlib.nullcontext()

    def end_step(self) -> None:
        if not self._waits:
            return
        self._ddp.require_forward_param_sync = True
        for bucket in self._buckets:
            self._reduce(bucket)

    def _reduce(self, weights: list[Any]) -> None:
        """As DDP does: divided, then summed. A weight that no rank has used keeps no gradient."""
        is_used = [weight.grad is not None for weight in weights]
        parts = [
            (weight.grad if used else torch.zeros_like(weight)).reshape(-1) for weight, used in zip(weights, is_used)
        ]
        marks = parts[0].new_ones(len(weights)) if all(is_used) else parts[0].new_tensor(is_used)
        flat = torch.cat([*parts, marks]).div_(self._ddp.process_group.size())
        torch.distributed.all_reduce(flat, group=self._ddp.process_group)
        *sums, marks = flat.split([*map(len, parts), len(weights)])
        for weight, total, used in zip(weights, sums, is_used if all(is_used) else marks.tolist()):
            if weight.grad is not None:
                weight.grad.copy_(total.view_as(weight))
            elif used:
                weight.grad = total.view_as(weight).clone()
