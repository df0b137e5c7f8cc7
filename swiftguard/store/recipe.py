"""The recipe: a command that fits, with the evidence for it."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swiftguard import __version__
from swiftguard.core import Command, Job, Mode, Outcome, UserError, Verdict
from swiftguard.documents import read_document
from swiftguard.runtime.shared.codec import encode
from swiftguard.runtime.shared.knobs import DATA_KNOBS, KNOBS, Saves, Settings, Tier
from swiftguard.runtime.shared.plan import FAST_SAVERS, FOR_SPEED, Plan
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files import plans
from swiftguard.side_files.moving import SUFFIX
from swiftguard.side_files.python_path import folders_on, located
from swiftguard.store import migrate
from swiftguard.store.files import check_writable, is_stream, write_atomically
from swiftguard.store.secrets import Secrets
from swiftguard.units import to_gib

if TYPE_CHECKING:
    from swiftguard.documents.values import Value

FORMAT = 2
_OPTIONAL = ("written_to", "plan", "files")
_RUN = ("command", "env", "workdir", *_OPTIONAL)  # the other keys describe a measurement
_HEADING = "# Written by swiftguard."
_RARE_KNOBS = [name for name, knob in KNOBS.items() if not knob.always_in_recipe]


@dataclass(frozen=True)
class Recipe:
    command: Command  # its cwd is the recipe's workdir, or "." if it names none
    document: Mapping[str, Any]
    written_to: str | None = None  # its own path from the workdir, if it was written inside that

    def section(self, key: str) -> Mapping[str, Any]:
        """Empty if an edit has left no mapping there."""
        value = self.document.get(key)
        return value if isinstance(value, dict) else {}

    @property
    def omitted_secrets(self) -> list[str]:
        listed = self.document.get("omitted_secrets")
        return list(map(str, listed)) if isinstance(listed, list) else []

    @property
    def lowered(self) -> tuple[str, ...]:
        """The data knobs that its search changed."""
        settings = self.section("settings")
        return tuple(name for name in DATA_KNOBS if settings.get(name) != self.section("original").get(name))

    @property
    def is_measured(self) -> bool:
        """Then its `env` holds every variable that shaped the run. One that was written by hand need not."""
        return "effective_batch" in self.document


def compose(
    job: Job,
    original: Settings,
    verdict: Verdict,
    command: Command,
    trials: list[dict[str, Any]],
    hardware: list[dict[str, Any]],
    secrets: Secrets,
    path: Path,
    is_in_pieces: bool = False,
    resumed_from: str | None = None,
) -> dict[str, Any]:
    assert verdict.settings is not None
    command, omitted = secrets.strip(command)
    settings = _as_planned(verdict.settings, command, verdict.plan)
    unused = [knob for knob in _RARE_KNOBS if not getattr(original, knob) and not getattr(settings, knob)]
    loss = verdict.loss
    memory: dict[str, Any] = {"peak_gib": to_gib(verdict.peak), "limit_gib": to_gib(verdict.limit)}
    data_loss: dict[str, Any] = {"rows": loss.rows, "of": loss.of, "tokens": loss.tokens, "of_tokens": loss.of_tokens}
    optional = {
        "peak_parts_gib": verdict.parts and {name: to_gib(size) for name, size in asdict(verdict.parts).items()},
        "data_loss_kinds": _kinds_of_loss(verdict),
        "data_loss_rows": list(loss.places),
        "keeps_all_data_gib": to_gib(loss.kept_in),
        "savers_above_tokens": {name: tokens for name, tokens in verdict.saves_above.items() if tokens},
        "guard": verdict.tally and {"steps_split": verdict.tally.split, "steps_redone": verdict.tally.redone},
        "rows_reordered_by": job.reordered_by(verdict.settings),
        "resumed_from": resumed_from and secrets.hide(resumed_from),
        "omitted_secrets": omitted,
    }
    measurement = {
        "framework": job.framework,
        "trainer": job.trainer,
        "world_size": job.world_size,
        "effective_batch": original.rows_per_step * job.data_parallel,
        "original": {knob: value for knob, value in asdict(original).items() if knob not in unused},
        "settings": {knob: value for knob, value in asdict(settings).items() if knob not in unused},
        "evidence": verdict.evidence,
        "checked": _checked(verdict, original, is_in_pieces),
        "memory": memory,
        "data_loss": data_loss,
        **{key: value for key, value in optional.items() if value},
        "hardware": [{"name": device["name"], "memory_gib": to_gib(device["memory"])} for device in hardware],
        "versions": {**job.versions, "swiftguard": __version__},
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "trials": encode(trials, secrets.hide),
    }
    return with_command(measurement, command, path)


def _as_planned(settings: Settings, command: Command, fast: Plan | None) -> Settings:
    """A run knows nothing of the plan that its command came with, as in a replay. What is for speed is no setting."""
    for plan in plans.plans_in(migrate.described(command).files).values():
        rows = plan.step.budget.rows if plan.step.budget else None
        if rows and rows < settings.batch_size and not settings.rows_per_step % rows:
            settings = settings.with_batch(rows)
        if plan.step.eval_rows and plan.step.eval_rows < settings.eval_batch_size:
            settings = replace(settings, eval_batch_size=plan.step.eval_rows)
        for_speed = (*FOR_SPEED, *(FAST_SAVERS if fast or plan.step.fills_memory else ()))
        for name in plan.step.switches:
            if name in KNOBS and name not in for_speed and getattr(settings, name) in (None, False):
                settings = settings.switched_on(name)
        if plan.step.streamed_layers:
            settings = settings.switched_on("streamed_layers")
        if plan.sync_each_batch:
            settings = settings.switched_on("gradient_sync")
    return settings


def with_command(document: Mapping[str, Any], command: Command, path: Path) -> dict[str, Any]:
    """The recipe for this command, as it is to be written to `path`."""
    own = [plan.to_data() for plan in plans.plans_in(command.files).values()]
    place = os.path.relpath(os.path.realpath(path), os.path.realpath(command.cwd))
    run = {
        "format": FORMAT,
        "command": list(command.argv),
        "env": dict(command.env),
        "workdir": command.cwd,
        "written_to": None if is_stream(path) or place.startswith(f"{os.pardir}/") else f"{command.cwd}/{place}",
        "plan": own[0] if len(own) == 1 else own,
        "files": plans.other_files(command.files),
    }
    return {key: value for key, value in (run | dict(document) | run).items() if value or key not in _OPTIONAL}


def command_of(document: Mapping[str, Any], path: Path) -> Command:
    """With the side files of its `plan`. They lie where its `env` has them, and else beside the recipe at `path`."""
    command = Command(tuple(document["command"]), document["env"], document["workdir"])
    command = replace(command, files={located(name, command): text for name, text in document.get("files", {}).items()})
    named = list(filter(plans.is_plan_folder, folders_on(command)))
    data = document.get("plan") or []
    if named and not data:
        raise UserError(
            f"the recipe {path} has no `plan`, but its `env` has the folder of one on PYTHONPATH: {named[0]}. "
            "Put the plan back, or take that folder off."
        )
    side_dir = Path(named[0]).parent if named else Path("recipe" if is_stream(path) else path).with_suffix(SUFFIX)
    command = plans.without(command, named)
    for plan in data if isinstance(data, list) else [data]:
        command = plans.with_plan(command, {}, side_dir, RecipePlan.from_data(plan))
    return command


def _checked(verdict: Verdict, original: Settings, is_in_pieces: bool) -> dict[str, float | str]:
    """For each change that a gradient can show: the relative difference that was measured, or why there is none."""
    assert verdict.settings is not None
    check, changed = verdict.check, verdict.settings.changes_from(original)
    names = {"batch_size": "pieces" if is_in_pieces else "flags", "checkpointing": "checkpointing"}
    why_not = check.inconclusive or "the check cannot turn it" if check else "the probe did not run"
    shown = [
        knob
        for knob in changed
        if KNOBS[knob].tier is not Tier.CHANGES_DATA and KNOBS[knob].saves & (Saves.TRAINING | Saves.STATE)
    ]
    return {
        knob: (check.differences if check else {}).get(names.get(knob, knob), f"not measured: {why_not}")
        for knob in (*shown, *(verdict.plan.switches if verdict.plan else ()))
    }


def _kinds_of_loss(verdict: Verdict) -> dict[str, int | None]:
    loss = verdict.loss
    kinds = {f"rows_{loss.fate}": loss.rows} if loss.fate else {}
    kinds |= {"tokens_are_estimated": True} if (loss.tokens or loss.frames) and loss.tokens_are_estimated else {}
    kinds |= {} if loss.frames == 0 else {"frames_dropped": loss.frames, "frames": loss.of_frames}
    return kinds | ({} if loss.images_scaled == 0 else {"images_scaled": loss.images_scaled, "images": loss.images})


def trials_of(outcomes: Sequence[Outcome], original: Settings) -> list[dict[str, Any]]:
    """One entry for each rehearsal and each other launch, but for the run that finished."""
    entries = []
    trials = (own for own in outcomes if own.trial.mode is not Mode.RESCUE and not own.is_only_a_finding)
    for (launch, _), group in itertools.groupby(trials, key=lambda o: (o.launch, o.trial.mode is Mode.REAL)):
        own = list(group)
        last = next((outcome for outcome in own if outcome.failure), own[-1])
        if last.trial.mode is Mode.REAL and last.passed and last.exit_code == 0:
            continue
        failure = last.failure
        entry = {
            "launch": launch,
            "kind": "rehearsal" if last.trial.work else last.trial.mode.value,
            "changes": {knob: new for knob, (_, new) in last.trial.settings.changes_from(original).items()},
            "result": failure.kind.value if failure else "passed" if last.passed else "not_probed",
            "phase": failure and failure.phase and failure.phase.value,
            "step": failure.step if failure else last.step,
            "peak_gib": to_gib(max((outcome.peak for outcome in own if outcome.peak), default=None)),
            "rungs": len(own) - 1 if last.trial.work else None,
            "seconds": round(sum(outcome.seconds for outcome in own), 1),
        }
        entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def write_recipe(path: Path, document: Mapping[str, Any]) -> None:
    write_atomically(path, _text_of(document))


def holds(path: Path, document: Mapping[str, Any]) -> bool:
    """Whether the file is this recipe, as swiftguard wrote it."""
    with contextlib.suppress(OSError):
        return not is_stream(path) and path.read_text("utf-8", "replace") == _text_of(document)
    return False


def _text_of(document: Mapping[str, Any]) -> str:
    from swiftguard.documents.dumping import to_yaml

    text = to_yaml(dict(document), default_flow_style=None, width=110)
    return f"{_HEADING} Train with it: swiftguard replay RECIPE\n{text}"


def is_recipe(path: Path) -> bool:
    if is_stream(path) or not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError, UserError), path.open("rb") as file:
        return file.read(len(_HEADING)) == _HEADING.encode() or {"format", "command"} <= read_document(path, "").keys()
    return False


def check_replaceable(path: Path) -> None:
    """Only a recipe is ever replaced by one."""
    check_writable(path)
    if is_stream(path) or not os.path.isfile(path) or not os.path.getsize(path) or is_recipe(path):
        return
    raise UserError(
        f"{path} is not a recipe, and --recipe would overwrite it. "
        "--recipe names where the recipe is to be written: choose another name."
    )


def read_recipe(path: Path) -> Recipe:
    from swiftguard.documents.values import read_values
    from swiftguard.store.plan_keys import read_plans

    root, document = read_values(path, "the recipe")
    entries = root.entries()
    if "format" not in entries:
        raise root.error(f"it needs the line `format: {FORMAT}`.")
    if (version := entries["format"].whole_number(1)) > FORMAT:
        raise UserError(
            f"the recipe {path} has format {version}, and this swiftguard reads up to {FORMAT}. Upgrade it."
        )
    for key, value in entries.items():  # other unknown keys pass, so that the format can grow
        if key not in _RUN and (meant := difflib.get_close_matches(key.lower(), _RUN, n=1, cutoff=0.75)):
            raise value.error(f"unknown key {key!r}. Did you mean {meant[0]!r}?")
    words = entries.get("command", root)
    if not words.is_list or not (argv := tuple(word.text() for word in words.items()))[0]:
        raise words.error("`command` must be a list of words, such as [swift, sft, --model, ./model].")
    env, files, versions = (_texts(entries.get(key)) for key in ("env", "files", "versions"))
    if wrong := [name for name in env if not name.isidentifier()]:
        raise entries["env"].error(f"{wrong[0]!r} is not the name of a variable. Use letters, digits and underscores.")
    workdir, written_to = (_text(entries.get(key)) for key in ("workdir", "written_to"))
    run = {"format": version, "command": argv, "env": env, "workdir": os.path.expanduser(workdir or ".")}
    command = command_of({**run, "files": files, "plan": read_plans(entries.get("plan"))}, path)
    place = os.path.relpath(os.path.join(command.cwd, written_to), command.cwd) if written_to else None
    if place and place.startswith(f"{os.pardir}/"):  # the workdir has been edited, and so is meant
        place = None
    return Recipe(command, {**document, "versions": versions}, place or migrate.written_to(run, command))


def _text(value: Value | None) -> str:
    return "" if value is None or value.text() == "null" else value.text()


def _texts(mapping: Value | None) -> dict[str, str]:
    if mapping is None or mapping.is_null:
        return {}
    if mapping.is_list:
        raise mapping.error(f"`{mapping.place}` must map names to text, as in {{NAME: value}}.")
    return {name: value.text() for name, value in mapping.entries().items()}
