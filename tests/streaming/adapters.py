import array
import json
from pathlib import Path

import pytest


def read(folder):
    """An adapter in float32, with no torch."""
    content = Path(folder, "adapter_model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), array.array("f", content[start:])


def assert_same_adapter(folder, resident, tolerance):
    (layout, values), (wanted_layout, wanted) = read(folder), read(resident)
    assert layout == wanted_layout
    assert max(abs(one - other) for one, other in zip(values, wanted, strict=True)) == pytest.approx(0, abs=tolerance)
