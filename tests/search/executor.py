"""The real controller, with a simulated world in place of processes, and a journal that stays in memory."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from swiftguard.core import Failure, Kind, Mode, Outcome, Phase, Status, Trial, Verdict
from swiftguard.frameworks import CheckpointLayout
from swiftguard.report.narration import Narrator
from swiftguard.run.consent import Consent
from swiftguard.run.controller import Controller
from swiftguard.run.spec import LaunchSpec, Purpose
from swiftguard.runtime.plan.planner import Planner
from swiftguard.runtime.shared.codec import decode, encode
from swiftguard.runtime.shared.knobs import KNOBS
from swiftguard.runtime.shared.search import Reading
from swiftguard.runtime.shared.search import Search as Request
from swiftguard.store.runs import RunFolder


class Ended(Exception):
    pass


def reading_of(outcome):
    phase = outcome.failure and outcome.failure.phase.value
    found = outcome.limit, outcome.peak, outcome.excess, outcome.measures, outcome.step_peak, outcome.parts
    return Reading(outcome.trial, phase, "", *found)


@dataclass
class SimulatedLaunch:
    spec: LaunchSpec
    world: object
    outcomes: list
    can_train: bool = False

    def survey(self, listener):
        spec, is_real = self.spec, self.spec.purpose is Purpose.TRAIN
        outcome = self.world.survey(spec.settings, spec.number)
        self._survey = outcome.survey
        self.can_train = is_real and outcome.passed
        if is_real and not self.world.has_probe:
            self.spec = replace(spec, trial=Trial(Mode.REAL, self.world.job.settings))
            run = self.finish(listener)
            return [run] if run.passed else [outcome, run]
        return [outcome]

    def plan(self, search):
        """With the real planner."""
        outcomes = []

        def run(trial, otherwise):
            outcome = self.world.measurement(trial, self.spec.number)
            if outcome.failure and not (self.world.survives_oom and outcome.failure.is_oom):
                raise Ended(replace(outcome, finding=otherwise))
            outcomes.append(replace(outcome, survived=bool(outcome.failure)))
            return reading_of(outcome)

        search = decode(Request, encode(search))
        try:
            finding = Planner(search, self._survey, self.world.limit, run, self._allowed).answer()
        except Ended as ended:
            return [*outcomes, *ended.args]
        return [*outcomes, Outcome(replace(search.trial, mode=Mode.PLAN), self.spec.number, finding=finding)]

    def _allowed(self, parts):
        return parts if self.world.has_fast_parts else ()

    def train(self, spec):
        turned = spec.trial.settings.changes_from(self.spec.settings).keys() - {"expandable_segments"}
        assert self.can_train and not any(KNOBS[name].needs_restart for name in turned), turned
        self.spec = spec

    def short_trial(self):
        return self.finish(None)

    def finish(self, listener):
        checkpoint = max((outcome.checkpoint or 0 for outcome in self.outcomes), default=0)
        if self.spec.trial.plan and self.world.speed_fails_in_the_run:
            return Outcome(self.spec.trial, self.spec.number, Failure(Kind.GPU_OOM, Phase.FORWARD, 5), 1, step=5)
        return self.world.launch(self.spec.trial, self.spec.number, checkpoint)

    def close(self):
        pass


@dataclass
class Search:
    verdict: Verdict | None
    proof: Verdict | None  # what the search had proved before the real run
    outcomes: list

    @property
    def launches(self):
        return len({outcome.launch for outcome in self.outcomes})

    @property
    def ooms(self):
        return [outcome for outcome in self.outcomes if outcome.failure]


class Journal:
    """It also stands in for the keeper of recipes."""

    folder = RunFolder(Path("/nonexistent"))
    cut_short = verdict = proof = remembered_original = remembered_check = None

    def __init__(self):
        self.outcomes, self.real_launches = [], []

    def add_real_launch(self, launch):
        self.real_launches = [*(real for real in self.real_launches if real.launch != launch.launch), launch]

    @property
    def next_launch(self):
        return 1 + max((outcome.launch for outcome in self.outcomes), default=0)

    def add_outcome(self, outcome):
        self.outcomes.append(outcome)
        assert len(self.outcomes) < 400, "the search does not end"

    def add_verdict(self, verdict):
        self.verdict = verdict

    def store(self, verdict, resolved):
        self.verdict, self.proof = verdict, verdict if verdict.status is Status.FITS else self.proof

    def recall(self, job):
        return None

    def retract(self):
        pass


class Silence:
    def __getattr__(self, name):
        return lambda *_: None


def search(world, policy, ask=lambda loss: False):
    job, journal = world.job, Journal()
    training = SimpleNamespace(
        job=job,
        framework=SimpleNamespace(is_script=False, checkpoints=CheckpointLayout()),
        render=lambda *_, **__: job.command,
        splits_by_flags=lambda *_: True,
    )
    executor = SimpleNamespace(start=lambda spec: SimulatedLaunch(spec, world, journal.outcomes))
    narrator = Narrator(Silence(), job, policy, verbose=True)
    verdict = Controller(training, job, policy, journal, journal, executor, narrator, Consent(policy, ask)).run()
    return Search(verdict, journal.proof if policy.train else None, journal.outcomes)
