"""Deciding what a command is: training, a shell script, or neither."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from swiftguard import frameworks
from swiftguard.core import Command, Job, Kind, Policy, UserError
from swiftguard.guard import hooks
from swiftguard.guard.request import Request, Result
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.supervise import Launch, Machine, PassThrough, Signals, check_runnable

_OFFLOAD_FULL = 8  # times the 16-bit weights: their 32-bit copy, gradients and two moments


def guard(command: Command, request: Request, console: Console, environ: Mapping[str, str] | None = None) -> Result:
    """Search, and train unless the policy says otherwise. Bad input raises UserError, and a timeout TimedOut."""
    environ = hooks.own_environment() if environ is None else environ
    machine = Machine()
    check_runnable(command, environ)
    reading = frameworks.read(command, environ, machine.gpu_count)
    with Signals() as signals:
        if reading is not None:
            from swiftguard.guard.loop import Guard  # a command that is only passed through does not wait for these

            job = _on_this_machine(reading.job, machine)
            _introduce(job, request.policy, machine, console)
            return Guard(reading, job, request, environ, machine, signals, console).run()
        if frameworks.is_shell_script(command.argv, command.cwd, {**environ, **command.env}):
            from swiftguard.guard.scripts import Script

            return Script(command, request, environ, signals, console).run()
        if not request.policy.train:
            raise UserError(
                f"{command.argv[0]} is not a training command that swiftguard knows, so there is nothing to search."
            )
        return _run_once(command, request.policy, environ, machine, signals, console)


def explain(command: Command, policy: Policy, console: Console, *, run_script: bool = False) -> dict[str, Any]:
    from swiftguard.report import explanation
    from swiftguard.store.codec import encode
    from swiftguard.store.secrets import Secrets

    environ, machine = hooks.own_environment(), Machine()
    reading = frameworks.read(command, environ, machine.gpu_count)
    if reading is None and frameworks.is_shell_script(command.argv, command.cwd, {**environ, **command.env}):
        from swiftguard.guard.scripts import Script

        if not run_script:
            raise UserError(
                "a shell script has to run, up to its training command, to be explained. Allow that with --run-script."
            )
        check_runnable(command, environ)
        with Signals() as signals:
            return Script(command, Request(policy), environ, signals, console).explain()
    found = explanation.explain(reading and _on_this_machine(reading.job, machine), policy)
    return dict(encode(found, Secrets(command, environ).hide))


def _on_this_machine(job: Job, machine: Machine) -> Job:
    job = replace(job, on_cpu=job.on_cpu or not machine.has_accelerator(job.env.get("CUDA_VISIBLE_DEVICES")))
    needed = (job.weights_size or 0) * (_OFFLOAD_FULL if job.trains_all_weights else 1)
    if job.offload_stages and not job.settings.offload and needed > machine.free_host_memory():
        return replace(job, offload_stages=(), fixed={**job.fixed, "offload": "the host has too little free memory"})
    return job


def _introduce(job: Job, policy: Policy, machine: Machine, console: Console) -> None:
    if job.unsearchable and not policy.train:
        raise UserError(
            f"this command cannot be searched: {job.unsearchable}. Run it with `swiftguard run` for a diagnosis."
        )
    if not machine.has_nvml:
        console.say("NVML is not available, so host memory is watched")
    for warning in job.warnings:
        console.warn(warning)
    if job.unsearchable:
        console.say(f"it runs once as typed: {job.unsearchable}")
    elif "batch_size" in job.fixed and job.settings.batch_size > 1:
        console.say(f"batch_size is left alone: {job.fixed['batch_size']}")


def _run_once(
    command: Command, policy: Policy, environ: Mapping[str, str], machine: Machine, signals: Signals, console: Console
) -> Result:
    selection = {**environ, **command.env}.get("CUDA_VISIBLE_DEVICES")
    on_cpu = not machine.has_accelerator(selection)
    monitor = machine.monitor(selection, policy.memory_limit, on_cpu=on_cpu, ranks=1, is_trial=False)
    if not machine.has_nvml:
        console.say("NVML is not available, so host memory is watched")
    with tempfile.TemporaryDirectory(prefix="swiftguard-") as folder:
        marker = Path(folder, "capped")
        limit = hooks.gpu_limit(None if on_cpu else policy.memory_limit, marker)
        hooked = hooks.with_hooks(command, environ, limit and {**limit, "gpus": monitor.for_probe()})
        launch = Launch(hooked, environ, PassThrough(), monitor, signals)
        launch.enforces_limit = lambda: not marker.exists()
        try:
            launch.wait()
        finally:
            launch.kill()
    if signals.stop is None:
        tell_diagnosis(launch, console, "swiftguard does not know this command, so it was not searched.")
    return Result(launch.tree.exit_code or 0)


def tell_diagnosis(launch: Launch, console: Console, remark: str) -> None:
    failure = launch.failure()
    if failure is not None and failure.kind is not Kind.OTHER_ERROR:
        if not launch.output.ends_a_line:
            console.end_line()
        console.say(f"{wording.failure(failure)}. {failure.advice} {remark}", "red")
