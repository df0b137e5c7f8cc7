"""The planner's trials on all ranks at once, and getting over the OOM of one."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from .. import ranks
from ..plan.planner import CheckParts, Planner
from ..plan.readings import merged, merged_survey
from ..plan.rehearsal import Rehearsal
from ..redo import oom
from ..redo.together import Together
from ..shared.protocol import Failed, Fault, GpuLimit, Message, Survey
from ..shared.search import Finding, Mode, Reading, Search, Trial, Trying

# Given an error and the stage of the step, it returns only if the trainer has been put back as it was.
Recover = Callable[[Exception, str], Failed]


class _Abandoned(Exception):
    """A trial has failed on some rank, and not for want of memory."""


class Trials:
    def __init__(
        self,
        trainer: Any,
        rehearsal: Rehearsal,
        tell: Callable[[Message], None],
        cap: GpuLimit | None,
        recover: Recover,
        together: Together | None,
    ) -> None:
        """Ranks that cannot run a trial each on its own survive its OOM `together`."""
        self._together = together
        self._trainer = trainer
        self._rehearsal = rehearsal
        self._tell = tell
        self._cap = cap
        self._recover = recover

    def answer(self, search: Search, survey: Survey, check: CheckParts) -> Finding | Failed:
        self._limit = self._rehearsal.limit = search.limit
        try:
            searches, surveys, limits = zip(*ranks.from_all((search, survey, min(self._rehearsal.limits()))))
            self._survey = merged_survey(surveys)
            return Planner(searches[0], self._survey, min(limits), self._run, check).answer()
        except _Abandoned as abandoned:
            failed: Failed = abandoned.args[0]
            return failed
        except Exception as error:
            return self._recover(error, "")

    def _run(self, trial: Trial, otherwise: Finding | None) -> Reading:
        self._tell(Trying(trial, otherwise))
        ranks.from_all(None)  # so every node knows the trial in which one of them runs out
        answers, are_ooms = zip(*ranks.from_all(self._attempt(trial)))
        failures = [(own, is_oom) for own, is_oom in zip(answers, are_ooms) if isinstance(own, Failed)]
        if errors := [failed for failed, is_oom in failures if not is_oom]:
            if trial.mode is not Mode.FAST:
                raise _Abandoned(errors[0])
            self._tell(Fault("plan for speed", errors[0].traceback))
            return Reading(trial, errors[0].stage or "forward")
        if failures:
            reading = Reading(trial, failures[0][0].stage, failures[0][0].traceback)
        else:
            reading = self._within_the_cap(merged(trial, answers))
        self._tell(reading)
        return reading

    def _attempt(self, trial: Trial) -> tuple[Any, bool]:
        """This rank's answer or failure, and whether that is an OOM."""
        device = self._trainer.args.device
        is_alone = self._survey.survives_oom and not self._together

        def run() -> Any:
            alone = ranks.on_its_own(self._trainer) if is_alone else contextlib.nullcontext()
            with alone, oom.on_the_host_too(device, self._limit):
                return self._rehearsal.run(trial)

        try:
            return self._together.attempt(run, any_error=trial.mode is Mode.FAST) if self._together else run(), False
        except Exception as error:
            is_oom = oom.is_oom(error, device)
            failed = self._recover(error, self._rehearsal.runner.stage)
            return None if isinstance(error, oom.Elsewhere) else failed, is_oom

    def _within_the_cap(self, reading: Reading) -> Reading:
        """That of --memory-limit holds only torch's allocator, and is lowered after more was taken outside it."""
        trial = reading.trial
        if not self._cap or (reading.peak or 0) + reading.excess <= self._cap.size or trial.mode is Mode.SIZING:
            return reading
        return Reading(trial, "forward" if trial.work and trial.work.batches else "eval", limit=reading.limit)
