"""One line of a log, freed of what terminals, launchers and loggers wrap around it."""

from __future__ import annotations

from typing import AnyStr

import click

from swiftguard.diagnose.patterns import lazy

LONGEST_LINE = 4096
_LONGEST_LEAD = 400

_PREFIX = lazy(
    r"""(?x)
    (?:[^|]{0,120}\d%\|[^|]*\|[^\[]{0,40}\[[^\]]*\](?:\[A)?)?  # a bar leaves the cursor on its own line
    (?:
        \s+ | [|>:+-](?=\s)
      | \[[^\[\]]{0,120}\](?:<std(?:out|err)>)?:?                # [rank0]:, [INFO:swift], [2025-01-27 08:15:40]
      | \([^()]{0,80}(?:pid=|raylet)[^()]{0,60}\)                # Ray, vLLM
      | \d{2,4}[-/]\d\d(?:[-/]\d{2,4})?[T _-]\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?(?:\ std(?:out|err)\ [FP])?
      | \d\d:\d\d:\d\d[.,\d]*
      | [A-Z][a-z]{2}\ +\d+\ \d\d:\d\d:\d\d\ \S+\ \S+:           # syslog
      | [IWEF]\d{4}\ [\d:.]+\ +\d+\ \S+\]                        # glog
      | (?:ERROR|CRITICAL|FATAL|INFO|DEBUG|WARNING)\b(?::[\w.]*:|:|\ -\ [\w.]+\ -)?
      | [a-z_][\w.]{0,80}\ -(?=\ [A-Z]{4})                            # a logger's name, before the level
      | [\w.]{1,80}:(?:\d+\]|[\w<>]+:\d+\ -)                         # vLLM, loguru
      | (?:\d{1,6}|[a-z][\w.-]{0,60}\d):(?=\s)                            # srun --label, pdsh
      | [\w.-]{1,60}\ +\|(?=\s)                                       # docker compose
      | python[\w.]*\ :(?=\s)                                    # PowerShell
    ){0,16}
    """
)
_HARMLESS = lazy(r"(?i:\bwarn(?:ing)?\b|\binfo\b|\bdebug\b)|Warning:|\bW\d{3,4} |警告")
_RANK = lazy(r"\[(?:rank|default)\d+\]|pid=\d+|^ *\d+: ")
# Python writes an exception's module, dot and name one by one, so ranks that fail together double each.
_MODULES = r"(?:[A-Za-z_]\w{0,40}\.{1,8}){0,16}"
_EXCEPTION = _MODULES + r"(?:(?:[A-Z_]\w{0,130})?(?:Error|Exception)|OutOfResources|KeyboardInterrupt)"
_RAISED = lazy(_EXCEPTION + r"(?:\([\w.]+\))?(?::|\s*$)|(?:\w+\.)+[A-Z]\w+: |what\(\):")
_RAISED_LATER = lazy(r"(?<![\w.'\"`])" + _EXCEPTION + ": ")


def decode(data: bytes) -> str:
    text = data.decode(errors="replace").replace("\xa0", " ")  # as a web page's text has them
    return click.unstyle(text).replace("\0", "").replace("\ufeff", "")


def abridged(text: AnyStr, head: int, tail: int) -> AnyStr:
    """A launcher puts how its command ended after the command, however long that is."""
    return text if len(text) <= head + tail else text[:head] + text[-tail:]


def split_prefix(line: str) -> tuple[str, str]:
    """What was put before the line, and what the program itself printed."""
    prefix = _PREFIX().match(line)
    end = prefix.end() if prefix else 0
    return line[:end], line[end:].rstrip()


def is_harmless(prefix: str) -> bool:
    """Whether the line was logged below the level of an error."""
    return bool(_HARMLESS().search(prefix, 0, _LONGEST_LEAD))


def rank_of(line: str) -> str | None:
    found = _RANK().search(line, 0, 240)
    return found[0] if found else None


def is_exception(body: str) -> bool:
    return bool(_RAISED().match(body))


def mid_line_exception(body: str) -> str | None:
    """An exception that follows other text, as when two ranks write at once."""
    at = body.find("Error: ", 0, _LONGEST_LEAD)
    found = _RAISED_LATER().search(body, max(0, at - 120), at + len("Error: ")) if at >= 0 else None
    return body[found.start() :] if found else None
