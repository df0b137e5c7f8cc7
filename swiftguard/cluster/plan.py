"""The nightly plan, format 1."""

from __future__ import annotations

import difflib
import functools
import os
import re
import shlex
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from swiftguard.core import VARIABLE_NAME, Command, Policy, UserError
from swiftguard.documents.values import Value, read_values
from swiftguard.frameworks.command.files import absolute
from swiftguard.runtime.shared.knobs import KNOBS
from swiftguard.store.files import is_stream
from swiftguard.units import parse_duration, parse_headroom, parse_percent, parse_size

FORMAT = 1
MAX_SEARCHES = 20_000
_DEFAULT_POLICY = Policy(train=False)
T = TypeVar("T")

_SHARES = {"headroom": parse_headroom, "max_data_loss": parse_percent, "max_token_loss": parse_percent}
_INHERITED = ("keep", *_SHARES, "must_fit")  # by a job from the plan
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAME_BYTES = 100  # two names make one file name
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_OPERATOR = re.compile(r"(?:^|\s)(\|\|?|&&?|;|<|\d?>>?(?:&\d)?|#)(?=\s|$)")


@dataclass(frozen=True)
class Target:
    name: str
    gpus: int
    accelerator: str | None = None
    memory_limit: int | None = None
    nodes: int = 1  # each with that many GPUs


@dataclass(frozen=True)
class PlannedJob:
    name: str
    command: Command
    effective_batch: int | None = None
    policy: Policy = _DEFAULT_POLICY
    must_fit: tuple[str, ...] = ()  # on the targets with these names


@dataclass(frozen=True)
class Pair:
    job: PlannedJob
    target: Target

    @property
    def name(self) -> str:
        return f"{self.job.name}--{self.target.name}"

    @property
    def key(self) -> tuple[str, str]:
        """Of its entry in the results."""
        return self.job.name, self.target.name

    @property
    def must_fit(self) -> bool:
        return self.target.name in self.job.must_fit


@dataclass(frozen=True)
class Plan:
    output: Path
    timeout: float
    pairs: tuple[Pair, ...]
    only: tuple[str, ...] = ()  # the jobs that are run again, if not all are searched

    @functools.cached_property
    def chosen(self) -> list[Pair]:
        return [pair for pair in self.pairs if not self.only or pair.job.name in self.only]


def read_plan(path: Path, only: Sequence[str] = ()) -> Plan:
    root = read_values(path, "the plan")[0]
    version = root.entries().get("format")
    if version is not None and version.whole_number(1) > FORMAT:
        raise version.error(f"this swiftguard reads up to format {FORMAT}. Upgrade it.")
    fields = root.fields(required=("format", "targets", "jobs"), optional=("output", "timeout", *_INHERITED))
    folder = os.getcwd() if is_stream(path) else os.path.dirname(os.path.abspath(path))
    targets = _uniquely_named(fields["targets"], _target)
    names = [target.name for target in targets]
    policy = _policy(fields, _DEFAULT_POLICY)
    must_fit = _must_fit(fields, names, ())
    jobs = _uniquely_named(fields["jobs"], lambda value: _job(value, folder, policy, names, must_fit))
    if len(jobs) * len(targets) > MAX_SEARCHES:
        raise fields["jobs"].error(f"with the targets they make over {MAX_SEARCHES:,} searches. Split the plan.")
    pairs: dict[str, Pair] = {}
    for pair in (Pair(job, target) for job in jobs for target in targets):
        if (other := pairs.setdefault(pair.name.casefold(), pair)) is not pair:
            raise fields["jobs"].error(
                f"{other.job.name!r} and {pair.job.name!r} would share the recipe {pair.name}.yaml. Rename one."
            )
    return Plan(
        Path(absolute(fields["output"].text() if "output" in fields else "nightly", folder)),
        fields["timeout"].parsed(parse_duration) if "timeout" in fields else parse_duration("30m"),
        tuple(pairs.values()),
        tuple(_one_of([job.name for job in jobs], "job", name) for name in only),
    )


def _uniquely_named(value: Value, read: Callable[[Value], T]) -> list[T]:
    found, lines = [], dict[str, int]()
    for item in value.items():
        found.append(read(item))
        name = item.entries()["name"]
        if (key := name.text().casefold()) in lines:
            raise name.error(f"{name.text()!r} is a duplicate of the name on line {lines[key]}. Rename one of them.")
        lines[key] = name.line
    return found


