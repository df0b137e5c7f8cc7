"""What the supervisor and the probe say to each other. Python 3.8 evaluates these annotations."""

import json
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple, Optional, Tuple

from .codec import decode, encode
from .plan import Plan

FORMAT = 4
EMERGENCY_CHECKPOINT = "emergency checkpoint"  # a `Fault.part` that is no consequence of an earlier one
STOPPED_FOLDER = "swiftguard-stopped"  # in the output folder, for the checkpoint that a SIGTERM asks for


@dataclass(frozen=True)
class Row:
    """The shape of one row of data, as far as memory is concerned."""

    index: int
    length: int  # tokens in its longest sequence
    prompt: int = 0  # tokens before the first one that is trained on
    supervised: int = 0
    sequences: int = 1  # 2 for a preference pair
    images: Tuple[int, ...] = ()  # pixels of each image or frame, as the model sees it
    count: int = 1  # how many rows of this shape it stands for
    text: str = ""  # a few words by which the user can find it
    opens_step: bool = False  # its batch is the first of an optimizer step, and so meets no gradients
    rank: int = 0  # that meets its batch, in `Split.worst`
    labels: int = 0  # tokens that are trained on, in all sequences of all the rows that it stands for
    clips: Tuple[Tuple[int, int], ...] = ()  # each video's frames, and how many of the last `images` are its own


Batch = Tuple[Row, ...]


@dataclass(frozen=True)
class Split:
    """The training or the evaluation data, as the probe found it."""

    size: int
    worst: Mapping[int, Tuple[Batch, ...]]  # for each micro-batch size, the heaviest batches that the run can meet
    rows: Tuple[Row, ...]  # one of each shape, longest first; their counts add up to `size`
    sample: Tuple[Row, ...]  # ordinary rows of the run; empty for the evaluation
    image_areas: Mapping[int, int] = field(default_factory=dict)  # pixels to number of images
    sampled: bool = False  # only a part of the data could be seen
    counted_above: int = 0  # rows longer than this were measured, shorter ones may be estimates
    labels_are_estimated: bool = False


@dataclass(frozen=True)
class Parts:
    """What a peak is made of."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    logits: int = 0
    runtime: int = 0  # libraries, the CUDA context, communication buffers


@dataclass(frozen=True)
class Survey:
    """What the probe saw just before step 1."""

    train: Split
    eval: Optional[Split]
    parts: Parts  # gradients and optimizer state are estimates: they do not exist yet
    padded: bool = True  # False: the rows of a batch are joined into one sequence
    logits: str = "all"  # which positions get logits: all, tail (from the first trained one), supervised
    substitutes: bool = False  # an over-long row is replaced by another, not dropped
    pixels_per_token: Optional[int] = None
    seconds: float = 0.0  # that finding the worst batches took
    eager_attention: bool = False  # its memory grows with the square of the length
    survives_oom: bool = False  # the launch can go on after one
    why_throwaway: Optional[str] = "it is a trial"  # why no training can follow the rehearsal in its launch
    steps: int = 0  # of the whole run; 0 if unknown
    vocabulary: int = 0
    hidden_size: int = 0
    resident_sizes: Tuple[int, ...] = ()  # of the layers that stay on the card, by how many are streamed


@dataclass(frozen=True)
class Measure:
    """One batch through the model. The tuples have two entries for each device: the loss, and the rest of the step."""

    batch: Batch
    evaluation: bool
    peaks: Tuple[int, ...]
    resident: Tuple[int, ...]  # in use before the forward pass
    logits: Tuple[int, ...]  # the share of the peak that the logits and the loss took
    seconds: float
    excesses: Tuple[int, ...] = ()  # see `Reading.excess`


@dataclass(frozen=True)
class GpuLimit:
    size: int
    marker: str  # the probe creates it once torch's allocator is capped. Until then NVML enforces the limit


@dataclass(frozen=True)
class Takeover:
    command: Tuple[str, ...]  # that takes the place of a training command in a shell script
    launchers: str  # a pattern for the words that mark one


@dataclass(frozen=True)
class Resume:
    path: str  # empty: start at step 1
    owner: Optional[str]  # the output folder of the Trainer that saved it, unless that is the script's first
    typed: Optional[str]  # the checkpoint that the command names


@dataclass(frozen=True)
class Rehearse:
    on_cpu: bool
    evaluates: bool  # the probe adds what the Trainer's own arguments say
    max_steps: Optional[int]
    trial_steps: int
    min_length: int
    max_length: Optional[int]
    only_in_place: bool = False  # if it could not be undone, it is left out
    turns_allocator: bool = False  # the launch starts with the typed allocator, and goes on with expandable segments

    def steps(self, max_steps: int) -> Optional[int]:
        """Of the real run, given the Trainer's argument. A trial has cut that short, unless a script has set it."""
        return self.max_steps if max_steps in (-1, self.trial_steps) else max_steps


