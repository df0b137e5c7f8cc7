"""A command that swiftguard does not know: it runs once as typed, and a lack of memory is diagnosed."""

from __future__ import annotations

from collections.abc import Mapping

from swiftguard.core import EXIT_HUNG, Command, Kind, Policy
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.run import hooks
from swiftguard.run.request import Result
from swiftguard.runtime.protocol import Hooks
from swiftguard.supervise import Launch, Machine, PassThrough, Signals
from swiftguard.supervise.scratch import temporary_folder


def run_once(
    command: Command, policy: Policy, environ: Mapping[str, str], machine: Machine, signals: Signals, console: Console
) -> Result:
    selection = {**environ, **command.env}.get("CUDA_VISIBLE_DEVICES")
    on_cpu = not machine.has_accelerator(selection)
    monitor = machine.monitor(selection, policy.memory_limit, on_cpu=on_cpu, ranks=1, is_trial=False)
    with temporary_folder() as folder:
        wanted = hooks.with_gpu_limit(Hooks(), None if on_cpu else policy.memory_limit, folder)
        launch = hooks.hooked_launch(command, environ, wanted, PassThrough(), monitor, signals)
        try:
            launch.wait()
        finally:
            launch.kill()
    if signals.stop is None:
        tell_diagnosis(launch, console, "swiftguard does not know this command, so it was not searched.")
    return Result(launch.tree.exit_code or (EXIT_HUNG if launch.failure() else 0))


def tell_diagnosis(launch: Launch, console: Console, remark: str) -> None:
    failure = launch.failure()
    if failure is not None and failure.kind is not Kind.OTHER_ERROR:
        if not launch.output.ends_a_line:
            console.end_line()
        console.say(f"{wording.failure(failure)}. {failure.advice} {remark}".rstrip(), "red")
