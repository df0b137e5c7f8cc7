"""PyTorch's expandable_segments option."""

from __future__ import annotations

import re
from collections.abc import Mapping

from swiftguard.frameworks.bindings import Binding, Draft

# In the order that torch reads them. It does not merge them, and some versions read only one.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_OPTION = re.compile(r"expandable_segments\s*:\s*(\w+)")


def turned_on_by(program: str) -> Binding:
    return Binding(True, program, why_fixed="it is already on", in_trainer=False)


def is_configured(variables: Mapping[str, str]) -> bool:
    return any(name in variables for name in _VARIABLES)


def bind(variables: Mapping[str, str]) -> Binding:
    in_force = next(filter(variables.get, _VARIABLES), None)
    options = variables[in_force] if in_force else ""

    def write(draft: Draft, enabled: bool) -> None:
        option = f"expandable_segments:{enabled}"
        edited, replaced = _OPTION.subn(option, options)
        if not replaced:
            edited = ",".join(filter(None, (options.strip(", "), option)))
        for name in _VARIABLES:
            draft.set_variable(name, edited)

    is_on = _OPTION.findall(options)[-1:] == ["True"]
    reason = "it is already on" if is_on else "the allocator is cudaMallocAsync" * ("cudaMallocAsync" in options)
    return Binding(is_on, in_force or "default", write, why_fixed=reason or None, in_trainer=False)
