"""What the supervisor and the probe say to each other. Python 3.8 evaluates these annotations."""

from dataclasses import dataclass, field
from typing import Mapping, Optional, Tuple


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


Batch = Tuple[Row, ...]


@dataclass(frozen=True)
class Split:
    """The training or the evaluation data, as the probe found it."""

    size: int
    worst: Mapping[int, Tuple[Batch, ...]]  # for each micro-batch size, the heaviest batches that the run can meet
    rows: Tuple[Row, ...]  # one of each shape, longest first; their counts add up to `size`
    sample: Tuple[Row, ...]  # ordinary windows of the run; empty for the evaluation
    image_areas: Mapping[int, int] = field(default_factory=dict)  # pixels to number of images
    sampled: bool = False  # only a part of the data could be seen
    counted_above: int = 0  # rows longer than this were measured, shorter ones may be estimates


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


@dataclass(frozen=True)
class Measure:
    """One batch through the model. The tuples have two entries for each device: the loss, and the rest of the step."""

    batch: Batch
    evaluation: bool
    peaks: Tuple[int, ...]
    resident: Tuple[int, ...]  # in use before the forward pass
    logits: Tuple[int, ...]  # the share of the peak that the logits and the loss took
    seconds: float
    excesses: Tuple[int, ...] = ()  # see `Outcome.excess`
