"""The simulated machine as fixtures, for a conftest to import."""

import contextlib
import functools

import psutil
import pytest

from tests.fakes.machine import SimulatedMachine, build_environment


@functools.cache
def _environment(root):
    return build_environment(root / "environment")


@pytest.fixture
def machine(tmp_path, tmp_path_factory):
    simulated = SimulatedMachine(tmp_path, _environment(tmp_path_factory.getbasetemp()))
    yield simulated
    for process in simulated.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()
