"""The simulated machine as fixtures, for a conftest to import."""

import contextlib
import functools

import psutil
import pytest

from tests.fakes.machine import SimulatedMachine, build_environment, build_nvml


@functools.cache
def _shared_parts(root):
    return build_nvml(root / "nvml"), build_environment(root / "environment")


@pytest.fixture
def machine(tmp_path, tmp_path_factory):
    simulated = SimulatedMachine(tmp_path, *_shared_parts(tmp_path_factory.getbasetemp()))
    yield simulated
    for process in simulated.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()
