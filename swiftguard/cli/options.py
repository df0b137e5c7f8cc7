"""The options that the subcommands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from swiftguard.core import Command, Policy, UserError
from swiftguard.run.request import Request
from swiftguard.runtime.shared.knobs import KNOBS
from swiftguard.units import parse_duration, parse_headroom, parse_percent, parse_size

F = TypeVar("F", bound=Callable[..., Any])
_DEFAULTS = Policy()


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(str(value))
        except UserError as error:
            self.fail(str(error), param, ctx)


class _Knob(click.Choice):  # type: ignore[type-arg,unused-ignore]
    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """Each option is also a variable, and its help shows its default."""
    variable = f"SWIFTGUARD_{flag[2:].upper().replace('-', '_')}"
    return click.option(flag, *names, envvar=variable, show_default="default" in settings, **settings)


def _count_option(flag: str, default: int, help: str) -> Callable[[F], F]:
    return option(flag, metavar="N", type=click.IntRange(1), default=default, help=help)


state_dir_option = option(
    "--state-dir", metavar="DIR", default=".swiftguard", help="For the journal, trial logs and remembered recipes."
)
json_option = option("--json", "as_json", is_flag=True, help="Print JSON.")
resume_option = option(
    "--resume", is_flag=True, help="Go on from this command's newest whole checkpoint. With none, start afresh."
)
DURATION = _Parsed("duration", parse_duration)
_PERCENT = _Parsed("percent", parse_percent)
_SEARCH_OPTIONS = (
    option(
        "--recipe",
        metavar="PATH",
        type=click.Path(dir_okay=False, readable=False),
        help="Where the recipe goes.  [default: in the state folder]",
    ),
    state_dir_option,
    option(
        "--memory-limit",
        type=_Parsed("size", parse_size),
        help="For each device, and enforced.  [default: what is free]",
    ),
    option(
        "--headroom",
        type=_Parsed("percent", parse_headroom),
        default="10",
        help="Kept free above the peak of a replacement.",
    ),
    option(
        "--keep",
        metavar="KNOB",
        type=_Knob(list(KNOBS), case_sensitive=False),
        multiple=True,
        help=f"Never change this setting: {', '.join(KNOBS)}.",
    ),
    option(
        "--max-data-loss",
        type=_PERCENT,
        help="Accept that a lower max_length drops or cuts so many of the rows. 0 also forbids scaling images and "
        "videos.  [default: a run asks first; a search takes 5]",
    ),
    option("--max-token-loss", type=_PERCENT, help="The most tokens with a label that it may lose.  [default: any]"),
    _count_option("--min-length", _DEFAULTS.min_length, "The floor of max_length."),
    _count_option("--min-pixels", _DEFAULTS.min_pixels, "The floor of the pixel cap."),
    _count_option("--max-trials", _DEFAULTS.max_trials, "Launches that a search may spend."),
    option("--fastest", is_flag=True, help="Also try a larger micro-batch, no checkpointing and a lower ZeRO stage."),
    option("--no-rehearse", is_flag=True, help="Start training at once, and act only when it runs out of memory."),
    option(
        "--no-step-guard", is_flag=True, help="Put nothing into the training step; rehearse in a launch of its own."
    ),
    option(
        "--peer-port",
        metavar="PORT",
        type=click.IntRange(1, 65535),
        help="Where the swiftguards of several nodes meet.  [default: the job's own, plus 1]",
    ),
    option(
        "--peer-wait",
        type=DURATION,
        help="How long they wait for each other to start.  [default: 2m; 45s under c10d]",
    ),
    option("--verbose", is_flag=True, help="Also show each launch's command, and each prediction with its reason."),
)


def search_options(function: F) -> F:
    for decorate in reversed(_SEARCH_OPTIONS):
        function = decorate(function)
    return function


def request_of(options: dict[str, Any], *, train: bool) -> Request:
    if options["fastest"] and options["no_rehearse"]:
        raise UserError(
            "--fastest times settings in the rehearsal, so it cannot go with --no-rehearse. Drop one of them."
        )
    if options["recipe"]:
        from swiftguard.store.recipe import check_replaceable

        check_replaceable(Path(options["recipe"]))
    limits = ("memory_limit", "max_token_loss", "min_length", "min_pixels", "max_trials")
    names = ("fastest", "headroom", "keep", *limits)
    rehearse, step_guard = not options["no_rehearse"], not options["no_step_guard"]
    policy = Policy(train, rehearse, step_guard=step_guard, **{name: options[name] for name in names})
    if options["max_data_loss"] is None:
        policy = replace(policy, asks_first=train)
    else:
        policy = replace(policy, max_data_loss=options["max_data_loss"])
    others = {name: options[name] for name in ("verbose", "peer_port", "peer_wait")}
    return Request(policy, options["state_dir"], options["recipe"], resumes=options.get("resume", False), **others)


def command_of(words: tuple[str, ...]) -> Command:
    command = Command.of_words(words, {}, os.getcwd())
    if not command.argv or not command.argv[0]:
        raise UserError("no command was given. Type it after the options, as in: swiftguard swift sft --model ...")
    return command
