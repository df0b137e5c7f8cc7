"""Letting a later launch read the data that a trial has tokenised.

ms-swift writes its tokenised data to the cache of `datasets` at every start, but by default never reads it back, since
it may be stale. What a trial of this very search wrote is not. Its files are noted in an index, and only they are read.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any, Callable

from ..patches import after_import, wrap

_WORTH_SECONDS = 1  # below this no index is written, and so the real run gets no hook


def share(index: str) -> None:
    def tokenise(original: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        has_template = bool(args) and hasattr(getattr(args[0], "__self__", None), "template")
        if not has_template or kwargs.get("load_from_cache_file") is not False:
            return original(dataset, *args, **kwargs)
        noted = _noted(index, dataset._fingerprint)
        if noted and _dates(list(noted)) == noted:
            result = original(dataset, *args, **{**kwargs, "load_from_cache_file": True})
            # If the template differs from the trial's, `datasets` looks for other files, and may find old ones.
            if min(_dates(_files(result)).values(), default=0) >= min(noted.values()):
                return result
        began = time.monotonic()
        result = original(dataset, *args, **kwargs)
        if time.monotonic() - began >= _WORTH_SECONDS:
            with contextlib.suppress(OSError), open(index, "a") as file:
                file.write(json.dumps([dataset._fingerprint, _dates(_files(result))]) + "\n")
        return result

    after_import("datasets.arrow_dataset", lambda module: wrap(module.Dataset, "map", tokenise))


def _files(dataset: Any) -> list[str]:
    return [entry["filename"] for entry in dataset.cache_files]


def _dates(paths: list[str]) -> dict[str, int]:
    """Empty if any of them is gone."""
    try:
        return {path: os.stat(path).st_mtime_ns for path in paths}
    except OSError:
        return {}


def _noted(index: str, fingerprint: str) -> dict[str, int]:
    try:
        with open(index) as file:
            return dict(dict(map(json.loads, file)).get(fingerprint, {}))
    except (OSError, ValueError):
        return {}
