"""Having a rehearsal run the heaviest batches as typed, with the fast savers, and with all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from swiftguard.core import Job, Kind, MeasureRequest, Mode, Outcome, Policy, Trial, UserError
from swiftguard.frameworks import TrainingCommand
from swiftguard.report.sizes import LARGEST, Size, Sizes
from swiftguard.run.executor import LiveLaunch, ProcessExecutor
from swiftguard.run.launch import Listener
from swiftguard.run.resolved import ResolvedJob, resolve
from swiftguard.run.spec import Specs
from swiftguard.runtime.shared.knobs import KNOBS, Settings, Tier
from swiftguard.runtime.shared.plan import SLOW_SAVERS
from swiftguard.runtime.shared.search import Search
from swiftguard.search.history import History
from swiftguard.size.host import HostWatch
from swiftguard.store.runs import RunFolder
from swiftguard.units import format_size

if TYPE_CHECKING:
    from swiftguard.supervise.nvml import Gpu

_POLICY = Policy(train=False, keep=("zero_stage", "offload", "tensor_parallel"))  # these stay as they are typed
_SLOW = (*SLOW_SAVERS, *(name for name, knob in KNOBS.items() if knob.tier is Tier.SLOW))
_LOG_LINES = 12


class Measurer:
    def __init__(
        self, training: TrainingCommand, job: Job, executor: ProcessExecutor, folder: RunFolder, gpus: Sequence[Gpu]
    ) -> None:
        self._training = training
        self._job = job
        self._executor = executor
        self._folder = folder
        self._gpus = gpus
        self._outcomes: list[Outcome] = []
        self._live: LiveLaunch | None = None
        self._started = job.settings  # the live launch, as its trainer understood it

    @property
    def _resolved(self) -> ResolvedJob:
        return resolve(self._job, _POLICY, self._outcomes, self._job.settings, None)

    def _history(self, *kept: str) -> History:
        return History(self._resolved.job, replace(_POLICY, keep=(*_POLICY.keep, *kept)), self._outcomes)

    def measure(self) -> Sizes:
        try:
            self._launch(self._history().baseline)
            history = self._history()
            self._started = typed = history.baseline
            fast = self._leanest(*_SLOW)
            least = self._leanest()
            # A launch keeps the highest peak of its optimizer steps, so the leanest settings go first.
            wanted = sorted(dict.fromkeys((least, fast, typed)), key=lambda own: history.startup_of(own) != typed)
            found = {settings: self._size(settings) for settings in wanted}
        finally:
            self._close()
        if found[least] is None:
            raise UserError(f"it needs more than {format_size(LARGEST)} for each device, even with every saver.")
        is_sampled = any(survey.train.sampled for survey in history.surveys.values())
        return Sizes(history.job, typed, found[typed], found[fast], found[least], is_sampled)

    def _leanest(self, *kept: str) -> Settings:
        history = self._history(*kept)
        typed, *others = history.candidates.shardings(history.baseline)
        return history.candidates.leanest(next((own for own in others if own.streamed_layers), typed))

    def _size(self, settings: Settings) -> Size | None:
        """None if even the emulated card is too small."""
        launch = self._history().startup_of(settings)
        if self._live is None or launch != self._started:
            self._launch(launch)
        assert self._live is not None and self._executor.last is not None
        # To the planner these are the typed settings and its only option, so it just runs their heaviest batches.
        trial = Trial(Mode.PLAN, settings, work=MeasureRequest(launch))
        search = Search(trial, settings, (settings,), (settings.eval_batch_size,), _POLICY, self._job.truncation)
        with HostWatch(self._executor.last.process.tree.processes(), self._gpus) as host:
            *_, last = self._live.plan(search)
        finding = last.finding
        if last.passed and finding and finding.peak and finding.parts:
            # The check has pinned the weights by now, and on an emulated card that touches no page.
            streamed = max(self._history().surveys[launch].resident_sizes, default=0) * self._job.world_size
            return Size(settings, finding.peak, finding.parts, host.peak + streamed)
        if not (last.passed or (last.failure and last.failure.kind is Kind.GPU_OOM)):
            raise self._error(last)
        self._close()
        return None

    def _launch(self, settings: Settings) -> None:
        self._close()
        number = self._history().launches + 1
        trial = Trial(Mode.SURVEY, settings, work=MeasureRequest(settings))
        spec = Specs(self._training, self._resolved, _POLICY, self._folder).trial(number, trial, False)
        self._live = self._executor.start(replace(spec, hooks=replace(spec.hooks, hollow=str(self._folder.path))))
        self._started = settings
        outcomes = self._live.survey(Listener(lambda _: None, lambda _: None))
        if not outcomes[0].survey:
            raise self._error(next((own for own in outcomes if own.failure), outcomes[0]))
        self._outcomes += outcomes

    def _error(self, outcome: Outcome) -> UserError:
        self._close()
        cause = outcome.unprobed or (outcome.failure and outcome.failure.message) or "it ended before its first step"
        lines = self._folder.log(outcome.launch).read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return UserError("\n  ".join((f"the command failed on the emulated card: {cause}. Its last lines:", *lines)))

    def _close(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.close()
