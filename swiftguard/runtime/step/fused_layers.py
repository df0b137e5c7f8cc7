"""Liger's kernels for norms, gated MLPs and rotary positions, in the modules that are found to compute just that."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import sys
from typing import Any, Callable, Iterator

import torch

from ..patches import replaced
from ..trainers.authors import package_of
from .saver import Patch, Saver, is_hooked

_ROTARY = "apply_rotary_pos_emb"
_NORM = "rms_norm", "LigerRMSNormFunction"
_ROPE = "rope", "LigerRopeFunction"
_GATES: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("swiglu", "LigerSiLUMulFunction"): torch.nn.functional.silu,
    ("geglu", "LigerGELUMulFunction"): functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}
_WIDEST = 65536  # that Liger takes


class FusedLayers(Saver):
    name = "fused_layers"
    why_unused = "no layer of the model computes what one of Liger's kernels does"

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        if trainer.args.device.type != "cuda":
            return "Liger's kernels need a CUDA device"
        return "" if importlib.util.find_spec("liger_kernel") else "liger-kernel is not installed"

    def patches(self, model: Any) -> Iterator[Patch]:
        self._remembered("tried", lambda: _try_the_kernels(self._step.trainer.args.device))
        for owner, name, fused in self._remembered((model, model.training), lambda: list(_recognised(model))):
            if name == _ROTARY or "forward" not in vars(owner):
                yield owner, name, functools.partial(self._call, fused)

    def _call(self, fused: Callable[..., Any], typed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def ours() -> Any:
            is_plain = not kwargs and len(args) == (4 if fused is _rotated else 1) and all(map(_suits_a_kernel, args))
            result = fused(*args) if is_plain else None
            if result is not None:
                self._note_its_use()
            return result

        return self._or_as_typed(ours, lambda: typed(*args, **kwargs))


def _suits_a_kernel(tensor: Any) -> bool:
    """Some of them run on the current device, and some count elements in 32 bits."""
    is_here = type(tensor) is torch.Tensor and tensor.is_cuda and tensor.device.index == torch.cuda.current_device()
    return bool(is_here and 0 < tensor.numel() < 1 << 31 and tensor.shape[-1] <= _WIDEST)


@functools.lru_cache(maxsize=None)
def _kernel(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply


def _try_the_kernels(device: Any) -> None:
    """Triton compiles each at its first use. An error of that in a step's backward pass could not be caught."""
    with torch.enable_grad():
        leaf = torch.ones(1, 2, 2, 16, device=device, requires_grad=True)
        angles = torch.ones(1, 2, 16, device=device)
        results = [_kernel(*gate)(leaf.clone(), leaf.clone()) for gate in _GATES]
        results += [_kernel(*_NORM)(leaf.clone(), angles[0, 0], 1e-6, 0.0, "llama", False)]
        results += _kernel(*_ROPE)(leaf.clone(), leaf.clone(), angles, angles)
        torch.stack(results).sum().backward()


def _normed(norm: Any, epsilon: float, offset: float, hidden: Any) -> Any:
    if hidden.dtype != norm.weight.dtype:  # models differ in which of the two their result has
        return None
    in_place = False  # a residual connection may share the gradient
    return _kernel(*_NORM)(hidden, norm.weight, epsilon, offset, "gemma" if offset else "llama", in_place)


def _gated(mlp: Any, names: tuple[str, ...], kernel: tuple[str, str], hidden: Any) -> Any:
    if any(map(is_hooked, mlp.children())):  # the kernel overwrites what a hook may keep, and skips the activation
        return None
    gate, up, down = (getattr(mlp, name) for name in names)
    return down(_kernel(*kernel)(gate(hidden), up(hidden)))


def _rotated(query: Any, key: Any, cos: Any, sin: Any) -> Any:
    is_usual = query.ndim == key.ndim == 4 and cos.shape[1:] == query.shape[2:] == key.shape[2:] == sin.shape[1:]
    if not is_usual or not query.dtype == key.dtype == cos.dtype or cos.requires_grad:
        return None
    return _kernel(*_ROPE)(query, key, cos, sin) if len(cos) in (1, len(query)) else None


def _recognised(model: Any) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Only the libraries' own code, since anyone else's may compute something else at a later step."""
    modules = [module for module in model.modules() if package_of(type(module).forward) == "transformers"]
    for module in modules:
        names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
        is_random = any("drop" in name for name in names)  # which is off while the check runs
        fused = None if is_random else _as_a_norm(module) or _as_a_gated_mlp(module)
        if fused:
            yield module, "forward", fused
    for file in filter(None, {sys.modules.get(type(module).__module__) for module in modules}):
        if package_of(vars(file).get(_ROTARY)) == "transformers" and _rotates_halves(vars(file)[_ROTARY]):
            yield file, _ROTARY, _rotated


def _as_a_norm(module: Any) -> Callable[..., Any] | None:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(epsilon, float) or module._modules or list(module._parameters) != ["weight"]:
        return None
    shape: Any = getattr(module.weight, "ds_shape", getattr(module.weight, "shape", ()))  # ZeRO-3 keeps only a shard
    if len(shape) != 1:
        return None
    hidden = _sample(shape[0])
    weight = hidden[0, 1].flip(0)
    normed = hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    with replaced(module, weight=weight):
        found = _tried(type(module).forward, module, hidden)
    offset = next((own for own in (0.0, 1.0) if _agree(found, normed * (weight + own))), None)
    return None if offset is None else functools.partial(_normed, module, epsilon, offset)


def _as_a_gated_mlp(module: Any) -> Callable[..., Any] | None:
    linear = [name for name, child in module.named_children() if hasattr(child, "in_features")]
    if len(linear) != 3 or len(module._modules) > 4 or module._parameters:
        return None
    hidden = _sample(16)
    stand_ins = {name: functools.partial(torch.roll, shifts=2**number, dims=-1) for number, name in enumerate(linear)}
    with replaced(module, **stand_ins):
        found = _tried(type(module).forward, module, hidden)
    for names, (kernel, activation) in itertools.product(itertools.permutations(linear), _GATES.items()):
        gate, up, down = (stand_ins[name] for name in names)
        if _agree(found, down(activation(gate(hidden)) * up(hidden))):
            return functools.partial(_gated, module, names, kernel)
    return None


def _rotates_halves(function: Callable[..., Any]) -> bool:
    query = _sample(8)[None]
    angles = _sample(4).repeat(1, 1, 2)
    rotated = query * angles.cos() + torch.cat([-query[..., 4:], query[..., :4]], -1) * angles.sin()
    found = _tried(lambda: torch.cat(function(query, -query, angles.cos(), angles.sin())))
    return _agree(found, torch.cat([rotated, -rotated]))


def _sample(width: int) -> Any:
    """On the host, with positions so small that an epsilon shows, and so large that a clamp does."""
    values = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return values * values.new_tensor([[1e-3], [1.0], [1e3]])


def _tried(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*(own.clone() if torch.is_tensor(own) else own for own in args))
    except Exception:  # it takes other arguments, and so is of another kind
        return None


def _agree(found: Any, wanted: Any) -> bool:
    is_alike = torch.is_tensor(found) and (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return bool(is_alike and torch.allclose(found, wanted, rtol=1e-5, atol=1e-6))
