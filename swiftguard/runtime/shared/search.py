"""What the planner in the trainer is asked, what it runs, and what it finds. Python 3.8 evaluates these annotations."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Mapping, Optional, Tuple

from .knobs import Settings
from .plan import Budget, Plan
from .protocol import Batch, Measure, Message, Parts, Row

NO_BATCH = ("load", "optimizer", "save")  # the phases in which none is in memory


@dataclass(frozen=True)
class Policy:
    """What the user allows a search to do."""

    train: bool = True  # False: find what fits, and stop
    rehearse: bool = True
    fastest: bool = False
    memory_limit: Optional[int] = None
    headroom: float = 0.10
    keep: Tuple[str, ...] = ()
    max_data_loss: float = 0.05
    min_length: int = 512
    min_pixels: int = 200_704
    max_trials: int = 12
    step_guard: bool = True
    max_token_loss: Optional[float] = None
    asks_first: bool = False  # no budget was typed: a loss of rows is searched beyond it, and trains only after a yes

    @property
    def if_asked(self) -> "Policy":
        """With all that the user could accept."""
        return replace(self, max_data_loss=1) if self.asks_first and self.max_data_loss else self


class Mode(str, Enum):
    REAL = "real"
    SHORT = "short"  # the first steps, pass or fail
    SURVEY = "survey"  # start a rehearsal, and look at the data
    PLAN = "plan"  # have it find what fits
    MEASUREMENT = "rung"
    CONFIRM = "confirm"
    TIMING = "timing"  # only in the journals of release 0.1
    SIZING = "sizing"  # a measurement without gradients or optimizer state, whose sizes are added to its readings
    FAST = "fast"  # a measurement of a plan for speed, which says nothing of whether its settings fit
    RESCUE = "rescue"  # no trial: an OOM of the real run that the guard in its step caught


@dataclass(frozen=True)
class MeasureRequest:
    """What a rehearsal is to run. Rows are given in the shape that `cut`, `pixels` and `frames` will give them."""

    launch: Settings  # what the rehearsal must have been started with
    batches: Tuple[Batch, ...] = ()
    eval_batches: Tuple[Batch, ...] = ()
    typical_batch: Batch = field(default=(), metadata={"stored_as": "filler"})  # for a step's other micro-batches
    cut: Optional[int] = None
    keep_head: bool = False
    pixels: Optional[int] = None
    frames: Optional[int] = None


@dataclass(frozen=True)
class Trial:
    mode: Mode
    settings: Settings
    reason: str = ""
    work: Optional[MeasureRequest] = None  # for the modes of a rehearsal
    evaluate: bool = False  # a short trial runs the evaluation too
    predicted: Optional[int] = field(default=None, compare=False)  # the predicted peak that led to it
    plan: Optional[Plan] = field(default=None, compare=False)  # for speed, on top of its settings

    @property
    def launch(self) -> Settings:
        """What its launch starts with."""
        return self.work.launch if self.work else self.settings


@dataclass(frozen=True)
class Reading(Message):
    """What a trial took on all ranks. Devices differ in size, so all sizes are shifted to the smallest."""

    trial: Trial
    ran_out: Optional[str] = None  # in this phase
    traceback: str = ""
    limit: Optional[int] = None
    peak: Optional[int] = None  # on the device with the least room
    excess: int = 0  # by how much that device is larger than the smallest
    measures: Tuple[Measure, ...] = ()
    step_peak: Optional[int] = None  # of the optimizer step and the save, which no batch size changes
    parts: Optional[Parts] = None


@dataclass(frozen=True)
class DataLoss:
    """What lower data knobs cost. None: it could not be counted."""

    rows: Optional[int] = 0
    of: Optional[int] = None
    fate: Optional[str] = None  # dropped, substituted, truncated, split
    images_scaled: Optional[int] = 0
    images: Optional[int] = None
    examples: Tuple[Row, ...] = ()
    tokens: Optional[int] = 0  # that are trained on
    of_tokens: Optional[int] = None
    tokens_are_estimated: bool = False
    frames: Optional[int] = 0
    of_frames: Optional[int] = None
    places: Tuple[str, ...] = ()  # where the user finds the first of the examples
    kept_in: Optional[int] = None  # the memory in which nothing would be lost, predicted


@dataclass(frozen=True)
class Search(Message):
    """The request to find what fits in a launch."""

    trial: Trial  # its settings are those to start from
    original: Settings
    options: Tuple[Settings, ...]  # that need no restart, the best first and the leanest last
    eval_sizes: Tuple[int, ...]
    policy: Policy
    truncation: str = "delete"
    caps: Mapping[str, Tuple[int, int]] = field(default_factory=dict)  # for each data knob on offer: floor and step
    readings: Tuple[Reading, ...] = ()  # of earlier launches, with the OOMs of real runs
    on_cpu: bool = False
    limit: Optional[int] = None  # of this node's devices, where the probe cannot read it
    fast_parts: Tuple[str, ...] = ()  # that the user allows: see `FastPlanner`


@dataclass(frozen=True)
class Need:
    """The memory that the leanest lossless settings are predicted to take."""

    settings: Settings
    parts: Parts
    peak: Optional[int] = None  # None: no batch could be measured
    is_crowded: bool = False  # the model's state left too little room to measure in
    may_be_more: bool = False
    may_be_less: bool = False


@dataclass(frozen=True)
class Finding(Message):
    """The answer to a `Search`."""

    asked: Settings
    need: Optional[Need] = None  # where no lossless settings fit
    settings: Optional[Settings] = None  # that were confirmed. None: nothing fits
    has_room: bool = False  # they keep the headroom, or are the user's own
    evidence: Optional[str] = None
    peak: Optional[int] = None
    limit: Optional[int] = None
    parts: Optional[Parts] = None
    is_a_size: bool = False  # only the need was asked for
    budget: Optional[Budget] = None
    saves_above: Mapping[str, int] = field(default_factory=dict)
    plan: Optional[Plan] = None  # the fastest on top of those settings


@dataclass(frozen=True)
class Trying(Message):
    """Sent before each trial, since an OOM may end the launch."""

    trial: Trial
    otherwise: Optional[Finding] = None  # what holds if it does
