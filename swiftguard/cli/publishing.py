"""The subcommands that make something to hand on: a night's recipes, a page, an export."""

from __future__ import annotations

import os
from pathlib import Path

import click

from swiftguard.cli.options import option, state_dir_option
from swiftguard.core import UserError
from swiftguard.report import wording
from swiftguard.report.console import Console, print_result
from swiftguard.units import parse_duration

_PATH = click.Path(path_type=Path)
_FILE = click.Path(path_type=Path, dir_okay=False, readable=False)


@click.command()
@option("--address", metavar="HOST:PORT", help="The Ray cluster to join.  [default: RAY_ADDRESS, or else a local one]")
@option(
    "--wait-for-nodes",
    metavar="DURATION",
    default="10m",
    help="How long a joined cluster may take to get a node for a target.",
)
@click.argument("plan", metavar="PLAN.yaml", type=_PATH)
def nightly(plan: Path, address: str | None, wait_for_nodes: str) -> int:
    """Search many jobs on many targets, over a Ray cluster."""
    from swiftguard.cluster.night import run_night

    try:
        node_wait = parse_duration(wait_for_nodes)
    except UserError as error:
        raise UserError(f"--wait-for-nodes: {error}") from None
    return run_night(plan, address or os.environ.get("RAY_ADDRESS"), node_wait, Console())


@click.command()
@state_dir_option
@option("--output", type=_FILE, metavar="PATH", help="Where the page goes.  [default: report.html, in RUN]")
@option("--list", "lists", is_flag=True, help="List the past runs, newest first, and write no page.")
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


@click.command()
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


COMMANDS = (nightly, report, export)
