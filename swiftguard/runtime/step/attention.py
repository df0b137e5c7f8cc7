"""Attention over rows that lie end to end, each of which sees only itself."""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any, Callable, Sequence

import torch

_CAUSAL = "causal_mask_function"
_WINDOW = "sliding_window_overlay.<locals>.inner_mask"
_OF_ALL_ROWS = ("position_ids", "cache_position")
# Any other option, such as soft-capping or sinks, is left to the model's own attention.
_WITHOUT_EFFECT = frozenset(
    ("scaling", "sliding_window", "is_causal", "num_items_in_batch", "return_dict", "logits_to_keep", "labels")
)
_IDLE_PREFIXES = ("output_", "use_", "mm_token_type")
_WIDEST_HEAD = 192  # past this, only some cards have the kernel's backward pass


class PackedMask:
    """In the place of a mask. So it reaches each layer, and reaches it again under checkpointing."""

    def __init__(self, lengths: Sequence[int], window: int | None, of_the_longest: Callable[[], Any]) -> None:
        self.lengths = lengths
        self.window = window
        self.of_the_longest = functools.lru_cache(None)(of_the_longest)
        self.starts = functools.lru_cache(None)(functools.partial(_starts, lengths))
        self.has_kernel = False
        self.uses = 0


def is_causal(rule: Any, window: int | None) -> bool:
    """Whether transformers' rule for a mask is that, within the window, and no more. Short rows would not show it."""
    parts = inspect.getclosurevars(rule).nonlocals["mask_functions"] if rule.__name__ == "and_mask" else [rule]
    return {part.__qualname__ for part in parts} == ({_CAUSAL, _WINDOW} if window else {_CAUSAL})


def attend(usual: Callable[..., Any], module: Any, *args: Any, **options: Any) -> Any:
    """In the place of the model's `usual` function, whose arguments are the query, key, value and mask."""
    mask = args[3] if len(args) > 3 else options.get("attention_mask")
    if not isinstance(mask, PackedMask):
        return usual(module, *args, **options)
    mask.uses += 1
    options = {name: value for name, value in options.items() if name not in (*_OF_ALL_ROWS, "attention_mask")}
    if mask.has_kernel and len(args) < 5 and _is_plain(module, mask, options):
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else args[0].dtype
        (width, *others) = {own.shape[-1] for own in args[:3]}
        if dtype.itemsize == 2 and not others and not width % 8 and width <= _WIDEST_HEAD:
            return _at_once([own.to(dtype) for own in args[:3]], mask, options.get("scaling")), None
    whole = mask.of_the_longest()
    outputs = []
    for length, *row in zip(mask.lengths, *(own.split(mask.lengths, 2) for own in args[:3])):
        own = None if whole is None else whole[..., :length, :length].to(row[0].device)
        outputs.append(usual(module, *row, own, *args[4:], **options)[0])
    return torch.cat(outputs, 1), None


def _is_plain(module: Any, mask: PackedMask, options: dict[str, Any]) -> bool:
    given = (name for name, value in options.items() if torch.is_tensor(value) or value)
    if any(name not in _WITHOUT_EFFECT and not name.startswith(_IDLE_PREFIXES) for name in given):
        return False
    looks_back = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    return bool(looks_back and options.get("sliding_window") == mask.window)


def _starts(lengths: Sequence[int], device: Any) -> Any:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


def _at_once(tensors: Sequence[Any], mask: PackedMask, scale: float | None) -> Any:
    query, key, value = (own.squeeze(0).transpose(0, 1) for own in tensors)
    starts = mask.starts(query.device)
    longest = max(mask.lengths)
    options: dict[str, Any] = {"scale": scale}
    if mask.window and mask.window < longest:
        options.update(window_size_left=mask.window - 1, window_size_right=0)
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, starts, starts, longest, longest, 0.0, True, False, **options)[0].unsqueeze(0)


@functools.lru_cache(None)
def has_kernel(device: Any) -> bool:
    """Tried on a few numbers, since it is private to torch and old cards lack it. The check's rows fill no window."""
    if device.type != "cuda" or not hasattr(torch, "get_autocast_dtype"):
        return False
    draw = torch.Generator().manual_seed(0)
    given = [torch.randn(1, heads, 12, 16, generator=draw).half().float().requires_grad_() for heads in (4, 2, 2)]
    rows = torch.block_diag(torch.ones(7, 7), torch.ones(5, 5)).tril()
    try:
        for window in (None, 3):
            query, key, value = (own.repeat_interleave(4 // own.shape[1], 1) for own in given)
            scores = query @ key.mT * 0.3 + rows.triu(1 - (window or 12)).log()
            wanted = (scores.softmax(-1) @ value).transpose(1, 2)
            found = _at_once([own.to(device, torch.half) for own in given], PackedMask([7, 5], window, list), 0.3)
            sides = [(own, *torch.autograd.grad(own.square().sum(), given)) for own in (wanted, found.float().cpu())]
            if not all((ours - theirs).norm() < 0.02 * theirs.norm() for theirs, ours in zip(*sides)):
                return False
    except (RuntimeError, TypeError, AttributeError) as error:
        if isinstance(error, torch.cuda.OutOfMemoryError):  # which says nothing of the kernel
            raise
        return False
    return True
