"""`nightly --check`: what a night would refuse, found with no Ray, no launch and nothing written."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping

from swiftguard import frameworks
from swiftguard.cluster.plan import Pair, Plan
from swiftguard.core import EXIT_OWN_ERROR, Command, Meeting, UserError
from swiftguard.report import results, wording
from swiftguard.report.console import Console
from swiftguard.run.hooks import own_environment
from swiftguard.run.placement import DEVICES, placed
from swiftguard.run.request import Placement
from swiftguard.shell.entry import check_searchable
from swiftguard.store.files import check_writable
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import check_runnable

_ANY_PORT = 29_500  # it is only written into a command that is thrown away


def check_plan(plan: Plan, console: Console) -> int:
    check_writable(plan.output / results.FILE_NAME)
    results.last_results(plan.output)
    environ = own_environment()
    absent: dict[str, str] = {}
    failures = 0
    for pair in plan.chosen:
        console.hide = Secrets(pair.job.command, environ).hide
        try:
            if why := _why_absent(pair.job.command, environ):
                absent[pair.job.name] = console.hide(why)
            _read(pair, environ, is_here=not why)
        except UserError as error:
            failures += 1
            console.say(f"{pair.job.name} on {pair.target.name}: {error}", "red")
    for job, why in absent.items():
        console.warn(f"{job} cannot run on this machine, though a node may differ: {why}")
    searches = "1 search" if len(plan.chosen) == 1 else f"{len(plan.chosen):,} searches"
    if failures:
        console.say(f"{failures:,} of {searches} would end in an error", "red")
        return 1
    if required := sum(pair.must_fit for pair in plan.chosen):
        searches += f", of which {required:,} must fit"
    console.say(f"the plan is valid: {searches}. Results go to {wording.short_path(plan.output)}", "green")
    return 0


def _why_absent(command: Command, environ: Mapping[str, str]) -> str | None:
    """Its program may be installed on the nodes alone, but its folder is shared."""
    try:
        check_runnable(command, environ)
    except UserError as error:
        if error.exit_code == EXIT_OWN_ERROR:
            raise
        return str(error)
    return None


def _read(pair: Pair, environ: Mapping[str, str], *, is_here: bool) -> None:
    """The command and its configs, on the target, as its search would."""
    target = pair.target
    meeting = Meeting("127.0.0.1", _ANY_PORT, target.nodes, 0, max(target.gpus, 1)) if target.nodes > 1 else None
    devices = ",".join(map(str, range(target.gpus)))
    with tempfile.TemporaryDirectory() as folder:
        placement = Placement(devices, target.gpus, pair.job.effective_batch, folder, meeting)
        command, environ, _ = placed(pair.job.command, {**environ, DEVICES: devices}, placement)
        if training := frameworks.read(command, environ, target.gpus):
            check_searchable(command, training.job)
        elif is_here and not frameworks.is_shell_script(command.argv, command.cwd, {**environ, **command.env}):
            check_searchable(command, None)
