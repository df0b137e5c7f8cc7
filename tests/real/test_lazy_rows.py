"""Data sets that make a row only when it is asked for."""

import json
from pathlib import Path

import pytest

from examples.tiny.rig import succeeded
from tests.real.checks import OOM

FETCH = """
import json
import torch
from swift.dataset import LazyLLMDataset
from swiftguard.runtime.trainers.ms_swift_rows import SwiftSource

def encode(row, **options):
    if row == "huge":
        torch.empty(1 << 60, dtype=torch.uint8)
    if row == "broken":
        raise ValueError
    return {"text": row}

def fetch(source, index):
    try:
        return source.item(index)["text"]
    except RuntimeError as error:
        return str(error)

found = {}
for row in ("huge", "broken"):
    lazy = LazyLLMDataset([row, "fine"], encode)
    found[row] = fetch(SwiftSource(torch.utils.data.DataLoader(lazy), 1, lambda: 0), 0)
    assert lazy.encode_func is encode and lazy[0] == {"text": "fine"}
print(json.dumps(found))
"""


@pytest.mark.trainer(env="swift4")
def test_only_a_row_that_lacks_memory_is_not_substituted(trainer):
    """ms-swift answers any error with another row, which the probe must not take for a pass."""
    result = succeeded(trainer.plain("python", "-c", FETCH, env={"PYTHONPATH": str(Path(__file__).parents[2])}))
    found = json.loads(result.stdout.splitlines()[-1])
    assert OOM in found["huge"]
    assert found["broken"] == "fine"
