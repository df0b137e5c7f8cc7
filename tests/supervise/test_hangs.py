"""After an OOM message and silence."""

import os
import sys

import pytest

from swiftguard.core import Command
from swiftguard.supervise import Capture, Launch, Signals, launch
from swiftguard.supervise.devices import Monitor

OOM = "Traceback (most recent call last):\\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
WORKS = "while time.process_time() < 2.5: pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "has_one_rank", "finishes"), [(WORKS, True, True), ("time.sleep(60)", True, False), (WORKS, False, False)]
)
def test_one_rank_that_works_on_is_left_to_finish(monkeypatch, then, has_one_rank, finishes):
    monkeypatch.setattr(launch, "HANG_SECONDS", 1)
    command = Command((sys.executable, "-c", f"import time\nprint('{OOM}', flush=True)\n{then}"))
    with Signals() as signals:
        silent = Launch(command, os.environ, Capture(), Monitor(), signals)
        silent.has_one_rank = lambda: has_one_rank
        silent.wait()
    assert (silent.tree.exit_code == 0) == finishes
