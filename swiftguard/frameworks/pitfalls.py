"""Warnings about mistakes that any trainer accepts in silence."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

from swiftguard.frameworks.command.arguments import FALSE_WORDS, Arguments, Precedence
from swiftguard.frameworks.command.invocation import SHAPING_VARIABLE

# Real variables that lie within a typing slip of ours.
_LOOKALIKES = frozenset(
    {"MUSA_VISIBLE_DEVICES", "MACA_VISIBLE_DEVICES", "SDAA_VISIBLE_DEVICES", "PYTORCH_XPU_ALLOC_CONF"}
)


def misspelt_variables(variables: Mapping[str, str], meant: Iterable[str]) -> list[str]:
    unset = [name for name in meant if name not in variables]
    return [
        f"{typed} is set, but nothing reads it. Did you mean {name}?"
        for typed in variables
        if typed not in _LOOKALIKES and not SHAPING_VARIABLE.fullmatch(typed)
        for name in get_close_matches(typed.upper(), unset, n=1, cutoff=0.9)
    ]


def idle_quantisation(arguments: Arguments, details: Iterable[str], switches: Sequence[str]) -> list[str]:
    """`details` say how to quantise, and are read only if one of `switches` says to."""
    stated = (" ".join(values).lower() for values in map(arguments.values, switches) if values is not None)
    is_on = any(word not in FALSE_WORDS for word in stated)
    typed = None if is_on else arguments.given(*details)
    return [f"{typed} has no effect without {' or '.join(switches)}: nothing is quantised."] if typed else []


def overridden_flags(arguments: Arguments, names: Iterable[str]) -> list[str]:
    warnings = []
    if arguments.config and arguments.precedence is Precedence.FILE_ONLY and len(arguments.flags.items) > 1:
        return ["With a JSON file as the first argument, the flags after it are not read. Move them into the file."]
    for name in names:
        typed = [item for item in arguments.flags.items if item.name == name]
        in_force = " ".join(arguments.values(name) or [])
        if typed and arguments.in_file(name) and " ".join(typed[-1].values).lower() != in_force.lower():
            origin = arguments.origin(name)
            warnings.append(f"{' '.join(typed[-1].words())} has no effect: {origin} overrides it with {in_force}.")
        elif len({tuple(item.values) for item in typed}) > 1:
            warnings.append(
                f"--{name} is given {len(typed)} times. The last one counts: {' '.join(typed[-1].words())}."
            )
    return warnings
