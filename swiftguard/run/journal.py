"""What one guarded command has done so far, kept in step with its journal."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone

from swiftguard.core import Job, Mode, Outcome, Policy, Status, UserError, Verdict
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.run.team import Team
from swiftguard.runtime.shared.codec import encode
from swiftguard.store.fingerprint import identity_of
from swiftguard.store.journal import Journal, Record
from swiftguard.store.runs import End, RealLaunch, RunFolder, StateFolder, end_of, run_of
from swiftguard.store.secrets import Secrets
from swiftguard.supervise.scratch import remove_abandoned_folders


class RunJournal:
    def __init__(self, journal: Journal, secrets: Secrets, *, resumes: bool = False) -> None:
        # A verdict with no recipe ended the run, and holds no longer now that the run goes on.
        records = [record for record in journal.records if record["record"] != "verdict" or record.get("recipe")]
        run, end = run_of(journal.path.parent, records), end_of(records)
        self._retry = end and end.retry
        if resumes and end and run.real_launches:
            self._retry = run.real_launches[-1].launch
        self.has_finished = resumes and _has_finished(journal)
        self.folder = RunFolder(run.folder)
        self.hardware = run.hardware
        self.outcomes = run.outcomes
        self.real_launches = run.real_launches
        self.verdict = run.verdict
        self.recipe = run.recipe  # as written before swiftguard died
        self.folder.tidy()  # data that was tokenised on an earlier day may be stale
        self._journal = journal
        self.secrets = secrets

    @classmethod
    def open(
        cls,
        state: StateFolder,
        keys: Sequence[str],
        job: Job,
        policy: Policy,
        hardware: list[Record],
        secrets: Secrets,
        console: Console,
        team: Team,
        *,
        resumes: bool = False,
    ) -> RunJournal:
        """The one left unfinished under any of these keys, else a new one under the first.

        `resumes`: any of the same training that has something to go on from, however it has ended.
        """
        state.tidy()
        remove_abandoned_folders()
        kind = "o" if job.is_a_lone_part else "r" if policy.train else "s"
        keys = [key + kind for key in keys]
        identity = identity_of(job, state.path, team.name) + kind
        journal = _to_resume(state, identity, team) if resumes and not job.is_a_lone_part else None
        if journal is None and not job.is_a_lone_part:
            journal = _unfinished(state, keys, console)
        if not team.all_have(_progress(journal)):
            console.warn("this command starts anew, since the nodes' journals of its last run differ")
            if journal:
                journal.close()
            journal = None
        if journal and resumes and _has_finished(journal):
            console.say(
                "this command has finished already, so nothing is run. Without --resume, it trains anew", "green"
            )
        elif journal:
            torn = " Its last line was torn, and is passed over." * journal.was_torn
            console.say(f"going on from the unfinished journal {wording.short_path(journal.path)}.{torn}")
        else:
            if resumes:
                console.say(f"there is nothing to resume, so it starts afresh: {_why_afresh(job)}")
            journal = state.new_journal(keys[0])
            command = replace(secrets.strip(job.command)[0], files={})
            stored = encode(job, secrets.hide) | {"command": encode(command)}
            date = datetime.now(timezone.utc).isoformat(timespec="seconds")
            journal.append("start", job=stored, policy=encode(policy), hardware=hardware, date=date, identity=identity)
        return cls(journal, secrets, resumes=resumes)

    @property
    def next_launch(self) -> int:
        launches = (*(outcome.launch for outcome in self.outcomes), *(real.launch for real in self.real_launches))
        return 1 + max(launches, default=0)

    @property
    def cut_short(self) -> RealLaunch | None:
        """The real run that was going on when swiftguard died, or that is to be tried again."""
        last = self.real_launches[-1] if self.real_launches else None
        if last is None or last.launch == self._retry:
            return last
        ends = (o for o in self.outcomes if last.rehearses or not (o.trial.work or o.trial.mode is Mode.RESCUE))
        return last if all(outcome.launch < last.launch for outcome in ends) else None

    def add_real_launch(self, launch: RealLaunch) -> None:
        """It replaces an earlier entry for the same launch."""
        self.real_launches = [*(real for real in self.real_launches if real.launch != launch.launch), launch]
        self._journal.append("real", launch=encode(launch))

    def add_outcome(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self._journal.append("outcome", outcome=encode(outcome, self.secrets.hide))

    def add_verdict(self, verdict: Verdict, recipe: Record | None = None) -> None:
        self.verdict = verdict
        self._journal.append("verdict", verdict=encode(verdict, self.secrets.hide), recipe=recipe)

    def close(self, end: End | None) -> None:
        """With no end the run stays unfinished, and the same command goes on from it."""
        if end is not None:
            with contextlib.suppress(UserError):
                self._journal.append("end", **encode(end))
        self.folder.tidy()
        self._journal.close()


def _progress(journal: Journal | None) -> object:
    """What every node's journal of a run has in common."""
    if journal is None:
        return None
    run = run_of(journal.path.parent, journal.records)
    outcomes = [(o.launch, o.trial.settings, o.passed) for o in run.outcomes if o.trial.mode is not Mode.RESCUE]
    return outcomes, [(real.launch, real.settings, real.rehearses) for real in run.real_launches]


def _has_finished(journal: Journal) -> bool:
    verdict = run_of(journal.path.parent, journal.records).verdict
    return verdict is not None and verdict.status is Status.FINISHED


def _to_resume(state: StateFolder, identity: str, team: Team) -> Journal | None:
    """Runs that got nowhere are passed over. One that has finished is the last word, while its output is there."""
    for journal in state.of_the_training(identity):
        if journal is None and team.size == 1:
            raise UserError("this command is still running, or still saving. Resume it once that has ended.")
        if journal is None:  # another node's
            continue
        end, has_finished = end_of(journal.records), _has_finished(journal)
        if end is None or end.checkpoint or (has_finished and os.path.exists(end.product or os.curdir)):
            return journal
        journal.close()
        if has_finished:
            break
    return None


def _why_afresh(job: Job) -> str:
    if job.is_a_lone_part:
        return "the job's other parts are out of reach"
    return "no earlier run of this command, with the same files and ranks, has left a checkpoint"


def _unfinished(state: StateFolder, keys: Sequence[str], console: Console) -> Journal | None:
    journal = state.latest(keys)
    if journal is None or (end := end_of(journal.records)) is None or end.retry:
        return journal
    journal.close()
    if end.checkpoint and os.path.isdir(end.checkpoint):
        console.warn(
            f"this command starts anew, since its last run has ended, with exit code {end.exit_code}. To go on "
            f"from that run instead, type swiftguard --resume, or add --resume_from_checkpoint "
            f"{wording.short_path(end.checkpoint)}"
        )
    return None
