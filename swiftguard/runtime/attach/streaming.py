"""`streamed_layers`: models are loaded so that the matrices of their layers are never on the card all at once."""

from __future__ import annotations

import dataclasses
import logging
import os
import sys
from typing import Any, Callable
from unittest import mock

import torch

from ..offload import four_bit, streamers
from ..offload.streamed_tensor import StreamedTensor, become
from ..offload.visits import Matrix, Streamer
from ..offload.weight_store import STORE, is_mapped, on_the_host
from ..patches import after_import, replaced, wrap
from ..step.savers import main_stack
from ..weights import models_of

_MARK = "_swiftguard_streams"  # on the list of a model's layers
_GIB = 1 << 30

_warn = logging.getLogger("swiftguard").warning


def install(modeling_utils: Any) -> None:
    model = modeling_utils.PreTrainedModel
    if not (hasattr(modeling_utils, "LoadStateDictConfig") and hasattr(modeling_utils, "_get_device_map")):
        _refuse("this version of transformers loads its weights in another way")
        return
    wrap(model, "_load_pretrained_model", _load)
    model._load_pretrained_model = staticmethod(model._load_pretrained_model)
    wrap(modeling_utils, "_get_device_map", _device_map)
    wrap(torch.nn.ModuleList, "_apply", _move)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _replicate)
    after_import("transformers.trainer", lambda module: wrap(module.Trainer, "__init__", _construct))


def tell_the_cost(count: int) -> None:
    """Once it is known how many layers the training streams."""
    whole, *others = streamers.resident_sizes() or (0, 0)
    size = whole - others[:count][-1]
    if size > STORE.room:
        _warn(
            "swiftguard: the host has room to pin %.1f GiB of the %.1f GiB of weights that are streamed. The rest are "
            "read from their files at each visit, while the card waits: a step may take several times as long",
            STORE.room / _GIB,
            size / _GIB,
        )


def _refuse(reason: str) -> None:
    _warn("swiftguard: streamed_layers is left as typed: %s", reason)


def _device_map(original: Callable[..., Any], model: Any, asked: Any, most: Any, quantiser: Any) -> Any:
    """`auto` would leave on the host what one card cannot hold, in a way that no Trainer can train."""
    is_one_card = isinstance(asked, str) and torch.cuda.device_count() == 1
    is_streamed = is_one_card and _takes(quantiser) and main_stack(model)
    return original(model, {"": 0} if is_streamed else asked, most, quantiser)


def _takes(quantiser: Any) -> bool:
    return quantiser is None or four_bit.can_stream(quantiser)


def _load(
    original: Callable[..., Any], model: Any, state: Any, files: Any, config: Any, *args: Any, **kwargs: Any
) -> Any:
    """`model` has no values yet. All but the matrices go where they were sent, and are initialised as typed."""
    stack = main_stack(model)
    places = {torch.device("meta" if own == "disk" else own) for own in (config.device_map or {"": "cpu"}).values()}
    device = places.pop()
    reasons = {
        "its quantisation is not the 4 bits of a recent bitsandbytes": not _takes(config.hf_quantizer),
        "the model is spread over several devices": places or device.type not in ("cpu", "cuda"),
        f"{type(model).__name__} has no list of layers that can be checkpointed": not stack,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        _refuse(reason)
        return original(model, state, files, config, *args, **kwargs)
    setattr(stack, _MARK, True)
    if device.type == "cpu":  # they are streamed once it is moved
        return original(model, state, files, config, *args, **kwargs)
    if config.hf_quantizer:
        hook = _streaming_once_quantised(stack, device)
    else:
        hook = _spare_the_host
        matrices = {id(weight) for weight in stack.parameters() if weight.ndim > 1}
        names = [name for name, weight in model.named_parameters() if id(weight) in matrices]
        config = dataclasses.replace(config, device_map={"": device, **dict.fromkeys(names, "cpu")})
    # One weight at a time, or those that are cast would pile up before the hook saw them.
    in_turn = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    no_warm_up = replaced(sys.modules["transformers.modeling_utils"], caching_allocator_warmup=lambda *_, **__: None)
    with in_turn, no_warm_up, torch.nn.modules.module.register_module_parameter_registration_hook(hook):
        result = original(model, state, files, config, *args, **kwargs)
    _stream(stack, device)
    return result


def _streaming_once_quantised(stack: Any, device: Any) -> Callable[[Any, str, Any], Any]:
    """Each weight is quantised on the card as typed, and leaves before the next comes."""
    streamer = Streamer(torch.empty(0, device=device).device, len(stack))
    layers = {module: number for number, layer in enumerate(stack) for module in layer.modules()}
    return lambda module, _, weight: four_bit.streamed(weight, streamer, layers[module]) if module in layers else None


def _spare_the_host(module: Any, name: str, weight: Any, /) -> None:
    if weight is not None and weight.device.type == "cpu" and not is_mapped(weight):
        weight.data = on_the_host(weight)


def _move(original: Callable[..., Any], stack: Any, change: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    if vars(stack).get(_MARK) and (device := change(torch.empty(0, device="cpu")).device).type == "cuda":
        _stream(stack, device)
    return original(stack, change, *args, **kwargs)


def _stream(stack: Any, device: Any) -> None:
    """Its frozen matrices that are on the host. Until any is frozen, all may be."""
    found = [(number, weight) for number, layer in enumerate(stack) for weight in layer.parameters() if weight.ndim > 1]
    frozen = [(number, weight) for number, weight in found if not weight.requires_grad]
    streamer = Streamer(torch.empty(0, device=device).device, len(stack))
    for number, weight in frozen or found:
        if type(weight) is torch.nn.Parameter and weight.device.type == "cpu" and weight.numel():
            become(weight, StreamedTensor.of(Matrix(streamer, number, weight)))
    if _show_the_hosts not in stack._state_dict_hooks.values():
        stack._register_state_dict_hook(_show_the_hosts)


def _show_the_hosts(stack: Any, state: dict[str, Any], *_: Any) -> None:
    """Whatever saves a state reads its memory directly."""
    for name, value in state.items():
        if isinstance(value, StreamedTensor) and not isinstance(value, torch.nn.Parameter):
            state[name] = value.on_host()


def _construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """By now it is known which weights are trained, and those belong on the card."""
    original(trainer, *args, **kwargs)
    for weight in models_of(trainer)[0].parameters():
        if isinstance(weight, StreamedTensor) and weight.requires_grad:
            become(weight, weight.on_host().to(weight.device))


def _replicate(original: Callable[..., None], ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """Every rank has read the same files. Rank 0's copy would only take their place, in memory that is not mapped."""
    frozen = [(name, weight) for name, weight in module.named_parameters() if not weight.requires_grad]
    names = [name for name, weight in frozen if isinstance(weight, StreamedTensor)]
    module._ddp_params_and_buffers_to_ignore = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names]
    original(ddp, module, *args, **kwargs)
