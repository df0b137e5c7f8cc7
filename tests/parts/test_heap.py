"""What the heap keeps of freed memory, in a process that has freed nothing else."""

from pathlib import Path

import pytest

from examples.tiny import rig

HELD = """
import psutil, torch
from swiftguard.runtime.plan import heap

before = psutil.Process().memory_info().data
with heap.kept(torch.device("cpu")):
    blocks = [bytearray(16 << 20) for _ in range(32)]
    del blocks
    print((psutil.Process().memory_info().data - before) >> 20)
print((psutil.Process().memory_info().data - before) >> 20)
"""


@pytest.mark.trainer(env="swift4")
@pytest.mark.parametrize(
    ("limit_mib", "variables", "is_kept"), [(0, {}, True), (8000, {}, False), (0, rig.NO_HEAP, False)]
)
def test_it_is_kept_for_a_while_unless_there_is_a_limit_or_a_choice(tmp_path, limit_mib, variables, is_kept):
    env = rig.environment("swift4") | variables | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = rig.succeeded(rig.run(["python", "-c", HELD], tmp_path, env, limit_mib))
    during, after = map(int, result.stdout.split())
    assert (during > 256) is is_kept
    assert after < 64
