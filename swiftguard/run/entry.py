"""A training command from its start to its exit code: the controller is put together, run, and its verdict told."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from pathlib import Path

from swiftguard.core import EXIT_HUNG, EXIT_NO_FIT, EXIT_OWN_ERROR, DataLoss, Job, Policy, Status, UserError, Verdict
from swiftguard.frameworks import TrainingCommand, overrides
from swiftguard.report import closing, wording
from swiftguard.report.console import Console
from swiftguard.report.narration import Narrator
from swiftguard.run import question
from swiftguard.run.caps import record_caps
from swiftguard.run.consent import Consent
from swiftguard.run.controller import Controller
from swiftguard.run.executor import ProcessExecutor
from swiftguard.run.journal import RunJournal
from swiftguard.run.launch import Supervision
from swiftguard.run.progress import ProgressKeeper
from swiftguard.run.recipes import RecipeKeeper
from swiftguard.run.request import Request, Result, TimedOut
from swiftguard.run.team import Disagreement, Team
from swiftguard.runtime.shared.losses import accepting_percent
from swiftguard.store.fingerprint import keys_of
from swiftguard.store.runs import End, StateFolder
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Capture, Interrupted, Machine, Signals

_ANSWER_SECONDS = 60


def run_training(
    training: TrainingCommand,
    job: Job,
    request: Request,
    environ: Mapping[str, str],
    machine: Machine,
    signals: Signals,
    console: Console,
) -> Result:
    def run(job: Job, request: Request, team: Team) -> Result:
        def ask(loss: DataLoss) -> bool:
            """Not on several nodes, where one user's answer would have to hold for all."""
            may_ask = request.typed.is_at_a_terminal and team.size == 1
            return may_ask and question.ask(f"train, although {wording.lost(loss)}?", _ANSWER_SECONDS, console, signals)

        policy, secrets = request.policy, Secrets(job.command, environ)
        hardware = machine.describe(job.env.get("CUDA_VISIBLE_DEVICES"), on_cpu=job.on_cpu)
        state = StateFolder(Path(request.state_dir).absolute())
        if request.placement is None:  # a night's folder is for its driver and its readers too
            state.make_private()
        keys = _keys(job, policy, hardware, state, team)
        key = keys[0]
        journal = RunJournal.open(state, keys, job, policy, hardware, secrets, console, team, resumes=request.resumes)
        if journal.has_finished:
            journal.close(None)
            return Result(0, folder=str(journal.folder.path))
        narrator = Narrator(console, job, policy, request.verbose)
        deadline = time.monotonic() + (request.timeout or inf)
        progress = ProgressKeeper(journal.folder.path)
        shared = Supervision(environ, signals, secrets, journal.folder, deadline, narrator, team, progress)
        executor = ProcessExecutor(machine, policy.memory_limit, shared)
        recipes = RecipeKeeper(
            request, training, job, journal, state, key, lambda: executor.monitor(job).limit, team, console
        )
        controller = Controller(training, job, policy, journal, recipes, executor, narrator, Consent(policy, ask), team)
        result: Result | None = None
        try:
            verdict = controller.run()
            output = executor.last and executor.last.process.output
            if verdict.status is Status.FAILED and isinstance(output, Capture) and not request.keeps_output:
                output.replay()
                narrator.ended(output.ends_a_line, ())
            result = _conclude(controller, verdict, request)
        except Interrupted as interrupted:
            result = Result(interrupted.exit_code, folder=str(journal.folder.path))
        except (TimedOut, Disagreement):
            result = Result(EXIT_OWN_ERROR)
            raise
        except UserError as error:  # after a full disk it can go on, but not with a command that cannot be run
            result = None if error.exit_code == EXIT_OWN_ERROR else Result(error.exit_code)
            raise
        finally:
            progress.close()
            record_caps(controller, request.lowered)
            journal.close(_end(controller, result))
        return result

    if job.meeting is None or job.unsearchable:
        return run(job, request, Team())
    from swiftguard.run.meeting import run_together

    return run_together(training, job, request, environ, signals, console, run)


