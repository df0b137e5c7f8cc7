"""What the outcomes so far prove. Nothing here is a prediction."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf

from swiftguard.core import (
    SHORT_TRIAL_STEPS,
    DataLoss,
    Failure,
    Job,
    Kind,
    Mode,
    Outcome,
    Phase,
    Policy,
    Status,
    Trial,
    Verdict,
)
from swiftguard.runtime.shared.data import DataView
from swiftguard.runtime.shared.knobs import DATA_KNOBS, KNOBS, Saves, Settings
from swiftguard.runtime.shared.search import NO_BATCH
from swiftguard.search import vllm
from swiftguard.search.candidates import SWITCHES, Candidates

_MOST_REQUESTS = 40  # to the planner. Those to a live launch cost no trial, and must still end
STATIC_PHASES = tuple(map(Phase, NO_BATCH))
# Expandable segments need the driver's virtual memory and NVML, and sharing them between processes needs pidfd.
_REJECTS_EXPANDABLE = re.compile(r"CUDA (?:driver )?error(?!: device-side)|NVML|NCCL|[Ee]xpandable.segments|pidfd")


def original_settings(job: Job, outcomes: Sequence[Outcome]) -> Settings:
    """What the typed command means: the trainer's own word where there is one, else what parsing found."""
    for outcome in outcomes:
        launch = outcome.trial.launch
        if outcome.resolved and launch.asks_like(job.settings):
            return outcome.resolved if launch == job.settings else job.settings.with_arguments_of(outcome.resolved)
    return job.settings


def as_resolved(launch: Settings, job: Job, original: Settings) -> Settings:
    """What a launch of the typed arguments turned out to be."""
    return original if launch == job.settings else launch.with_arguments_of(original)


def rejects_expandable(job: Job, outcome: Outcome) -> bool:
    """Whether swiftguard turned expandable segments on, and they had no effect or broke the launch before step 1."""
    if outcome.trial.launch.expandable_segments <= job.settings.expandable_segments:
        return False
    failure = outcome.failure
    error = failure.message if failure and failure.kind is Kind.OTHER_ERROR else outcome.unprobed
    is_ignored = outcome.resolved is not None and not outcome.resolved.expandable_segments
    return is_ignored or bool(error and not outcome.step and _REJECTS_EXPANDABLE.search(error))


def is_searchable(job: Job, failure: Failure | None) -> bool:
    """Whether the device that the command trains on ran out, for a reason that a knob can cure."""
    if failure is None or failure.held_by_others:
        return False
    return failure.kind is Kind.GPU_OOM or (failure.kind is Kind.HOST_OOM and job.on_cpu and not failure.killed)


def may_be_fragmentation(failure: Failure) -> bool:
    """Some messages give no sizes, as on MIG."""
    has_no_sizes = failure.kind is Kind.GPU_OOM and failure.reserved_unused is None
    return failure.is_fragmentation or (has_no_sizes and not failure.in_vllm and failure.phase is not Phase.LOAD)


def may_cure(candidate: Settings, failed: Settings, failure: Failure) -> bool:
    """Whether `candidate` may need less memory than `failed` did, at the place where that ran out."""
    if candidate.expandable_segments and not failed.expandable_segments and may_be_fragmentation(failure):
        return True
    if vllm.may_cure(candidate, failed, failure):
        return True
    if failure.in_vllm:
        return False
    if failure.phase is Phase.LOAD:
        # Under ZeRO and in Megatron, loading includes the optimizer's copy of the weights, which offload moves.
        offloads = (failed.zero_stage > 0 or failed.has("tensor_parallel")) and candidate.offload > failed.offload
        splits = (candidate.tensor_parallel or 1) > (failed.tensor_parallel or 1)
        streams = candidate.streamed_layers > failed.streamed_layers
        return offloads or splits or streams or (candidate.zero_stage == 3 and failed.zero_stage < 3)
    saved = candidate.saves_over(failed)
    if candidate.zero_stage != failed.zero_stage:
        saved |= Saves.STATE  # a lower stage counts too, since a higher one can need more
    if failure.phase in STATIC_PHASES:
        return Saves.STATE in saved
    batches = {None: Saves.BATCHES, Phase.EVAL: Saves.EVALUATION}.get(failure.phase, Saves.TRAINING)
    is_larger_than_the_device = (failure.requested or 0) > (failure.capacity or inf)
    return bool(saved & batches) or (Saves.STATE in saved and not is_larger_than_the_device)


