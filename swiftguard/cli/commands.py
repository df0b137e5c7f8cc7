"""The subcommands. Each imports what it needs when it runs, so that none pays for another."""

from __future__ import annotations

import gc
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

import swiftguard
from swiftguard.cli import retyping
from swiftguard.cli.options import (
    DURATION,
    command_of,
    json_option,
    option,
    request_of,
    resume_option,
    search_options,
    state_dir_option,
)
from swiftguard.core import UserError
from swiftguard.report import wording
from swiftguard.report.console import Console, print_result
from swiftguard.shell import entry

_PATH = click.Path(path_type=Path)
_FILE = click.Path(path_type=Path, dir_okay=False, readable=False)
_WRAPS_A_COMMAND = {"allow_interspersed_args": False}
_command_argument = click.argument("command", nargs=-1, type=click.UNPROCESSED)


class _RunByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            raise UserError(
                "no command was given. Type it after swiftguard, as in: swiftguard swift sft --model ... "
                "See `swiftguard --help`."
            )
        ctx.meta[retyping.ARGUMENTS] = tuple(args)
        if args and args[0] not in (*self.commands, "--help", "-h", "--version"):
            args = self._with_subcommand(args)
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        offered = (
            *super().shell_complete(ctx, incomplete),
            *run.shell_complete(run.make_context("run", []), incomplete),
        )
        return list({item.value: item for item in offered}.values())

    def _with_subcommand(self, args: list[str]) -> list[str]:
        """Options may stand before the subcommand too."""
        with_value = {
            name for param in run.params if isinstance(param, click.Option) and not param.is_flag for name in param.opts
        }
        position = 0
        while position < len(args) and args[position].startswith("-") and args[position] != "--":
            position += 1 + (args[position] in with_value)
        if position < len(args) and args[position] in self.commands:
            return [args[position], *args[:position], *args[position + 1 :]]
        return ["run", *args]


@click.group(
    cls=_RunByDefault, context_settings={"help_option_names": ["-h", "--help"]}, subcommand_metavar="COMMAND..."
)
@click.version_option(swiftguard.__version__, message="swiftguard %(version)s")
def cli() -> None:
    """Type swiftguard in front of a training command that runs out of memory, and get a finished run.

    \b
        swiftguard swift sft --model ... --dataset ...
        swiftguard --memory-limit 24GiB bash train.sh

    That is short for `swiftguard run`, whose --help lists the options. Each is also a variable, SWIFTGUARD_<NAME>.
    """
    gc.freeze()  # what has been imported is never garbage, and looking through it again slows every command


@cli.command(context_settings=_WRAPS_A_COMMAND)
@resume_option
@search_options
@_command_argument
def run(command: tuple[str, ...], **options: Any) -> int:
    """Find what fits, train, and guard the run."""
    guarded = command_of(command)
    request = replace(request_of(options, train=True), typed=retyping.as_typed(command))
    return entry.guard(guarded, request, Console()).exit_code


@cli.command(context_settings=_WRAPS_A_COMMAND)
@search_options
@_command_argument
def search(command: tuple[str, ...], **options: Any) -> int:
    """Find what fits and write the recipe, but do not train."""
    return entry.guard(command_of(command), request_of(options, train=False), Console()).exit_code


@cli.command(context_settings=_WRAPS_A_COMMAND)
@json_option
@option("--run-script", is_flag=True, help="Run a shell script, with its side effects, up to its training command.")
@search_options
@_command_argument
def explain(command: tuple[str, ...], as_json: bool, run_script: bool, **options: Any) -> None:
    """Say what a command means and what would be tried."""
    from swiftguard.report.explanation import as_text

    policy = request_of(options, train=True).policy
    explanation = entry.explain(command_of(command), policy, Console(), run_script=run_script)
    print_result(json.dumps(explanation, indent=2) if as_json else as_text(explanation))


@cli.command(context_settings=_WRAPS_A_COMMAND)
@json_option
@_command_argument
def size(command: tuple[str, ...], as_json: bool) -> None:
    """Measure the memory that a command needs, with no GPU and no weights."""
    from swiftguard.report.sizes import as_text

    answer = entry.size(command_of(command), Console())
    print_result(json.dumps(answer, indent=2) if as_json else as_text(answer))


@cli.command()
@json_option
@click.argument("log", type=click.File("rb"))
def diagnose(log: Any, as_json: bool) -> None:
    """Say what went wrong in a log (- is standard input)."""
    from swiftguard import diagnose

    try:
        failure = diagnose.diagnose_stream(log)
    except OSError as error:
        raise UserError(f"cannot read the log {log.name}: {error.strerror}.") from None
    print_result(json.dumps(diagnose.as_json(failure), indent=2) if as_json else wording.diagnosis(failure))


