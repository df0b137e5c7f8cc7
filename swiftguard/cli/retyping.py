"""This invocation as the user would type it again, with a `--max-data-loss` of swiftguard's choice in front."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence

import click
from click.core import ParameterSource

from swiftguard.core import Command
from swiftguard.frameworks.command.invocation import SHAPING_VARIABLE
from swiftguard.report import wording
from swiftguard.run.request import Typed
from swiftguard.store.secrets import Secrets

ARGUMENTS = "swiftguard.arguments"  # the key in click's `meta` of all that follows the program's name
_BUDGET = "--max-data-loss"


def as_typed(words: Sequence[str] = ()) -> Typed:
    """`words` are the command that it guards, if one was typed.

    A variable that was typed in front of swiftguard cannot be told from an exported one, so both kinds are repeated.
    """
    context = click.get_current_context()
    arguments = context.meta[ARGUMENTS]
    own = _without_the_budget(arguments[: len(arguments) - len(words)])
    line = shlex.join([*_options_from_variables(context), *own])
    is_at_a_terminal = os.isatty(0) and os.isatty(2)
    if not words:
        return Typed(line, (), is_at_a_terminal)
    shaping = {name: value for name, value in os.environ.items() if SHAPING_VARIABLE.fullmatch(name)}
    command = Command.of_words(words, shaping, os.getcwd())
    command, omitted = Secrets(command, os.environ).strip(command)
    return Typed(f"{line} {wording.shell_line(command)}".lstrip(), tuple(omitted), is_at_a_terminal)


def _without_the_budget(options: Sequence[str]) -> Iterator[str]:
    remaining = iter(options)
    for word in remaining:
        if word == _BUDGET:
            next(remaining, None)
        elif not word.startswith(f"{_BUDGET}="):
            yield word


def _options_from_variables(context: click.Context) -> Iterator[str]:
    for option in context.command.params:
        flag = option.opts[0]
        if context.get_parameter_source(str(option.name)) is not ParameterSource.ENVIRONMENT or flag == _BUDGET:
            continue
        value = context.params[str(option.name)]
        if value is True:
            yield flag
        elif isinstance(value, tuple):
            yield from (f"{flag}={each}" for each in value)
        elif value is not False:
            yield f"{flag}={os.environ[str(option.envvar)]}"
