"""A log and its failure's traceback, as a place to look up what the job was told and what it ran."""

from __future__ import annotations

import re
from typing import NamedTuple

# As a flag, in a list of arguments, a dataclass, JSON or YAML, or in the dotted tables of Megatron and DeepSpeed.
IS = r"""['"]?(?: ?[:=] *|, ?(?=['"])| \.{2,} *| +)['"]?"""
ON = rf"""(?:{IS}(?:[Tt]rue|1)\b|(?= +--|['"], ?['"]--|`|\n))"""
_WORDS = {"": True, "true": True, "false": False, "none": None, "null": None}


class Sign(NamedTuple):
    """Something shows in the traceback's frames, each as `path function source`, or anywhere in the log."""

    in_frames: str | None = None
    in_log: str | None = None


class Evidence(NamedTuple):
    log: str
    frames: str

    def shows(self, sign: Sign) -> bool:
        places = ((sign.in_frames, self.frames), (sign.in_log, self.log))
        return any(pattern and re.search(pattern, text) for pattern, text in places)

    def last(self, pattern: str) -> str | None:
        """The one group that matched."""
        found = re.findall(pattern, self.log)
        return "".join(found[-1]) if found else None

    def number(self, pattern: str) -> int | None:
        digits = self.last(pattern)
        return int(digits) if digits else None

    def amount(self, name: str, default: float) -> float:
        value = self.option(name)
        return value if isinstance(value, float) else default

    def option(self, name: str) -> bool | float | str | None:
        """Its last value. A flag that stands alone is true."""
        spelt = name.replace("_", "[-_]")
        if name not in self.log and name.replace("_", "-") not in self.log:
            return None
        # The name comes first, since a pattern that begins with plain text is found many times faster.
        text = self.last(rf"{spelt}(?<!\w{spelt})(?:{IS}\[?([./]{{0,3}}\w[\w./+-]{{0,199}})|{ON})")
        if text is None:
            return None
        if re.fullmatch(r"(?:\d+\.?|\.\d)\d*(?:e[+-]?\d+)?", text):
            return float(text)
        return _WORDS.get(text.lower(), text)
