"""How a knob appears in a command."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from swiftguard.frameworks.command.arguments import Arguments
from swiftguard.frameworks.command.files import SideFiles
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files.plans import plans_in


@dataclass(kw_only=True)
class Draft(Invocation):
    """A copy of the command, which is being edited to have `settings` on `ranks` ranks."""

    settings: Settings
    ranks: int
    side: SideFiles
    savers: list[str] = field(default_factory=list)  # that a side file is to turn on


@dataclass(frozen=True)
class Binding:
    value: Any  # or, for a default that follows earlier knobs, a function of the Settings
    origin: str = "default"
    write: Callable[[Draft, Any], None] | None = None  # None: it is only read
    flags: tuple[str, ...] = ()  # that set it, the strongest first and the usual one last
    why_fixed: str | None = None
    always: bool = False  # it is written even where its value stays
    in_trainer: bool = True  # False: no argument of the trainer, so a script's code cannot override it
    attribute: str | None = None  # its name in TrainingArguments, where that is not the usual flag

    def value_with(self, settings: Settings) -> Any:
        return self.value(settings) if callable(self.value) else self.value


def flag(arguments: Arguments, *names: str, value: Any, always: bool = False) -> Binding:
    """Also a key of the config file. It is written under the name that the user chose, and None removes it."""

    def write(draft: Draft, wanted: Any) -> None:
        if wanted is None:
            draft.arguments.remove(*names)
        else:
            draft.arguments.set(arguments.given(*names) or names[-1], wanted)

    return Binding(value, arguments.origin(*names), write, names, always=always)


def count(arguments: Arguments, *names: str, default: Any, always: bool = False) -> Binding:
    return flag(arguments, *names, value=arguments.integer(*names) or default, always=always)


def by_side_file(name: str, files: Mapping[str, str], on: Any = True, off: Any = False) -> Binding:
    """A saver, streamed_layers, or FSDP's gradient_sync: the trainer has no flag for it."""

    def write(draft: Draft, wanted: Any) -> None:
        draft.savers += [name] * (wanted == on)

    def is_on(plan: RecipePlan) -> object:
        fields = {"gradient_sync": plan.sync_each_batch, "streamed_layers": plan.step.streamed_layers}
        return fields.get(name, name in plan.step.switches)

    if any(map(is_on, plans_in(files).values())):
        return Binding(on, "a side file", why_fixed="it is already on", in_trainer=False)
    return Binding(off, write=write, in_trainer=False)


def attention(arguments: Arguments, name: str, meanings: Mapping[str | None, str | None] | None = None) -> Binding:
    """No value leaves the flag as it is, since a journal from before this knob has none."""
    typed = (meanings or {}).get(arguments.text(name), arguments.text(name))

    def write(draft: Draft, wanted: str | None) -> None:
        if wanted:
            draft.arguments.set(name, wanted)

    why_fixed = None if typed in (None, "eager") else "it is not eager"
    return Binding(typed if typed in ("eager", "sdpa") else None, arguments.origin(name), write, (name,), why_fixed)


def named_switch(arguments: Arguments, name: str, *, is_on: bool, on: Any = True, off: Any = False) -> Binding:
    """For a knob whose values are "on" and "off"."""

    def write(draft: Draft, wanted: str) -> None:
        draft.arguments.set(name, on if wanted == "on" else off)

    return Binding("on" if is_on else "off", arguments.origin(name), write, (name,))


def switch(arguments: Arguments, *names: str, default: Any) -> Binding:
    return flag(arguments, *names, value=arguments.boolean(arguments.given(*names) or names[-1], default))
