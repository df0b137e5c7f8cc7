"""`nightly --check`: what a night would refuse, found with no Ray, no launch and nothing written."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping

from swiftguard.cluster.plan import Pair, Plan
from swiftguard.core import EXIT_OWN_ERROR, Meeting, UserError
from swiftguard.report import results, wording
from swiftguard.report.console import Console
from swiftguard.run.hooks import own_environment
from swiftguard.run.placement import placed
from swiftguard.run.request import Placement
from swiftguard.store.files import check_writable
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import check_runnable

_ANY_PORT = 29_500  # it is only written into a command that is thrown away


def check_plan(plan: Plan, console: Console) -> int:
    check_writable(plan.output / results.FILE_NAME)
    results.last_results(plan.output)
    environ = own_environment()
    warnings: dict[str, None] = {}
    failures = 0
    for pair in plan.chosen:
        hide = Secrets(pair.job.command, environ).hide
        try:
            _place(pair, environ)
            check_runnable(pair.job.command, environ)
        except UserError as error:
            if error.exit_code == EXIT_OWN_ERROR:
                failures += 1
                console.say(hide(f"{pair.job.name} on {pair.target.name}: {error}"), "red")
            else:
                warnings[hide(f"{pair.job.name} cannot run on this machine, though a node may differ: {error}")] = None
    for warning in warnings:
        console.warn(warning)
    searches = f"{len(plan.chosen):,} search{'es' * (len(plan.chosen) != 1)}"
    if failures:
        console.say(f"{failures:,} of {searches} would end in an error", "red")
        return 1
    required = sum(pair.must_fit for pair in plan.chosen)
    must_fit = f", of which {required:,} must fit" * bool(required)
    console.say(f"the plan is valid: {searches}{must_fit}. Results go to {wording.short_path(plan.output)}", "green")
    return 0


def _place(pair: Pair, environ: Mapping[str, str]) -> None:
    """As its search would, which reads the command and its configs."""
    target = pair.target
    meeting = Meeting("127.0.0.1", _ANY_PORT, target.nodes, 0, max(target.gpus, 1)) if target.nodes > 1 else None
    devices = ",".join(map(str, range(target.gpus)))
    with tempfile.TemporaryDirectory() as folder:
        placement = Placement(devices, target.gpus, pair.job.effective_batch, folder, meeting)
        placed(pair.job.command, {**environ, "CUDA_VISIBLE_DEVICES": devices}, placement)