@cli.command()
@option(
    "--workdir",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="The folder to train in.  [default: the recipe's, or the one that it has been moved with]",
)
@resume_option
@search_options
@click.argument("recipe_file", metavar="RECIPE", type=_PATH)
def replay(recipe_file: Path, workdir: str | None, **options: Any) -> int:
    """Train with a recipe, guarded."""
    from swiftguard.run.locating import open_recipe
    from swiftguard.run.replay import prepare

    console = Console()
    recipe = open_recipe(recipe_file, console)
    request = request_of({**options, "no_rehearse": not options["fastest"]}, train=True)
    request = replace(request, typed=retyping.as_typed(), lowered=recipe.lowered)
    command, environ = prepare(recipe, workdir, console)
    return entry.guard(command, request, console, environ).exit_code


@cli.command()
@option("--address", metavar="HOST:PORT", help="The Ray cluster to join.  [default: RAY_ADDRESS, or else a local one]")
@option(
    "--wait-for-nodes",
    type=DURATION,
    default="10m",
    help="How long a joined cluster may take to get a node for a target.",
)
@option("--check", is_flag=True, help="Validate the plan and its commands, and search nothing.")
@option("--only", metavar="JOB", multiple=True, help="Search this job again, and keep the others' results. Repeatable.")
@click.argument("plan_file", metavar="PLAN.yaml", type=_PATH)
def nightly(plan_file: Path, address: str | None, wait_for_nodes: float, check: bool, only: tuple[str, ...]) -> int:
    """Search many jobs on many targets, over a Ray cluster."""
    from swiftguard.cluster.checking import check_plan
    from swiftguard.cluster.night import run_night
    from swiftguard.cluster.plan import read_plan

    plan = read_plan(plan_file, only)
    if check:
        return check_plan(plan, Console())
    return run_night(plan, address or os.environ.get("RAY_ADDRESS"), wait_for_nodes, Console())


@cli.command()
@json_option
@state_dir_option
@click.argument("folder", required=False, type=click.Path(path_type=Path, exists=True, file_okay=False))
def status(folder: Path | None, state_dir: str, as_json: bool) -> None:
    """Show each live or stopped run: step, time left, memory, speed and rescues.

    FOLDER is a state folder, or a night's output folder. By default it is --state-dir.
    """
    from swiftguard.report.past_runs import describe, unfinished_runs

    folder = folder or Path(state_dir)
    runs = unfinished_runs(folder, Console().warn)
    nothing = f"No run in {folder} is live or stopped. `swiftguard report --list` lists the finished ones."
    print_result(
        json.dumps(list(map(asdict, runs)), indent=2) if as_json else "\n".join(map(describe, runs)) or nothing
    )


@cli.command()
@state_dir_option
@option("--output", type=_FILE, metavar="PATH", help="Where the page goes.  [default: report.html, in RUN]")
@option("--list", "lists", is_flag=True, help="List all runs, newest first, and write no page.")
@click.argument("run", required=False, type=_PATH)
def report(run: Path | None, state_dir: str, output: Path | None, lists: bool) -> None:
    """Write the HTML page of a search or a night.

    RUN is a recipe, a run's folder, a state folder, a night's output folder or its results.json. By default it is the
    newest run in the state folder.
    """
    from swiftguard.report.pages import write_report
    from swiftguard.report.past_runs import list_runs, run_of_recipe
    from swiftguard.store.recipe import is_recipe

    if lists and output:
        raise UserError("--list prints to standard output, so it cannot go with --output. Drop one of them.")
    source = run or Path(state_dir)
    if lists:
        print_result(list_runs(source))
    else:
        print_result(str(write_report(run_of_recipe(source, Path(state_dir)) if is_recipe(source) else source, output)))


@cli.command()
@option(
    "--as",
    "form",
    type=click.Choice(["shell", "config", "swift"]),
    default="shell",
    help="A shell script, or the config that the recipe's trainer reads. swift is config, for ms-swift only.",
)
@option("--output", type=_FILE, metavar="PATH", help="Where it goes.  [default: standard output]")
@click.argument("recipe_file", metavar="RECIPE", type=_PATH)
def export(recipe_file: Path, form: str, output: Path | None) -> None:
    """Turn a recipe into something that needs no swiftguard."""
    from swiftguard.export import as_config, as_shell, as_swift, check_output
    from swiftguard.run.locating import open_recipe
    from swiftguard.run.replay import edits_without_effect
    from swiftguard.store.files import write_atomically

    console = Console()
    recipe = open_recipe(recipe_file, console)
    if output is not None:
        check_output(output, recipe, recipe_file)
    warnings = edits_without_effect(recipe)
    exported = {"shell": as_shell, "config": as_config, "swift": as_swift}[form](recipe, output)
    if output is None:
        print_result(exported.text)
    else:
        write_atomically(output, exported.text, 0o777 if form == "shell" else 0o666)
        console.say(f"wrote {wording.short_path(output)}")
    for note in exported.notes:
        console.say_exactly(note)
    for warning in warnings:
        console.warn(warning)
