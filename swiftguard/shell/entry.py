"""Deciding what a command is: training, a shell script, or neither."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from swiftguard import frameworks
from swiftguard.core import Command, Job, Policy, UserError
from swiftguard.report.console import Console
from swiftguard.run import hooks
from swiftguard.run.request import Request, Result
from swiftguard.runtime.shared import cgroups
from swiftguard.shell.passing import run_once
from swiftguard.side_files.plans import adopting
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Interrupted, Machine, Signals, check_runnable

_OFFLOAD_FULL = 8  # times the 16-bit weights: their 32-bit copy, gradients and two moments


def guard(command: Command, request: Request, console: Console, environ: Mapping[str, str] | None = None) -> Result:
    """Search, and train unless the policy says otherwise. Bad input raises UserError, and a timeout TimedOut."""
    environ = hooks.own_environment() if environ is None else environ
    command = adopting(command, environ)
    machine = Machine({**environ, **command.env})
    console.hide = Secrets(command, environ).hide
    left_out: tuple[str, ...] = ()
    if request.placement is not None:
        from swiftguard.run.placement import placed

        command, environ, left_out = placed(command, environ, request.placement)
    check_runnable(command, environ)
    training = frameworks.read(command, environ, machine.gpu_count)
    with Signals() as signals:
        if training is None and frameworks.is_shell_script(command.argv, command.cwd, {**environ, **command.env}):
            from swiftguard.shell.scripts import Script

            return Script(command, request, environ, signals, console).run()
        if training is None:
            _introduce_the_unknown(command, request.policy, environ, machine, console)
            if request.resumes:
                console.warn("--resume has no effect on a command that swiftguard does not know")
            if result := run_once(command, request.policy, environ, machine, signals, console):
                return result
            training = frameworks.read_as_a_script(command, environ, machine.gpu_count)
            request = replace(request, resumes=False)
        from swiftguard.run.entry import run_training  # a command that does not train never waits for it

        if signals.stop is not None:
            return Result(128 + signals.stop)
        machine = Machine(training.job.env)
        job = _on_this_machine(training.job, machine)
        _introduce(job, request.policy, machine, console)
        return replace(run_training(training, job, request, environ, machine, signals, console), left_out=left_out)


def explain(command: Command, policy: Policy, console: Console, *, run_script: bool = False) -> dict[str, Any]:
    from swiftguard.report import explanation
    from swiftguard.runtime.shared.codec import encode

    environ, machine = hooks.own_environment(), Machine()
    training = frameworks.read(command, environ, machine.gpu_count)
    if training is None and frameworks.is_shell_script(command.argv, command.cwd, {**environ, **command.env}):
        from swiftguard.shell.scripts import Script

        if not run_script:
            raise UserError(
                "a shell script has to run, up to its training command, to be explained. Allow that with --run-script."
            )
        check_runnable(command, environ)
        with Signals() as signals:
            return Script(command, Request(policy), environ, signals, console).explain()
    machine = Machine(training.job.env) if training else machine
    found = explanation.explain(_on_this_machine(training.job, machine) if training else None, policy)
    return dict(encode(found, Secrets(command, environ).hide))


def size(command: Command, console: Console) -> dict[str, Any]:
    from swiftguard.size.entry import measure

    environ = hooks.own_environment()
    command = adopting(command, environ)
    console.hide = Secrets(command, environ).hide
    check_runnable(command, environ)
    is_training = frameworks.read(command, environ, None, versions={}) is not None
    with Signals() as signals:
        try:
            if not is_training and frameworks.is_shell_script(command.argv, command.cwd, {**environ, **command.env}):
                from swiftguard.shell.scripts import Script

                return Script(command, Request(), environ, signals, console).size()
            return measure(command, environ, signals, console)
        except (Interrupted, UserError):
            if signals.stop is None:
                raise
            raise UserError("it was stopped before it was sized.", 128 + signals.stop) from None


def _on_this_machine(job: Job, machine: Machine) -> Job:
    on_cpu = job.on_cpu or not machine.has_accelerator(job.env.get("CUDA_VISIBLE_DEVICES"))
    job = replace(job, on_cpu=on_cpu, on_cuda=not on_cpu and machine.has_nvidia_cards)
    needed = (job.weights_size or 0) * (_OFFLOAD_FULL if job.trains_all_weights else 1)
    if job.offload_stages and not job.settings.offload and needed > cgroups.free_memory():
        return replace(job, offload_stages=(), fixed={**job.fixed, "offload": "the host has too little free memory"})
    return job


def check_searchable(command: Command, job: Job | None) -> None:
    """`job` is None for a command that is not known to train."""
    if job is None:
        raise UserError(
            f"{command.argv[0]} is not a training command that swiftguard knows, so there is nothing to search."
        )
    if job.unsearchable:
        raise UserError(
            f"this command cannot be searched: {job.unsearchable}. Run it with `swiftguard run` for a diagnosis."
        )


def _introduce(job: Job, policy: Policy, machine: Machine, console: Console) -> None:
    if not policy.train:
        check_searchable(job.command, job)
    _say_what_is_watched(machine, console)
    for warning in job.warnings:
        console.warn(warning)
    if job.unsearchable:
        console.say(f"it runs once as typed: {job.unsearchable}")
    elif "batch_size" in job.fixed and job.settings.batch_size > 1:
        console.say(f"batch_size is left alone: {job.fixed['batch_size']}")


def _introduce_the_unknown(
    command: Command, policy: Policy, environ: Mapping[str, str], machine: Machine, console: Console
) -> None:
    if not policy.train:
        check_searchable(command, None)
    _say_what_is_watched(machine, console)
    if frameworks.starts_a_python_program(command, environ):
        unless = ", unless it is a Trainer's" if frameworks.runs_python_code(command, environ) else ""
        console.say(
            "this command is not guarded: it is not a training command that swiftguard knows, so it runs once "
            f"as typed, and a lack of memory is only diagnosed{unless}",
            "yellow",
        )


def _say_what_is_watched(machine: Machine, console: Console) -> None:
    if not machine.has_nvml:
        console.say("NVML is not available, so host memory is watched")