class Message:
    """What can be sent. Its class's name goes with it."""


@dataclass(frozen=True)
class Check(Message):
    """Which changes give the typed gradient."""

    weighting: Optional[str]  # under which the pieces of a batch add up to it: see `WEIGHTINGS`
    by_flags: bool  # the trainer's own smaller batch with more accumulation does
    checkpointing: bool = True
    differences: Mapping[str, float] = field(default_factory=dict)  # relative: pieces, flags, and knobs by name
    inconclusive: Optional[str] = None  # why nothing could be measured, and the adapter's rules decided
    in_lockstep: bool = False  # ranks talk within a micro-batch, so each must run as many as the others
    why_flags_differ: Optional[str] = None  # where no gradient shows it
    training: int = 1  # which of the script's calls of Trainer.train; 0 for an evaluation before any
    savers: Mapping[str, str] = field(default_factory=dict)  # why each must stay off; empty for one that may be used
    vision_names: Optional[Tuple[str, ...]] = None  # the trainer's for its model, closest first; empty for text
    why_whole: Optional[str] = None  # what differed in pieces
    why_evaluation_whole: Optional[str] = None
    moves_buffers: bool = False  # as batch normalisation does, which the trainer's own checkpointing would do twice
    keeps_width: bool = False  # see `Plan`
    gathers: bool = False  # its metrics are of all ranks
    has_collectives: bool = False  # that cannot be left out, even for a comparison
    step: int = 0  # in which a comparison overruled the one before step 1


@dataclass(frozen=True)
class Guard:
    """What the guard in the step may do after an OOM."""

    may_split: bool
    may_split_evaluation: bool
    savers: Tuple[Mapping[str, Any], ...]  # knobs to turn, in order, when one row is too much
    save_to: str  # the folder for a checkpoint of the last good step
    check: Optional[Check] = None  # of an earlier launch, for one that cannot make its own before step 1
    plan: Plan = field(default_factory=Plan)  # to begin with
    fast_parts: Tuple[str, ...] = ()  # with any, it finds the fastest plan before step 1, and needs no supervisor
    rehearses_rollouts: bool = False  # it tries the longest completion of GRPO or GKD before step 1
    packs_rollouts: bool = True  # their pieces run with no padding, if the check allows


@dataclass(frozen=True)
class Hooks(Message):
    """What the probe is to install in a launch."""

    channel: Optional[str] = None
    gpus: Optional[str] = None  # a file that says how much of each card is the command's to use
    gpu_limit: Optional[GpuLimit] = None
    takeover: Optional[Takeover] = None
    tokenised_index: Optional[str] = None
    resume: Optional[Resume] = None
    rehearse: Optional[Rehearse] = None
    is_trial: bool = False  # the launch is thrown away, so nothing in it needs to be undone
    guard: Optional[Guard] = None
    trial_arguments: Mapping[str, Any] = field(default_factory=dict)  # with any, a script ends after its training
    stop_if_only_evaluating: bool = False
    carried: Optional[str] = None  # a folder for what the trainer's checkpoints leave out
    notice: Optional[str] = None  # a file that the supervisor makes at a SIGTERM. With it, the ranks save and stop
    hollow: Optional[str] = None  # a folder for files without data, which take the place of every model's weights


@dataclass(frozen=True)
class Train(Message):
    """The request that ends a rehearsal, and lets the training begin."""

    guard: Guard


@dataclass(frozen=True)
class Reached(Message):
    # "transformers" (its import), "evaluation only", "broken data", "training", "no way back", or "saving" at a SIGTERM
    point: str


