"""A command that swiftguard does not know: it runs as typed, and a lack of memory is diagnosed."""

from __future__ import annotations

from collections.abc import Mapping

from swiftguard import frameworks
from swiftguard.core import EXIT_HUNG, Command, Failure, Kind, Policy
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.run import hooks
from swiftguard.run.channel import Channel
from swiftguard.run.request import Result
from swiftguard.runtime.shared.protocol import Hooks, Resolved
from swiftguard.supervise import Launch, Machine, PassThrough, Signals
from swiftguard.supervise.scratch import temporary_folder


def run_once(
    command: Command, policy: Policy, environ: Mapping[str, str], machine: Machine, signals: Signals, console: Console
) -> Result | None:
    """None: it turned out to build a Trainer, which ran out of memory, so it is to be searched after all."""
    selection = {**environ, **command.env}.get("CUDA_VISIBLE_DEVICES")
    on_cpu = not machine.has_accelerator(selection)
    monitor = machine.monitor(selection, policy.memory_limit, on_cpu=on_cpu, ranks=1, is_trial=False)
    with temporary_folder() as folder:
        channel = Channel(folder / "channel") if frameworks.runs_python_code(command, environ) else None
        wanted = Hooks(channel=str(channel.folder) if channel else None)
        wanted = hooks.with_gpu_limit(wanted, None if on_cpu else policy.memory_limit, folder)
        launch = hooks.hooked_launch(command, environ, wanted, PassThrough(), monitor, signals)
        try:
            launch.wait()
        finally:
            launch.kill()
        has_trained = channel is not None and _has_one_training(channel)
    if signals.stop is None and has_trained and _ran_out(launch.failure(), on_cpu=on_cpu):
        tell_diagnosis(launch, console, "It builds a Trainer after all, so it is started again, and guarded.")
        return None
    if signals.stop is None:
        tell_diagnosis(launch, console, "swiftguard does not know this command, so it was not searched.")
    return Result(launch.tree.exit_code or (EXIT_HUNG if launch.failure() else 0))


def _has_one_training(channel: Channel) -> bool:
    """Starting again would repeat any that had finished."""
    channel.listen()
    return len(channel.first_ranks(Resolved)) == 1


def _ran_out(failure: Failure | None, *, on_cpu: bool) -> bool:
    if failure is None or failure.held_by_others or failure.killed:
        return False
    return failure.kind is (Kind.HOST_OOM if on_cpu else Kind.GPU_OOM)


def tell_diagnosis(launch: Launch, console: Console, remark: str) -> None:
    failure = launch.failure()
    if failure is not None and failure.kind is not Kind.OTHER_ERROR:
        if not launch.output.ends_a_line:
            console.end_line()
        console.say(f"{wording.failure(failure)}. {failure.advice} {remark}".rstrip(), "red")
