"""The answer of `swiftguard size`, as JSON and in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import ceil
from typing import Any

from swiftguard.core import GIB, MIB, Job
from swiftguard.report import wording
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Parts
from swiftguard.units import format_size, to_gib

LARGEST = 1024 * GIB  # the size of the emulated card
_MARGIN = 1.03  # a long run needs a little more than its heaviest step
_STRANDED = 200 * MIB  # and at least this, in the allocator's partly used pages
_WORTH_IT = 0.995  # savers that leave more of the peak than this have done nothing
_CARDS_MIB = {  # as nvidia-smi shows them
    "RTX 3060 12GB": 12_288,
    "RTX 4080 16GB": 16_376,
    "L4 24GB": 23_034,
    "RTX 4090 24GB": 24_564,
    "RTX 5090 32GB": 32_607,
    "A100 40GB": 40_960,
    "L40S 48GB": 46_068,
    "H100 80GB": 81_559,
    "A100 80GB": 81_920,
    "RTX PRO 6000 96GB": 97_887,
    "H200 141GB": 143_771,
    "B200 180GB": 183_359,
}
_WAYS = {"as_typed": "as typed", "fast": "rescued, with no slow saver", "least": "rescued, with every saver"}


@dataclass(frozen=True)
class Size:
    settings: Settings
    peak: int  # on the fullest device
    parts: Parts
    host: int


@dataclass(frozen=True)
class Sizes:
    """None is more than `LARGEST`."""

    job: Job
    typed: Settings
    as_typed: Size | None
    fast: Size | None
    least: Size | None
    is_sampled: bool


def as_json(found: Sizes, driver_share: float, warnings: Sequence[str]) -> dict[str, Any]:
    """A figure is the size of a card, of which the driver keeps `driver_share`."""
    fast = _better(found.as_typed, found.fast)
    measured = dict(zip(_WAYS, (found.as_typed, fast, _better(fast, found.least)), strict=True))
    sizes = {way: size and _as_a_card(size, driver_share) for way, size in measured.items()}
    if found.is_sampled:
        warnings = [*warnings, "only a sample of the rows was seen, and a longer one may need more"]
    return {
        **{f"{way}_gib": size and ceil(100 * size.peak / GIB) / 100 for way, size in sizes.items()},
        **{way: size and _details(size, found.typed) for way, size in sizes.items()},
        "world_size": found.job.world_size,
        "warnings": list(warnings),
    }


def _better(plain: Size | None, leaner: Size | None) -> Size | None:
    return leaner if plain is None or (leaner and leaner.peak < plain.peak * _WORTH_IT) else plain


def _as_a_card(size: Size, share: float) -> Size:
    kept = round(max(size.peak, (size.peak + _STRANDED) / _MARGIN) / (1 - share)) - size.peak
    return replace(size, peak=size.peak + kept, parts=replace(size.parts, runtime=size.parts.runtime + kept))


def _details(size: Size, typed: Settings) -> dict[str, Any]:
    return {
        "changes": {knob: new for knob, (_, new) in size.settings.changes_from(typed).items()},
        "peak_parts_gib": {name: to_gib(part) for name, part in asdict(size.parts).items()},
        "host_gib": to_gib(size.host),
        "cards": [name for name, mib in _CARDS_MIB.items() if mib * MIB >= size.peak * _MARGIN],
    }


def as_text(answer: Mapping[str, Any]) -> str:
    lines = ["Memory for each device, with expandable_segments, measured on an emulated card:"]
    for way, title in _WAYS.items():
        details = answer[way]
        if details is None:
            lines += ["", f"{title}: more than {format_size(LARGEST)}"]
            continue
        parts = Parts(**{name: round(gib * GIB) for name, gib in details["peak_parts_gib"].items()})
        changes = ", ".join(f"{knob} {wording.value(new)}" for knob, new in details["changes"].items())
        lines += ["", f"{title}: {answer[f'{way}_gib']:.2f} GiB"]
        if changes:
            lines.append(f"  with     {changes}")
        lines.append(f"  made of  {wording.parts(parts)}")
        lines.append(f"  host     {details['host_gib']:.1f} GiB")
        lines.append(f"  cards    {', '.join(details['cards']) or 'no common one: shard it over more, with ZeRO'}")
    if answer["warnings"]:
        lines += ["", *(f"warning: {warning}" for warning in answer["warnings"])]
    return "\n".join(lines)