@dataclass(frozen=True)
class Rescued(Message):
    """An OOM that the guard caught."""

    step: int  # the last one completed
    evaluation: bool
    traceback: str
    remedy: Optional[str]  # None: there is none left, and the launch is about to fail
    knobs: Mapping[str, Any]  # that it turned
    rows: int  # of the piece that ran out
    training: int
    saves_above: Mapping[str, int] = field(default_factory=dict)  # see `Plan.savers`


@dataclass(frozen=True)
class SavedStep(Message):
    """The last completed one, after an OOM that nothing cures."""

    step: int
    folder: str


@dataclass(frozen=True)
class Stopped(Message):
    """A rank's last word after a SIGTERM."""

    step: int
    error: Optional[str]  # why that step could not be saved


@dataclass(frozen=True)
class Refused(Message):
    """A change that the check stopped, though the launch had been told to make it."""

    step: int  # the last one completed
    knobs: Mapping[str, Any]  # that are as typed again
    reason: str
    training: int


@dataclass(frozen=True)
class Tally(Message):
    """What the guard has done: in one step as it is sent, and in all once they are added up."""

    split: int = 0  # steps
    redone: int = 0
    rows: Optional[int] = None  # the largest batch that is known to fit so far, once an OOM has forced a split
    eval_rows: Optional[int] = None
    step: int = 0
    training: int = 1  # which of the script's calls of Trainer.train
    rank: int = 0


@dataclass(frozen=True)
class Pace(Message):
    """A training's work, at its end: of one rank as it is sent, and of a node's once they are added up."""

    tokens: int  # without padding
    as_typed: int  # with that of the typed batches
    run: int  # with what was left of it
    seconds: float
    recomputed: Optional[float] = None  # the share of the layers' work, where a plan chooses which are checkpointed
    training: int = 1

    def in_words(self) -> str:
        words = f"trained {self.tokens / self.seconds:,.0f} tokens a second"
        if self.run < self.as_typed:
            typed, run = (1 - self.tokens / positions for positions in (self.as_typed, self.run))
            words += f"; {run:.0%} of the positions were padding, against {typed:.0%} as typed"
        if self.recomputed is not None:
            words += f"; {self.recomputed:.0%} of the layers were recomputed, against all under checkpointing"
        return words


@dataclass(frozen=True)
class Fault(Message):
    """Our own check or guard failed, and the run goes on without it."""

    part: str
    traceback: str


@dataclass(frozen=True)
class Unguarded(Message):
    reason: str


@dataclass(frozen=True)
class Resolved(Message):
    """What a Trainer really got, at each call of its `train`."""

    settings: Mapping[str, Any]
    ranks: int
    output_dir: str


@dataclass(frozen=True)
class Attached(Message):
    ranks: int


@dataclass(frozen=True)
class Progress(Message):
    text: str


@dataclass(frozen=True)
class Surveyed(Message):
    """A rank is ready for a request."""

    survey: Survey
    limit: Optional[int]
    peak: int
    expandable_segments: Optional[bool] = None


@dataclass(frozen=True)
class Failed(Message):
    traceback: str
    stage: str  # of the step. Empty: outside any trial
    survived: bool = False  # the training can still follow


@dataclass(frozen=True)
class TookOver(Message):
    """From the swiftguard that takes the place of a shell script's training command, as are the next two."""

    pid: int
    ignores_hangup: bool


@dataclass(frozen=True)
class Line(Message):
    time: float
    text: str
    colour: Optional[str]


@dataclass(frozen=True)
class Ended(Message):
    pid: int
    result: Mapping[str, Any]
    explanation: Optional[Mapping[str, Any]]


class Envelope(NamedTuple):
    message: Message
    node: int = 0
    rank: int = 0
    request: int = 0  # how many its sender had received


def write(envelope: Envelope) -> str:
    kind, values = type(envelope.message).__name__, encode(envelope.message)
    return json.dumps({"format": FORMAT, "kind": kind, **envelope._asdict(), "message": values})


def read(line: str) -> Optional[Envelope]:
    """None if another version of swiftguard wrote it."""
    values = json.loads(line)
    if values.pop("format", None) != FORMAT:
        return None
    kind = {kind.__name__: kind for kind in Message.__subclasses__()}[values.pop("kind")]
    return Envelope(**{**values, "message": decode(kind, values["message"])})
