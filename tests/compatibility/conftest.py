from tests.fakes.fixtures import machine  # noqa: F401
