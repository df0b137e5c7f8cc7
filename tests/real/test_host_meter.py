"""The probe's meter of host memory, in the trainer's interpreter."""

from pathlib import Path

import pytest

from examples.tiny.rig import succeeded

SPIKE = """
import mmap
from swiftguard.runtime.plan.meters import HostMeter

HostMeter._sample = lambda self: None  # as on a machine too busy to give that thread a turn
meter = HostMeter()
for size in (2 << 30, 1 << 20):
    (before,) = meter.now()
    meter.start()
    mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    print(meter.stop()[0] - before >> 20)
"""


@pytest.mark.trainer(env="swift4")
@pytest.mark.extended
def test_a_peak_between_two_samples_is_seen_and_is_not_held_against_the_next_batch(trainer):
    result = succeeded(trainer.plain("python", "-c", SPIKE, env={"PYTHONPATH": str(Path(__file__).parents[2])}))
    assert list(map(int, result.stdout.split())) == pytest.approx([2048, 0], abs=8)