def _may_be_chance(job: Job, outcome: Outcome) -> bool:
    """Whether a real run ran out in work that it had done before, and that takes the same memory every time."""
    failure = outcome.failure
    if outcome.trial.mode is not Mode.REAL or failure is None or not is_searchable(job, failure):
        return False
    has_saved = outcome.checkpoint is not None or job.resume_from is not None
    if failure.phase is Phase.OPTIMIZER:
        return has_saved or (failure.step or 0) >= SHORT_TRIAL_STEPS
    return failure.phase is Phase.SAVE and has_saved


def _chance_ooms(job: Job, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those that say nothing of their settings: under a plan for speed, or not met again before a newer checkpoint."""
    late = [outcome for outcome in outcomes if _may_be_chance(job, outcome)]
    checkpoints = [outcome.checkpoint for outcome in late]
    alone = [outcome for outcome in late if checkpoints.count(outcome.checkpoint) == 1]
    hurried = [own for own in outcomes if own.trial.plan and is_searchable(job, own.failure)]
    return [outcome for outcome in outcomes if outcome in alone or outcome in hurried]


class History:
    def __init__(self, job: Job, policy: Policy, outcomes: Sequence[Outcome], frozen: Iterable[str] = ()) -> None:
        self.job = job
        self.policy = policy
        outcomes = [outcome for outcome in outcomes if outcome.trial.mode is not Mode.RESCUE]
        self.original = original_settings(job, outcomes)
        self.launches = len({outcome.launch for outcome in outcomes})
        self.trials_left = policy.max_trials - self.launches
        self.recorded = outcomes
        resolved = list(outcomes)  # with the typed settings as the trainer resolved them
        for position, outcome in enumerate(outcomes):
            if outcome.trial.launch.asks_like(job.settings) and job.settings != self.original:
                launch = as_resolved(outcome.trial.launch, job, self.original)
                work = outcome.trial.work and replace(outcome.trial.work, launch=launch)
                resolved[position] = replace(outcome, trial=replace(outcome.trial, settings=launch, work=work))
                if outcome.resolved:
                    break
        goes_on = resolved and (resolved[-1].passed or resolved[-1].survived)
        self.live = resolved[-1].trial.launch if goes_on else None
        # Neither sizing nor a plan for speed shows what settings fit.
        self.outcomes = [o for o in resolved if o.trial.mode not in (Mode.SIZING, Mode.FAST)]
        self.valid = [outcome for outcome in self.outcomes if not self.ignored_knobs(outcome)]
        self.ooms = [(o, o.failure) for o in self.valid if o.failure and is_searchable(job, o.failure)]
        self.ooms += [
            (replace(o, trial=replace(o.trial, settings=o.settled)), oom) for o, oom in self.ooms if o.settled
        ]
        self.ooms.sort(key=lambda pair: pair[0].launch)
        self.last_oom = self.ooms[-1][1] if self.ooms else None
        self.chance_ooms = _chance_ooms(job, self.valid)
        self.ooms = [(o, oom) for o, oom in self.ooms if all(o.launch != late.launch for late in self.chance_ooms)]
        if job.evaluates_in_micro_batch:  # so the knobs of either kind of batch may help
            self.ooms = [(o, replace(oom, phase=None) if oom.phase is Phase.EVAL else oom) for o, oom in self.ooms]
        self.real_runs = [outcome for outcome in self.valid if outcome.trial.mode is Mode.REAL]
        self.limit = next((outcome.limit for outcome in reversed(self.outcomes) if outcome.limit), None)
        self._failed_otherwise = {
            outcome.trial.settings
            for outcome in self.valid
            if outcome.failure and not is_searchable(job, outcome.failure) and not outcome.rejected
        }
        ignoring = [(outcome, knobs) for outcome in self.outcomes if (knobs := self.ignored_knobs(outcome))]
        # The first launch whose flags were ignored is repeated, with a side file that sets them in the Trainer itself.
        repeated = [o for o, knobs in ignoring if not o.trial.work and {*knobs} <= {*job.overridable}][:1]
        self.needs_overrides = bool(repeated)
        self._ignored = ignored = [knob for outcome, knobs in ignoring if outcome not in repeated for knob in knobs]
        # A switch that breaks a trial would break all that is stacked on it. Checkpointing is the trainer's own.
        latest = {max(s.changes_from(self.original), key=[*KNOBS].index, default="") for s in self._failed_otherwise}
        breaking = latest.intersection(SWITCHES) - {"checkpointing"}
        self.surveys = {outcome.trial.launch: outcome.survey for outcome in self.valid if outcome.survey}
        self.candidates = Candidates(job, policy, frozenset([*frozen, *ignored, *breaking, *self._useless_caps()]))

    def _useless_caps(self) -> set[str]:
        """Those under which a rehearsal could not start, or still saw images as large as before."""
        broken = (o.trial.launch for o in self.valid if o.trial.work and o.trial.settings in self._failed_otherwise)
        useless = {name for launch in broken for name in launch.changes_from(self.original) if name in DATA_KNOBS}
        largest = {launch.max_pixels: max(own.train.image_areas, default=0) for launch, own in self.surveys.items()}
        typed = largest.get(self.original.max_pixels, inf)
        if any(cap and cap != self.original.max_pixels and cap * 1.5 < typed <= area for cap, area in largest.items()):
            useless.add("max_pixels")
        return useless

    @property
    def baseline(self) -> Settings:
        """What a search starts from: the typed settings, with the allocator under which a measured peak holds."""
        expandable = replace(self.original, expandable_segments=True)
        is_needed = self.job.on_cuda or any(failure.is_fragmentation for _, failure in self.ooms)
        is_usable = self.candidates.allows("expandable_segments") and not self.failed_otherwise(expandable)
        return expandable if is_needed and is_usable else self.original

    def startup_of(self, settings: Settings) -> Settings:
        """The launch that can confirm `settings`: the knobs that the probe cannot turn, on top of the typed ones."""
        names = (name for name, knob in KNOBS.items() if knob.needs_restart)
        turned = () if self.job.length_needs_restart else ("max_length",)
        return self.original.with_values_of(settings, (name for name in names if name not in turned))

    def loss_of(self, settings: Settings) -> DataLoss:
        """By a survey of the typed data. With none, what a lower limit loses is unknown."""
        for launch, survey in reversed(self.surveys.items()):
            if not self.loses_data(launch):
                return DataView(settings, launch, survey, self.job.truncation).loss()
        pixels, frames, length = (None if name in settings.changes_from(self.original) else 0 for name in DATA_KNOBS)
        return DataLoss(rows=length, tokens=length, frames=frames, images_scaled=pixels)

    def ignored_knobs(self, outcome: Outcome) -> list[str]:
        """The knobs that the trainer did not take. A trial with any proves nothing."""
        asked = outcome.trial.launch
        ignored = list((outcome.resolved or asked).with_allocator_of(asked).changes_from(asked))
        ours = asked.expandable_segments > self.original.expandable_segments
        return ignored + ["expandable_segments"] * (ours and rejects_expandable(self.job, outcome))

    def known_to_oom(self, settings: Settings, phases: Iterable[Phase | None] = (None, *Phase)) -> bool:
        """Whether an OOM was seen at these settings, or at ones that need no more."""
        return any(
            failure.phase in phases and not may_cure(settings, outcome.trial.settings, failure)
            for outcome, failure in self.ooms
        )

    def failed_otherwise(self, settings: Settings) -> bool:
        """Whether these very settings failed for another reason than memory."""
        return settings in self._failed_otherwise

    def is_ruled_out(self, settings: Settings) -> bool:
        return self.known_to_oom(settings) or self.failed_otherwise(settings)

    def passes(self, settings: Settings) -> dict[Mode, Outcome]:
        """The latest in each mode, even if a failure has since overruled it."""
        return {o.trial.mode: o for o in self.valid if o.passed and o.trial.settings == settings}

    def passed(self, settings: Settings, mode: Mode) -> Outcome | None:
        return None if self.is_ruled_out(settings) else self.passes(settings).get(mode)

    def loses_data(self, settings: Settings) -> bool:
        return settings.data_limits != self.original.data_limits

    def is_affordable(self, trial: Trial) -> bool:
        """Whether a launch is left for it, or the live one can run it."""
        return self.trials_left > 0 or (trial.work is not None and trial.work.launch == self.live)

    def giving_up(self, status: Status, settings: Settings | None = None) -> Verdict:
        ignored = tuple(knob for knob in KNOBS if knob in self._ignored and KNOBS[knob].saves)
        return Verdict(status, settings, limit=self.limit, failure=self.last_oom, ignored=ignored)

    @property
    def trials_are_useless(self) -> bool:
        """Whether only a real run can tell what fits."""
        # A real run of the same settings that fails too clears the trial of the blame.
        rejected = any(o.rejected and not self.failed_otherwise(o.trial.settings) for o in self.outcomes)
        fails_in_a_later_training = any(outcome.training > 1 for outcome, _ in self.ooms)  # a trial ends at the first
        only_evaluates = self.job.may_not_train and self.real_runs and not any(o.resolved for o in self.outcomes)
        return bool(rejected or fails_in_a_later_training or only_evaluates)

    @property
    def can_rehearse(self) -> bool:
        gave_up = self.trials_are_useless or any(outcome.unprobed for outcome in self.outcomes)
        requests = sum(outcome.trial.mode is Mode.PLAN for outcome in self.outcomes)
        return not (self.job.unrehearsable or gave_up or requests > _MOST_REQUESTS)
