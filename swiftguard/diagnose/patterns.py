"""Regular expressions that compile on first use: most runs never fail, and start-up should not pay for them."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import AnyStr


def lazy(source: AnyStr) -> Callable[[], re.Pattern[AnyStr]]:
    return cache(lambda: re.compile(source))
