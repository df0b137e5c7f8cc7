"""Settings, failures and losses in words. The terminal and the HTML page share them."""

from __future__ import annotations

import itertools
import os
import shlex
from dataclasses import asdict
from math import isqrt

from swiftguard.core import Command, DataLoss, Failure, Job, Kind, Mode, Policy
from swiftguard.runtime.shared.knobs import SAVERS, SCALING_KNOBS, Settings
from swiftguard.runtime.shared.losses import loses_rows
from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.shared.protocol import Parts, Tally
from swiftguard.units import format_size

_users_folder = os.curdir
_KINDS = {
    Kind.GPU_OOM: "out of GPU memory",
    Kind.HOST_OOM: "out of host memory",
    Kind.SHM_EXHAUSTED: "out of shared memory (/dev/shm)",
    Kind.KILLED: "killed (SIGKILL)",
    Kind.OTHER_ERROR: "failed, not for lack of memory",
    Kind.NONE: "no failure found",
}
_MODES = {
    Mode.REAL: "training",
    Mode.SHORT: "short trial",
    Mode.MEASUREMENT: "measurement",
    Mode.PLAN: "rehearsal",
    Mode.CONFIRM: "confirmation",
    Mode.FAST: "for speed",
}


def value(setting: object) -> str:
    if isinstance(setting, bool):
        return "on" if setting else "off"
    return "unset" if setting is None else str(setting)


def mode(kind: Mode) -> str:
    return _MODES.get(kind, kind.value)


def steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def rounded(number: float) -> str:
    """To three digits."""
    return f"{float(f'{number:.3g}'):,.12g}"


def fast_plan(plan: Plan) -> str:
    parts = [name for name in plan.switches if name != "spared_layers"]
    if plan.budget:
        whose = "a step's" if plan.budget.regroups else "a batch's"
        parts.insert(0, f"{whose} rows in pieces of up to {plan.budget.costs[0][0]:,} tokens")
    if plan.spared:
        parts.append(f"no layer checkpointed up to {plan.spared[0]:,} tokens")
    if plan.streamed_layers:
        parts.append(f"no more than {plan.streamed_layers} of the layers streamed")
    return ", ".join(parts)


def tally(done: Tally) -> str:
    again = f", and did {steps(done.redone)} again after running out of memory" * bool(done.redone)
    return f"the guard split {steps(done.split)}{again}"


def changes(settings: Settings, original: Settings) -> str:
    changed = settings.changes_from(original)
    return ", ".join(f"{knob} {value(old)} → {value(new)}" for knob, (old, new) in changed.items()) or "as typed"


def failure(found: Failure) -> str:
    text = _KINDS[found.kind]
    if found.phase:
        text += f" in the {found.phase.value} phase"
    if found.step:
        text += f", after step {found.step}"
    if found.requested:
        text += f", asking for {format_size(found.requested)}"
    if found.kind in (Kind.OTHER_ERROR, Kind.KILLED) or found.killed:
        text += f" ({found.message})" * bool(found.message)
    return text


def peak(size: int | None, limit: int | None) -> str:
    if size is None:
        return "peak not measured"
    return f"peak {format_size(size)}" + (f" of {format_size(limit)}" if limit else "")


def parts(made_of: Parts) -> str:
    sizes = sorted(asdict(made_of).items(), key=lambda pair: -pair[1])
    total = sum(size for _, size in sizes)
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes if size > total / 50)


def pixel_cap(job: Job, pixels: int) -> str:
    per_token = job.pixel_control and job.pixel_control.pixels_per_token
    unit = isqrt(per_token) if per_token else 1
    side = isqrt(pixels) // unit * unit
    tokens = f", {pixels // per_token:,} tokens" if per_token else ""
    return f"{pixels:,} pixels (about {side} × {side}{tokens})"


def data_loss(job: Job, original: Settings, settings: Settings, loss: DataLoss) -> list[str]:
    lines = []
    if settings.max_pixels and settings.max_pixels != original.max_pixels:
        count = share(loss.images_scaled, loss.images)
        lines.append(f"{count} images are scaled down to {pixel_cap(job, settings.max_pixels)}")
    if settings.max_frames and settings.max_frames != original.max_frames:
        count = "about " * bool(loss.frames and loss.tokens_are_estimated) + share(loss.frames, loss.of_frames)
        lines.append(f"{count} video frames are left out, by a cap of {settings.max_frames} for each video")
    if settings.max_length != original.max_length:
        count = share(loss.rows, loss.of)
        fate = {
            "delete": "replaced by other rows" if loss.fate == "substituted" else "dropped",
            "left": "cut, keeping their end",
            "right": "cut, keeping their start",
            "split": "split into pieces",
        }.get(job.truncation, "cut")
        strategy = f" ({job.truncation_flag} {job.truncation})" if job.truncation_flag else ""
        lines.append(f"{count} rows are over max_length {settings.max_length}, and are {fate}{strategy}")
        if loss.tokens and loss.of_tokens:
            count = f"{'about ' * loss.tokens_are_estimated}{share(loss.tokens, loss.of_tokens)}"
            lines.append(f"that loses {count} tokens that are trained on ({loss.tokens / loss.of_tokens:.1%})")
    if lines and loss.kept_in:
        lines.append(f"{format_size(loss.kept_in)} for each device would keep all of the data (predicted)")
    return lines


