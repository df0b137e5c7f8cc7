"""The rows on which `--fastest` times its candidates. The probe needs the trainer's numpy and torch."""

import json
from pathlib import Path

import pytest

from examples.tiny.rig import succeeded

PADDING = """
import json
import numpy as np
from swiftguard.runtime.plan.survey import _typical_steps

def tokens(lengths):
    return np.array([lengths.reshape(-1, size).max(axis=1).mean() for size in (1, 2, 3, 4, 6, 12)])

errors = []
for seed in range(20):
    lengths = np.random.RandomState(seed).lognormal(4, 0.7, 3600).astype(int)
    timed = _typical_steps(np.arange(3600), lengths, 12)[12:]
    assert len(set(timed)) == 36
    errors.append(np.abs(tokens(lengths[timed]) / tokens(lengths) - 1).max())
print(json.dumps([max(errors), _typical_steps(np.arange(5), lengths, 12).tolist()]))
"""


@pytest.mark.trainer(env="swift4")
def test_the_timed_steps_are_padded_as_the_whole_run_is(trainer):
    result = succeeded(trainer.plain("python", "-c", PADDING, env={"PYTHONPATH": str(Path(__file__).parents[2])}))
    worst_error, of_a_tiny_set = json.loads(result.stdout)
    assert worst_error < 0.03
    assert of_a_tiny_set == [0, 1, 2, 3, 4]
