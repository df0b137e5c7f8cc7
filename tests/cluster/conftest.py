import contextlib

import pytest

from tests.cluster.team import Network, Team


@pytest.fixture
def network():
    with contextlib.closing(Network()) as network:
        yield network


@pytest.fixture
def team(tmp_path, network):
    with contextlib.closing(Team(tmp_path, network)) as team:
        yield team