def _keys(job: Job, policy: Policy, hardware: object, state: StateFolder, team: Team) -> tuple[str, ...]:
    """The line that accepts a loss has the key of the run that printed it, so it finds that recipe and journal."""
    default = Policy().max_data_loss
    if policy.max_data_loss > default:
        asking = keys_of(job, replace(policy, max_data_loss=default), hardware, state.path, team.name)
        recalled = state.recall(asking[0])
        if recalled and accepting_percent(recalled[0].loss) / 100 == policy.max_data_loss:
            return asking
    return keys_of(job, policy, hardware, state.path, team.name)


def _conclude(controller: Controller, verdict: Verdict, request: Request) -> Result:
    resolved, recipes, journal = controller.resolved, controller.recipes, controller.journal
    job, original, folder, console = resolved.job, resolved.original, journal.folder.path, controller.narrator.console
    is_finished = verdict.status is Status.FINISHED
    found = controller.checkpoints.final() if is_finished else controller.checkpoints.furthest()
    checkpoint = found.path if found else None
    if verdict.status is Status.FAILED:
        closing.failed(console, job, verdict, found.step if found and controller.retry else None)
        code = journal.outcomes[-1].exit_code  # None: a rehearsal reported its OOM, and was ended
        return Result(EXIT_NO_FIT if code is None else code or EXIT_HUNG, verdict, str(folder))
    if verdict.status in (Status.NO_FIT, Status.OUT_OF_TRIALS):
        closing.no_fit(console, job, controller.policy, verdict, original, controller.training.loaded_size())
        closing.where_things_are(console, recipes.destination if recipes.keeps_an_earlier_one else None, folder)
        return Result(EXIT_NO_FIT, verdict, str(folder))
    assert verdict.settings is not None
    path = str(recipes.path) if recipes.document else None
    if verdict.status is Status.NOT_ACCEPTED:
        closing.not_accepted(console, verdict.loss, path, request.typed.line, request.typed.omitted_secrets)
        return Result(EXIT_NO_FIT, verdict, str(folder), recipes.document)
    closing.found(console, job, verdict, original, checkpoint)
    typed = journal.secrets.strip(job.command)[0]
    code = EXIT_NO_FIT if verdict.status is Status.CANNOT_RESUME else 0
    try:
        command, omitted = journal.secrets.strip(recipes.command(verdict, resolved))
        if not all(map(os.path.exists, command.files)):
            raise UserError("its side files could not be written")
        overrides.check_reachable(command)
    except UserError as error:
        console.warn(f"no command is given to repeat it with, since {error}")
        return Result(code, verdict, str(folder), recipes.document)
    closing.lines_to_edit(console, typed, command, recipes.edits_to_the_file(verdict, resolved))
    closing.how_to_repeat(console, command if verdict.settings != original else None, omitted, path)
    closing.left_out_resume(console, controller.training.goes_on_from)
    return Result(code, verdict, str(folder), recipes.document, wording.edits(typed, command))


def _end(controller: Controller, result: Result | None) -> End | None:
    """Names the newest checkpoint of a run that has not finished. With None, the same command goes on from it.

    A resumed launch that fails, but not for memory, gets a second chance when the command is typed again.
    """
    status = result.verdict.status if result and result.verdict else None
    if result and status is Status.FINISHED:
        product = controller.checkpoints.product()
        return End(result.exit_code, product=str(product) if product else None)
    newest = controller.checkpoints.furthest_here()
    can_resume = status not in (Status.CANNOT_RESUME, Status.NOT_ACCEPTED) and not controller.job.is_a_lone_part
    closing.how_to_go_on(controller.narrator.console, newest.path if newest else None, can_resume=can_resume)
    if result is None or (status is Status.NOT_ACCEPTED and newest):
        return None  # the line that accepts the loss goes on from there
    retry = controller.retry if newest and status is Status.FAILED else None
    return End(result.exit_code, str(newest.path) if newest else None, retry)
