"""Each lock pins everything, and agrees with what was asked for."""

import importlib.metadata
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.envs.lock import canonical


def lines(path):
    return [line for line in path.read_text().splitlines() if not line.startswith("#")]


@pytest.mark.parametrize("wanted", sorted(Path(__file__).parent.glob("*.in")), ids=lambda path: path.stem)
def test_a_lock_is_up_to_date(wanted):
    pins = lines(wanted.with_suffix(".txt"))
    assert [pin for pin in pins if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", pin)] == []
    versions = dict(pin.split("==") for pin in pins)
    asked = importlib.metadata.requires("swiftguard") if wanted.stem == "dev" else lines(wanted)
    for requirement in map(Requirement, asked):
        version = versions.get(canonical(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: run `make lock LOCKS={wanted.stem}`"