def lost(loss: DataLoss) -> str:
    """In one clause."""
    if not loses_rows(loss):
        return "images or videos are scaled down"
    rows = f"{share(loss.rows, loss.of)} rows are {loss.fate or 'dropped or cut'}"
    if loss.tokens and loss.of_tokens:
        return f"{rows}, with {loss.tokens / loss.of_tokens:.1%} of the tokens that are trained on"
    return rows


def other_order(job: Job, settings: Settings) -> str | None:
    if not (knobs := job.reordered_by(settings)):
        return None
    return (
        f"with another {' and '.join(knobs)}, {job.variant or job.framework} may shuffle the rows as another seed "
        f"would. `--keep {knobs[0]}` prevents that change"
    )


def share(part: object, whole: object) -> str:
    return f"{part:,} of {whole:,}" if isinstance(part, int) and isinstance(whole, int) else "an uncounted number of"


def loss_budget(policy: Policy) -> str:
    rows = (
        "the rows that you accept when asked" if policy.asks_first else f"{100 * policy.max_data_loss:g}% of the rows"
    )
    if policy.max_token_loss is None:
        return rows
    return f"{rows} and {100 * policy.max_token_loss:g}% of the tokens that are trained on"


def why_kept(knob: str, job: Job, policy: Policy) -> str | None:
    if knob in policy.keep:
        return "--keep"
    if knob not in job.fixed and knob in SCALING_KNOBS and policy.max_data_loss == 0:
        return "--max-data-loss 0"
    return job.fixed.get(knob)


def savers_left_alone(job: Job, policy: Policy) -> list[str]:
    """Those that have the same reason share a line."""
    by_reason: dict[str, list[str]] = {}
    for name in SAVERS:
        if reason := why_kept(name, job, policy):
            by_reason.setdefault(reason, []).append(name)
    return [f"{', '.join(names)} left alone: {reason}" for reason, names in by_reason.items()]


def shell_line(command: Command) -> str:
    variables = (f"{name}={_quoted(text)}" for name, text in command.env.items())
    return " ".join((*variables, *map(_quoted, command.argv)))


def _quoted(word: str) -> str:
    """A tab or a wide space would not survive being shown and copied. Not every sh has $'…', so printf makes them."""
    parts = []
    for is_visible, run in itertools.groupby(word, key=lambda char: char.isprintable() or char == "\n"):
        text = "".join(run)
        if is_visible:
            parts.append(shlex.quote(text))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape"))
            parts.append(f"\"$(printf '{octal}')\"")
    return "".join(parts) or "''"


def edits(original: Command, chosen: Command) -> dict[str, str]:
    """For each variable and flag that differs, what to type in its place."""
    found = {name: f"{name}={_quoted(text)}" for name, text in chosen.env.items() if original.env.get(name) != text}
    before = _flags(original.argv)
    flags = _flags(chosen.argv)
    return found | {name: " ".join(map(_quoted, words)) for name, words in flags.items() if before.get(name) != words}


def _flags(argv: tuple[str, ...]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    current: list[str] = []
    for word in argv:
        name, equals, _ = word.partition("=")
        if word.startswith("--") or (equals and name.isupper() and name.isidentifier()):
            flags[name] = current = []
        current.append(word)
        if equals:
            current = []
    return flags


def show_paths_from(folder: str) -> None:
    """For a process that speaks to a user who stands in another folder."""
    global _users_folder
    _users_folder = folder


def short_path(path: str | os.PathLike[str]) -> str:
    relative = os.path.relpath(path, _users_folder)
    return os.fspath(path) if relative.startswith("..") else relative


def diagnosis(found: Failure) -> str:
    if found.kind is Kind.NONE:
        return "no failure found" + (f"; the last step was {found.step}" if found.step else "")
    device = f" (the device holds {format_size(found.capacity)})" if found.capacity else ""
    quoted = found.message if found.message not in failure(found) else ""
    return "\n".join(
        filter(None, (f"{found.kind.value}: {failure(found)}{device}", quoted and f"  > {quoted}", found.advice))
    )
