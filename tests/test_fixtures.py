"""The fixtures of conftest.py that other tests rely on."""

import pytest


def test_a_shared_folder_is_made_once_and_a_failure_is_not_kept(once):
    with pytest.raises(ZeroDivisionError):
        once("key", lambda folder: (folder / "half").touch() or 1 / 0)
    made = once("key", lambda folder: (folder / "whole").touch())
    assert once("key", pytest.fail) == made
    assert [path.name for path in made.iterdir()] == ["whole"]
