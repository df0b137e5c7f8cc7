import itertools

import pytest

from swiftguard.emulator import Card
from tests.emulator.workspace import EmulatedWorkspace


@pytest.fixture
def cards(tmp_path):
    """Gives a new workspace on emulated cards, each a Card or a size in GiB."""
    numbers = itertools.count()

    def workspace(*sizes, shapes=True):
        given = (size if isinstance(size, Card) else Card(size * 1024) for size in sizes)
        return EmulatedWorkspace(tmp_path / str(next(numbers)), *given, shapes=shapes)

    return workspace
