"""A framework, with the means to recognise and read its commands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.framework import Framework
from swiftguard.frameworks.writing import TrainingCommand


@dataclass(frozen=True)
class Parser(Framework):
    match: Callable[[Invocation], int]  # 0 if the command is not its own. The highest wins; "some Trainer script" is 1
    parse: Callable[[Framework, Invocation, Mapping[str, str], int | None], TrainingCommand]  # with versions and GPUs
