"""The real controller, with a simulated world in place of processes, and a journal that stays in memory."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from swiftguard.core import Mode, Status, Verdict
from swiftguard.frameworks import CheckpointLayout
from swiftguard.report.narration import Narrator
from swiftguard.run.controller import Controller
from swiftguard.run.spec import LaunchSpec
from swiftguard.store.runs import RunFolder


@dataclass
class SimulatedLaunch:
    spec: LaunchSpec
    world: object
    outcomes: list

    def survey(self):
        return [self.world.survey(self.spec.settings, self.spec.number)]

    def measure(self, trial):
        assert trial.mode is not Mode.SURVEY, "a launch was asked for a second survey"
        return self.world.measurement(trial, self.spec.number)

    def finish(self, on_trainers):
        checkpoint = max((outcome.checkpoint or 0 for outcome in self.outcomes), default=0)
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
    cut_short = verdict = proof = remembered_original = None

    def __init__(self):
        self.outcomes, self.real_launches = [], []
        self.add_real_launch = self.real_launches.append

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


def search(world, policy):
    job, journal = world.job, Journal()
    training = SimpleNamespace(
        framework=SimpleNamespace(is_script=False, checkpoints=CheckpointLayout()),
        render=lambda *_, **__: job.command,
        splits_by_flags=lambda *_: True,
    )
    executor = SimpleNamespace(start=lambda spec: SimulatedLaunch(spec, world, journal.outcomes))
    narrator = Narrator(Silence(), job, policy, verbose=True)
    verdict = Controller(training, job, policy, journal, journal, executor, narrator).run()
    return Search(verdict, journal.proof if policy.train else None, journal.outcomes)
