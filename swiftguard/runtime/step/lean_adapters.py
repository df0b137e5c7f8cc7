"""LoRA without peft's copies: its input stays in 16 bits, and its scale and sum are part of its second product."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

import torch

from ..patches import replaced
from ..trainers.authors import OURS, package_of
from .saver import Patch, Saver, is_hooked

_PLAIN = "peft.tuners.lora.layer.Linear"
_QUANTISED = ("peft.tuners.lora.bnb.Linear4bit", "peft.tuners.lora.bnb.Linear8bitLt")


class LeanAdapters(Saver):
    name = "lean_adapters"
    why_unused = "the model has no single plain LoRA adapter that computes in the precision of its layers"

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "" if _lora_layers(trainer.model) else cls.why_unused

    def patches(self, model: Any) -> Iterator[Patch]:
        layers = self._remembered(model, lambda: _lora_layers(model))
        return ((own, "forward", functools.partial(self._forward, own)) for own in layers if "forward" not in vars(own))

    def _forward(self, layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return forward(*args, **kwargs)
        return self._or_as_typed(lambda: self._lean(layer, *args), lambda: forward(*args))

    def _lean(self, layer: Any, inputs: Any) -> Any:
        """Adapters are switched within a step, as for DPO's reference, so each call looks at them anew."""
        names = layer.active_adapters
        if len(names) != 1 or names[0] not in layer.lora_A or layer.disable_adapters or layer.merged:
            return None
        (name,) = names
        base = layer.base_layer
        first = layer.lora_A[name]
        second = layer.lora_B[name]
        dropout = layer.lora_dropout[name]
        scale = layer.scaling[name]
        is_variant = name in getattr(layer, "lora_variant", ()) or getattr(layer, "use_dora", {}).get(name)
        is_plain = type(first) is type(second) is torch.nn.Linear and second.bias is None
        is_known = isinstance(scale, (int, float)) and type(dropout) in (torch.nn.Identity, torch.nn.Dropout)
        if is_variant or not (is_plain and is_known) or any(map(_is_changed, (base, first, second, dropout))):
            return None
        if inputs.dtype != first.weight.dtype and not torch.is_autocast_enabled(inputs.device.type):
            return None  # the adapter really computes in float32
        self._note_its_use()
        rows = inputs.reshape(-1, inputs.shape[-1])
        result = base(rows)  # of flat rows it is no view, which autograd would copy to change it
        is_ours = type(base) is torch.nn.Linear and not self._step.gathers_weights  # no other code holds the result

        def add(low: Any) -> Any:
            weight = second.weight.to(low.dtype).t()
            if low.dtype != result.dtype:
                return result.add(low @ weight, alpha=scale).to(result.dtype)
            return (result.addmm_ if is_ours else result.addmm)(low, weight, alpha=scale)

        with replaced(second, forward=add):  # inside its hooks, by which ZeRO-3 gathers it
            return second(first(_dropped(dropout, rows, first.weight.dtype))).view(*inputs.shape[:-1], result.shape[-1])


def _dropped(dropout: Any, rows: Any, typed: Any) -> Any:
    """On the CPU, the usual dropout would round its scale to the rows' 16 bits, where the `typed` one has 32."""
    is_on = dropout.training and 0 < getattr(dropout, "p", 0) < 1
    return torch.native_dropout(rows, dropout.p, True)[0] if is_on and rows.dtype != typed else dropout(rows)


def _kind_of(layer: Any) -> str:
    forward = type(layer).forward
    return f"{forward.__globals__['__name__']}.{type(layer).__name__}" if hasattr(forward, "__globals__") else ""


def _lora_layers(model: Any) -> list[Any]:
    layers = (module for module in model.modules() if _kind_of(module) in (_PLAIN, *_QUANTISED))
    return [own for own in layers if package_of(own.base_layer) in ("torch", "transformers", "bitsandbytes")]


def _is_changed(module: Any) -> bool:
    """The check's own change only rounds it anew. accelerate's and ms-swift's move its input to its device."""
    forward = vars(module).get("forward")
    if package_of(forward) == "swift" and getattr(forward, "__name__", "") == "keep_device_forward":
        forward = module.forward_origin
    is_own = forward is None or getattr(forward, "__func__", None) is type(module).forward
    return is_hooked(module) or not (is_own or package_of(forward) in (*OURS, "accelerate"))