def _name(value: Value) -> str:
    name = value.text()
    if re.search(r"[/\\]|^\.", name) or not name.isprintable() or not name.strip():
        raise value.error(
            f"{name!r} cannot name a file inside the output folder. "
            "Use a name with no slash, no control character and no leading dot."
        )
    if len(name.encode()) > _NAME_BYTES:
        raise value.error(f"it is over {_NAME_BYTES} bytes long. Shorten it.")
    return name


def _target(value: Value) -> Target:
    fields = value.fields(required=("name", "gpus"), optional=("accelerator", "memory_limit", "nodes"))
    gpus = fields["gpus"].whole_number(0)
    if "accelerator" in fields and not gpus:
        raise fields["accelerator"].error("a target with `gpus: 0` has none. Remove it, or ask for GPUs.")
    return Target(
        _name(fields["name"]),
        gpus,
        fields["accelerator"].parsed(_accelerator) if "accelerator" in fields else None,
        fields["memory_limit"].parsed(parse_size) if "memory_limit" in fields else None,
        fields["nodes"].whole_number(1) if "nodes" in fields else 1,
    )


def _accelerator(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", text):
        raise UserError(f"{text!r} is not an accelerator type. Write it as `ray status -v` does, such as A100 or L4.")
    return text


def _policy(fields: Mapping[str, Value], policy: Policy) -> Policy:
    """Each key that is given replaces the value in `policy`."""
    keep = _knobs(fields["keep"]) if "keep" in fields else policy.keep
    shares: dict[str, Any] = {key: fields[key].parsed(parse) for key, parse in _SHARES.items() if key in fields}
    return replace(policy, keep=keep, **shares)


def _knobs(value: Value) -> tuple[str, ...]:
    """A list, or names with commas between them."""

    def names(text: str) -> list[str]:
        return [_one_of(KNOBS, "knob", name) for name in text.replace(",", " ").split()]

    return tuple(name for item in _one_or_several(value) for name in item.parsed(names))


def _must_fit(fields: Mapping[str, Value], targets: Sequence[str], inherited: tuple[str, ...]) -> tuple[str, ...]:
    """True for all targets, false for none, or their names."""
    if (value := fields.get("must_fit")) is None:
        return inherited
    if not value.is_list and (is_on := _SWITCH.get(value.text().lower())) is not None:
        return tuple(targets) if is_on else ()
    try:
        return tuple(item.parsed(functools.partial(_one_of, targets, "target")) for item in _one_or_several(value))
    except UserError as error:
        raise UserError(f"{error} Write true, false, or a list of targets.") from None


def _one_or_several(value: Value) -> list[Value]:
    """A list may be empty."""
    return [value] if not value.is_list else value.items() if value.node.value else []


def _one_of(names: Collection[str], kind: str, typed: str) -> str:
    """In any letter case."""
    known = {name.casefold(): name for name in names}
    if typed.casefold() not in known:
        nearest = known[difflib.get_close_matches(typed.casefold(), known, n=1, cutoff=0)[0]]
        listed = textwrap.shorten(", ".join(names), 400, placeholder=" …")
        raise UserError(f"{typed!r} is not a {kind}. The nearest is {nearest!r}; the {kind}s are {listed}.")
    return known[typed.casefold()]


def _job(value: Value, folder: str, policy: Policy, targets: Sequence[str], must_fit: tuple[str, ...]) -> PlannedJob:
    fields = value.fields(required=("name", "command"), optional=("env", "workdir", "effective_batch", *_INHERITED))
    env = {}
    for name, setting in fields["env"].entries().items() if "env" in fields else ():
        if not VARIABLE_NAME.fullmatch(name):
            raise setting.error("that is not the name of a variable. Use letters, digits and underscores.")
        env[name] = setting.text()
    line = fields["command"]
    words = [word.text() for word in line.items()] if line.is_list else line.parsed(_split)
    command = Command.of_words(words, env, absolute(fields["workdir"].text() if "workdir" in fields else ".", folder))
    if not command.argv or not command.argv[0]:
        raise line.error("it names no program. Write one, as in: swift sft --model ...")
    name = _name(fields["name"])
    effective_batch = fields["effective_batch"].whole_number(1) if "effective_batch" in fields else None
    return PlannedJob(name, command, effective_batch, _policy(fields, policy), _must_fit(fields, targets, must_fit))


def _split(line: str) -> list[str]:
    # YAML folds the line break after a pasted backslash into a space.
    line = re.sub(r"(?<=\s)\\\s+|\\\n", "", line)
    if operator := _OPERATOR.search(_QUOTED.sub("_", line)):
        raise UserError(f"no shell reads it, so {operator[1]!r} would be an argument. Remove it, or use a script.")
    try:
        return shlex.split(line)
    except ValueError:
        raise UserError("a quote is not closed. Close it, or write the command as a list of words.") from None
