"""The values that the parts of swiftguard hand to each other. No I/O. Every size is in bytes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.plan import Budget, Plan
from swiftguard.runtime.shared.protocol import Check, Measure, Pace, Parts, Survey, Tally
from swiftguard.runtime.shared.search import DataLoss as DataLoss
from swiftguard.runtime.shared.search import Finding
from swiftguard.runtime.shared.search import MeasureRequest as MeasureRequest
from swiftguard.runtime.shared.search import Mode as Mode
from swiftguard.runtime.shared.search import Policy as Policy
from swiftguard.runtime.shared.search import Trial as Trial

MIB = 1 << 20
GIB = 1 << 30

EXIT_NO_FIT = 123
EXIT_OWN_ERROR = 125
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127
EXIT_HUNG = 143  # ended by SIGTERM after an OOM, whatever code it then chose

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class UserError(Exception):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""

    def __init__(self, message: str, exit_code: int = EXIT_OWN_ERROR) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # set on top of the inherited environment
    cwd: str = "."
    files: Mapping[str, str] = field(default_factory=dict)  # side files that must exist first: absolute path to text

    @classmethod
    def of_words(cls, words: Sequence[str], env: Mapping[str, str], cwd: str) -> Command:
        """Leading NAME=value words add to `env`."""
        argv, typed = list(words), dict(env)
        while argv and "=" in argv[0] and VARIABLE_NAME.fullmatch(argv[0].partition("=")[0]):
            name, _, typed[name] = argv.pop(0).partition("=")
        return cls(tuple(argv), typed, cwd)


@dataclass(frozen=True)
class PixelControl:
    """How the model family caps the size of an image."""

    name: str  # as the user would type it: MAX_PIXELS, MAX_NUM, --max_pixels
    pixels_per_token: int | None
    step: int  # a cap is a multiple of this many pixels
    default: int | None  # the cap in pixels when nothing sets one


@dataclass(frozen=True)
class FrameControl:
    """How the model family caps the frames of a video."""

    name: str  # of the variable
    default: int
    step: int = 1  # a cap is a multiple of this
    least: int = 2


@dataclass(frozen=True)
class Meeting:
    """Where the parts of a job meet, if each has a supervisor of its own."""

    host: str
    port: int  # the job's own
    count: int  # of supervisors: one for each node, or for each rank
    place: int | None  # of this one. None: it is given out on arrival
    ranks_on_the_node: int
    device: int | None = None  # of the visible ones, where this supervisor has only one of the node's ranks


@dataclass(frozen=True)
class Job:
    """What a training command means, and what may be changed in it."""

    command: Command
    framework: str  # ms-swift, hf-trainer
    settings: Settings
    task: str = "sft"  # sft, pt, dpo, grpo, ...; script for a Trainer script
    world_size: int = 1  # ranks, over all nodes
    data_parallel: int = 1  # ranks that take different rows
    on_cpu: bool = False  # the command itself asks for the CPU
    on_cuda: bool = False  # it trains on NVIDIA cards
    env: Mapping[str, str] = field(default_factory=dict)  # the variables that shape the run, inherited ones too
    versions: Mapping[str, str] = field(default_factory=dict)  # packages beside the trainer's interpreter
    origins: Mapping[str, str] = field(default_factory=dict)  # for each knob and world_size: where its value came from
    warnings: tuple[str, ...] = ()
    unsearchable: str | None = None  # why it runs once as typed
    unrehearsable: str | None = None  # why it is bisected instead
    why_unguarded: str | None = None  # why nothing of swiftguard's may run in its step
    why_throwaway: str | None = None  # why its rehearsal cannot be undone, and so needs a launch of its own
    why_flags_differ: str | None = None  # why a smaller batch with more accumulation would be another training
    set_in_code: bool = False  # the script builds its TrainingArguments itself: `settings` is only a guess
    adjusts_batch: bool = False  # it has flags, but assigns a batch size or an accumulation in its code too
    overridable: tuple[str, ...] = ()  # the knobs that a side file can set where the Trainer ignores their flags
    may_not_train: bool = False  # it may only evaluate or predict
    started_outside: bool = False  # it is one of several ranks, and something else started them
    fixed: Mapping[str, str] = field(default_factory=dict)  # knobs that must not change, each with the reason
    zero_stages: tuple[int, ...] = ()  # the stages that can work here, lower ones too
    offload_stages: tuple[int, ...] = ()  # the stages at which offload can work
    truncation: str = "delete"  # what befalls a row over max_length: delete, left, right, split
    truncation_flag: str | None = None  # the argument that chooses it
    length_needs_restart: bool = True  # False: the probe can show a lower max_length within a launch
    model_max_length: int | None = None
    packing: bool = False
    streams: bool = False  # its rows cannot be fetched again
    pixel_control: PixelControl | None = None
    frame_control: FrameControl | None = None
    evaluates: bool = False
    max_steps: int | None = None
    order_follows_batch: bool = False  # group_by_length: another micro-batch means another order of rows
    output_dir: str | None = None  # absolute
    resume_from: str | None = None  # the checkpoint that the user typed; absolute
    resumes_by_itself: bool = False  # from whatever its output folder holds
    inputs: tuple[str, ...] = ()  # local files and folders that the run reads: data, model, script, configs
    weights_size: int | None = None  # of a local model's weight files
    trains_all_weights: bool = False
    on_offer: Mapping[str, str] = field(default_factory=dict)  # what it could use to save memory, and how that is typed
    variant: str | None = None  # the name under which users know it, where that is not `framework`
    batch_divides: int | None = None  # a micro-batch must divide this
    evaluates_in_micro_batch: bool = False  # it has no eval batch of its own
    tensor_parallel_sizes: tuple[int, ...] = ()  # the larger ones that can work here
    reordering_knobs: tuple[str, ...] = ()  # that shuffle the rows as another seed would
    why_not_resumed: str | None = None  # why going on from one of its checkpoints would be another training
    nodes: int = 1
    meeting: Meeting | None = None

    @property
    def is_a_lone_part(self) -> bool:
        """The rest of the job is out of reach, so it must not go on from anything that only this part has."""
        return bool(self.unsearchable and (self.started_outside or self.nodes > 1))

    @property
    def effective_batch(self) -> int:
        return self.settings.rows_per_step * self.data_parallel

    @property
    def trainer(self) -> str:
        """The program, as `diagnose` names it."""
        return (self.variant or self.framework).lower().replace("hf-trainer", "transformers")

    def reordered_by(self, settings: Settings) -> list[str]:
        return [knob for knob in self.reordering_knobs if knob in settings.changes_from(self.settings)]

    @property
    def first_runs_as_typed(self) -> bool:
        """What such a script does before its Trainer is unknown, or a trial of it would be its whole work."""
        return self.set_in_code or self.may_not_train


class Kind(str, Enum):
    GPU_OOM = "gpu_oom"
    HOST_OOM = "host_oom"
    SHM_EXHAUSTED = "shm_exhausted"
    KILLED = "killed"
    OTHER_ERROR = "other_error"
    NONE = "none"


class Phase(str, Enum):
    LOAD = "load"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    EVAL = "eval"
    SAVE = "save"
    GENERATE = "generate"


@dataclass(frozen=True)
class Setup:
    """What a log shows of the job that wrote it. None, and False for a switch, where it does not say."""

    trainer: str | None = None  # ms-swift, megatron-swift, megatron, llama-factory, axolotl, trl, transformers
    accelerator: str = "CUDA"  # as torch's message names it
    batch_size: int | None = None
    eval_batch_size: int | None = None
    workers: int | None = None  # of the data loader
    zero_stage: int | None = None
    checkpointing: bool | None = None
    attention: str | None = None  # eager, sdpa or flash
    medium: str | None = None  # images, video or audio
    image_caps: tuple[str, ...] | None = None  # what ms-swift reads for this model; None if the model is unknown
    video_caps: tuple[str, ...] | None = None
    uses: tuple[str, ...] = ()  # the features that it shows, as `diagnose.setup` names them
    task: str | None = None  # grpo, gkd, dpo, ...
    traits: tuple[tuple[str, str], ...] = ()  # rows of the table of traits, each with the words for its reason


@dataclass(frozen=True)
class Failure:
    """The first real failure of a launch. A field is None where the evidence does not say."""

    kind: Kind
    phase: Phase | None = None
    step: int | None = None  # the last one completed
    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    reserved_unused: int | None = None  # held by the allocator, but by no tensor
    held_by_others: int | None = None  # on the same device, by other processes
    killed: bool = False  # ended from outside (an OOM killer, SIGKILL), not by a failed allocation
    in_vllm: bool = False
    in_vision: bool = False
    message: str = ""  # the line that reported it
    advice: str | None = None
    setup: Setup = Setup()

    @property
    def is_oom(self) -> bool:
        return self.kind in (Kind.GPU_OOM, Kind.HOST_OOM)

    @property
    def is_fragmentation(self) -> bool:
        """Whether there was room for the request, only not in one piece."""
        unused, requested = self.reserved_unused, self.requested
        return bool(unused and requested and unused + (self.free or 0) >= requested)

    @property
    def vllm_lacks_cache(self) -> bool:
        """Whether its share of the device leaves too little beside its weights."""
        return self.in_vllm and ("KV cache" in self.message or "cache blocks" in self.message)

    @property
    def vllm_lacks_its_share(self) -> bool:
        """Whether it refused to start, since less than its share of the device was free."""
        return self.in_vllm and "less than desired" in self.message


SHORT_TRIAL_STEPS = 3


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    launch: int  # counted from 1; the outcomes of one rehearsal share it
    failure: Failure | None = None
    exit_code: int | None = None  # None while the launch lives on, or when swiftguard ended it
    seconds: float = 0.0
    peak: int | None = None  # on the device with the least room
    limit: int | None = None
    step: int | None = None
    resolved: Settings | None = None  # what the trainer really used
    ranks: int | None = None
    training: int = 1  # which of the script's calls of Trainer.train the launch had reached
    in_another_trainer: bool = False  # it ran out of memory in a Trainer that the search is not for
    unprobed: str | None = None  # why the probe gave no answer
    rejected: bool = False  # a trial failed, and its rewritten command may be the cause
    checkpoint: int | None = None  # the step of this run's newest complete checkpoint
    survey: Survey | None = None
    measures: tuple[Measure, ...] = ()
    step_peak: int | None = None  # of the optimizer step and the save, which no batch size changes
    parts: Parts | None = None
    timings: tuple[float, ...] = ()  # in the journals of release 0.1: seconds for each step that was timed
    timeline: tuple[tuple[float, int], ...] = ()  # seconds into the launch, memory in use
    excess: int = 0  # a rehearsal gives all sizes for its smallest device; that of the peak is this much larger
    finding: Finding | None = None  # of the planner in its launch
    survived: bool = False  # the launch lives on after its failure
    check: Check | None = None
    remedy: str | None = None  # of a rescue
    tally: Tally | None = None  # of a real run
    settled: Settings | None = None  # the fixed settings that its rescues amount to
    saves_above: Mapping[str, int] = field(default_factory=dict)  # as its guard left them: see `Verdict`
    pace: Pace | None = None  # of a real run whose steps a plan has changed

    @property
    def passed(self) -> bool:
        return self.failure is None and self.unprobed is None

    @property
    def is_only_a_finding(self) -> bool:
        """Nothing was run for it."""
        return self.trial.mode is Mode.PLAN and self.passed


class Status(str, Enum):
    FITS = "fits"  # a trial passed
    FINISHED = "finished"  # the real run did
    FAILED = "failed"  # not for want of device memory
    NO_FIT = "no_fit"
    OUT_OF_TRIALS = "out_of_trials"
    CANNOT_RESUME = "cannot_resume"  # it fits, but only with a knob that the checkpoint does not survive
    NOT_ACCEPTED = "not_accepted"  # it fits, but only with a loss of data that the user has not accepted


@dataclass(frozen=True)
class Verdict:
    status: Status
    settings: Settings | None = None
    evidence: str | None = None  # worst-case, full-run, sampled, first-steps
    peak: int | None = None  # measured; for NO_FIT, the least memory that would fit
    limit: int | None = None
    parts: Parts | None = None
    loss: DataLoss = field(default_factory=DataLoss)
    failure: Failure | None = None
    may_need_more: bool = False  # for NO_FIT: `peak` is only a lower bound
    ignored: tuple[str, ...] = ()  # for NO_FIT: the knobs that were never tried, since the trainer did not take them
    check: Check | None = None
    budget: Budget | None = None  # under which the typed batches can be split, in place of the smaller batch
    tally: Tally | None = None
    saves_above: Mapping[str, int] = field(default_factory=dict)  # a batch of up to so many tokens runs without a saver
    plan: Plan | None = None  # the fastest on top of its settings
    pace: Pace | None = None
