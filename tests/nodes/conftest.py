import contextlib

import pytest

from tests.fakes.fixtures import _environment
from tests.fakes.nodes import SimulatedNodes


@pytest.fixture
def nodes(tmp_path, tmp_path_factory):
    with contextlib.closing(SimulatedNodes(tmp_path, _environment(tmp_path_factory.getbasetemp()))) as simulated:
        yield simulated
