from tests.cuda.conftest import cards  # noqa: F401
