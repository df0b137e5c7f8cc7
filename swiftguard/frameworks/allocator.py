"""PyTorch's expandable_segments option."""

from __future__ import annotations

import re
from collections.abc import Mapping

# In the order that torch reads them. It does not merge them, and some versions read only one.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_OPTION = re.compile(r"expandable_segments\s*:\s*(\w+)")


def variable_in_force(variables: Mapping[str, str]) -> str | None:
    return next((name for name in VARIABLES if variables.get(name)), None)


def is_expandable(variables: Mapping[str, str]) -> bool:
    return _OPTION.findall(_options(variables))[-1:] == ["True"]


def is_torchs_own(variables: Mapping[str, str]) -> bool:
    return "cudaMallocAsync" not in _options(variables)


def with_expandable(variables: Mapping[str, str], enabled: bool) -> dict[str, str]:
    option = f"expandable_segments:{enabled}"
    options, replaced = _OPTION.subn(option, _options(variables))
    if not replaced:
        options = ",".join(filter(None, (options.strip(", "), option)))
    return dict.fromkeys(VARIABLES, options)


def _options(variables: Mapping[str, str]) -> str:
    name = variable_in_force(variables)
    return variables[name] if name else ""
