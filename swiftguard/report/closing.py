"""The closing words of a guarded command."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from swiftguard.core import GIB, Command, DataLoss, Job, Kind, Policy, Status, Verdict
from swiftguard.frameworks.file_edits import FileEdits
from swiftguard.report import beyond, wording
from swiftguard.report.console import Console
from swiftguard.report.data_loss import tell_data_loss
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.losses import accepting_percent
from swiftguard.search import is_searchable
from swiftguard.search.history import STATIC_PHASES
from swiftguard.units import format_size


def found(console: Console, job: Job, verdict: Verdict, original: Settings, checkpoint: Path | None) -> None:
    assert verdict.settings is not None
    if order := wording.other_order(job, verdict.settings):
        console.warn(order)
    if verdict.status is Status.FINISHED:
        effective_batch = original.rows_per_step * job.data_parallel
        console.say(
            f"finished: {wording.changes(verdict.settings, original)}; effective batch {effective_batch}", "green"
        )
        if verdict.tally:
            console.say(wording.tally(verdict.tally))
        if verdict.pace:
            console.say(verdict.pace.in_words())
        tell_data_loss(console, job, verdict, original)
        _name(console, "the final checkpoint is {}", checkpoint)
    elif verdict.status is Status.CANNOT_RESUME:
        console.say(
            "stopped: a checkpoint does not survive this change, so the run cannot go on with it. "
            "To start again, replay the recipe.",
            "red",
        )


def not_accepted(console: Console, loss: DataLoss, recipe: str | None, line: str, omitted: Sequence[str]) -> None:
    console.say(f"not trained: it fits only if {wording.lost(loss)}, and that was not accepted", "red")
    _name(console, "the recipe is {}", recipe)
    console.say_exactly(f"to accept the loss and train:\n  swiftguard --max-data-loss {accepting_percent(loss)} {line}")
    _name_secrets(console, omitted)


def caps_to_serve_with(console: Console, caps: Mapping[str, int], variables: Mapping[str, str], path: Path) -> None:
    limits = [f"{name}={text}" for name, text in variables.items()] or [f"{name} {cap}" for name, cap in caps.items()]
    console.say(f"serve the model with the same limits, {' '.join(limits)}. They are in {wording.short_path(path)}")


def lines_to_edit(console: Console, typed: Command, changed: Command, edits: FileEdits | None) -> None:
    if edits is not None:
        variables = [f"and set {text}" for name, text in wording.edits(typed, changed).items() if name in changed.env]
        heading = f"to keep it in your own {wording.short_path(edits.path)}:"
        console.say("\n  ".join((heading, *edits.steps, *variables)))


def how_to_repeat(console: Console, changed: Command | None, omitted: list[str], recipe: str | None) -> None:
    if changed is not None:
        console.say_exactly(f"to run it without swiftguard:\n  {wording.shell_line(changed)}")
        _name_secrets(console, omitted)
    _name(console, "the recipe is {}", recipe)


def left_out_resume(console: Console, checkpoint: str | None) -> None:
    _name(console, "the recipe trains from the start: it leaves out --resume_from_checkpoint {}", checkpoint)


def _name_secrets(console: Console, omitted: Sequence[str]) -> None:
    if omitted:
        console.say(f"left out as secret, and yours to supply: {', '.join(omitted)}")


def failed(console: Console, job: Job, verdict: Verdict, resumes_from: int | None) -> None:
    failure = verdict.failure
    if failure is not None and failure.kind is not Kind.OTHER_ERROR:
        console.say(failure.advice or wording.failure(failure))
    if job.unsearchable and is_searchable(job, failure):
        console.say(f"not searched: {job.unsearchable}")
    if resumes_from is not None:
        console.say(f"the same command will resume once more, from step {resumes_from}")


def how_to_go_on(console: Console, checkpoint: Path | None, *, can_resume: bool) -> None:
    how = " (`swiftguard --resume` with the same command goes on from it)" if can_resume else ""
    _name(console, "the newest checkpoint is {}" + how, checkpoint)


def where_things_are(console: Console, earlier_recipe: Path | None, logs: Path) -> None:
    _name(console, "the earlier recipe {} is kept", earlier_recipe)
    _name(console, "the logs are in {}", logs)


def _name(console: Console, sentence: str, path: Path | str | None) -> None:
    if path is not None:
        console.say(sentence.format(wording.short_path(path)))


def no_fit(
    console: Console, job: Job, policy: Policy, verdict: Verdict, original: Settings, weights: int | None = None
) -> None:
    """`weights` is their size once loaded."""
    say = console.say
    if verdict.status is Status.OUT_OF_TRIALS:
        say(f"--max-trials {policy.max_trials} was reached, with settings left to try. Raise it to go on.", "red")
        if verdict.settings and verdict.settings.trains_like(original):
            say("the next launch would have started as typed again, to measure more")
        elif verdict.settings:
            say(f"the next would have been: {wording.changes(verdict.settings, original)}")
        return
    within = f" in {format_size(verdict.limit)}" if verdict.limit else ""
    outcome = "none of the settings that the trainer took fits" if verdict.ignored else "nothing fits"
    say(f"{outcome}{within}" + (f": {wording.failure(verdict.failure)}" if verdict.failure else ""), "red")
    for knob in verdict.ignored:
        say(f"{knob} may still help: the trainer ignored its flag. Set it by the name that this version reads")
    if verdict.peak and verdict.may_need_more:
        need = format_size(verdict.peak)
        say(f"it needs at least {need} for each device; eager attention on the longest row may take much more")
    elif verdict.peak and verdict.settings:
        lean = wording.changes(verdict.settings, original)
        need = format_size(verdict.peak)
        say(f"the least memory that would fit, losing no data, is {need} for each device (predicted; {lean})")
    elif weights and (enough := beyond.enough_for(job, original, weights)) > (verdict.limit or 0):
        say(
            f"its weights take {format_size(weights)}, so about {enough // GIB} GiB for each device would do, "
            "unless its rows are very long (estimated)"
        )
    elif verdict.limit:
        limit = format_size(verdict.limit)
        say(f"it needs at least {limit} for each device; it never got far enough to measure how much more")
    if job.on_cuda and not (verdict.peak or job.unrehearsable):
        say("to measure it, with no GPU, type `swiftguard size` in front of the command")
    dominant = None
    if verdict.parts:
        sizes = asdict(verdict.parts)
        dominant = max(sizes, key=sizes.__getitem__)
        say(f"dominated by {dominant}: {wording.parts(verdict.parts)}")
    if verdict.failure and verdict.failure.in_vllm:
        say(verdict.failure.advice or "")
    else:
        _held_back(console, job, policy, verdict)
        remedies = ", ".join((*beyond.remedies(job, dominant), "more or larger cards"))
        say(f"outside the search: {remedies}, or other library versions")
    say(f"what to type next is in {beyond.manual('messages.md')}")
    if job.versions:
        say("versions: " + ", ".join(f"{name} {version}" for name, version in job.versions.items()))
    for warning in job.warnings:
        console.warn(warning)


def _held_back(console: Console, job: Job, policy: Policy, verdict: Verdict) -> None:
    say = console.say
    at_rest = verdict.failure is not None and verdict.failure.phase in STATIC_PHASES
    knobs = (
        ("zero_stage", "streamed_layers", "offload")
        if at_rest
        else ("batch_size", "checkpointing", "zero_stage", "offload", "max_pixels", "max_frames", "max_length")
    )
    optional = ("tensor_parallel", "sync_in_parts", "vllm_memory", "vllm_sleep", "teacher_offload")
    for knob in (*knobs, *filter(job.settings.has, optional)):
        reason = wording.why_kept(knob, job, policy)
        has_control = {"max_pixels": job.pixel_control, "max_frames": job.frame_control}.get(knob, True)
        if reason and (has_control or knob in policy.keep):
            say(f"{knob} was left alone: {reason}")
    if at_rest:
        say("no batch is in memory in that phase, so batch size, length and pixels cannot help")
        return
    for line in wording.savers_left_alone(job, policy):
        say(line)
    if "max_length" not in (*policy.keep, *job.fixed):
        loss = f"and only if that lost at most {wording.loss_budget(policy)}"
        if not verdict.parts and policy.max_data_loss < 1:
            loss += "; without the probe the rows lost cannot be counted, which takes --max-data-loss 100"
        say(f"max_length was allowed down to --min-length {policy.min_length}, {loss}")
