"""Imported by ms-swift: it counts what the card is asked to do in step 3, which makes no check, into `work.json`."""

import collections
import json
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from transformers.trainer_callback import CallbackHandler

STEP = 3
COPIES = ("copy_", "_to_copy", "clone", "cat", "index_select", "index")
WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero", "item")
aten = torch.ops.aten
counts = collections.Counter()


def attention_flops(query, starts):
    """As torch counts a forward pass, which takes no notice of the causal mask."""
    if starts is None:
        rows, heads, length, size = query.shape
        return 4 * rows * heads * length**2 * size
    return 4 * query.shape[-2] * query.shape[-1] * int(starts.cpu().diff().long().square().sum())


def flops_of(packet, args, kwargs, result):
    if packet is aten._flash_attention_forward:
        return attention_flops(args[0], args[3])
    if packet is aten._flash_attention_backward:
        return 2.5 * attention_flops(args[1], args[6])
    if "scaled_dot_product" in packet.__name__:
        return 2.5 * attention_flops(args[1], None) if "backward" in packet.__name__ else attention_flops(args[0], None)
    formula = flop_registry.get(aten.addmm if packet is aten.addmm_ else packet)
    return formula(*args, **kwargs, out_val=result) if formula else 0


class Counter(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        inputs, outputs = ([own for own in tree_leaves(part) if torch.is_tensor(own)] for part in (args, result))
        name = operation.overloadpacket.__name__
        if operation.is_view or not any(own.is_cuda for own in (*inputs, *outputs)):
            return result
        counts["calls"] += 1
        counts["flops"] += flops_of(operation.overloadpacket, args, kwargs, result)
        if name in COPIES:
            counts["copied"] += outputs[0].nbytes
        is_masked = name.startswith("index") and any(own.is_cuda and own.dtype is torch.bool for own in inputs[1:])
        blocks = len({own.device for own in (*inputs, *outputs)}) > 1 and name in ("copy_", "_to_copy")
        blocks = blocks and not (kwargs.get("non_blocking") or args[2:] == (True,))
        counts["waits"] += name in WAITS or is_masked or blocks
        return result


counter = Counter()


def call_event(self, event, args, state, *rest, original=CallbackHandler.call_event, **kwargs):
    """A callback of the user's would make every step have a small check."""
    if state.global_step == STEP - 1 and event == "on_step_begin":
        counter.__enter__()
    if state.global_step == STEP - 1 and event == "on_pre_optimizer_step":
        counter.__exit__(None, None, None)
        Path("work.json").write_text(json.dumps(counts))
    return original(self, event, args, state, *rest, **kwargs)


CallbackHandler.call_event = call_event
