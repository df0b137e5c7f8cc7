"""The settings that a search may change. Each field of `Settings` is one row of the table `KNOBS`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Flag, IntEnum, auto
from functools import lru_cache, partial, reduce
from math import inf
from operator import or_
from typing import TYPE_CHECKING, Any, Optional, TypeVar

from .plan import FAST_SAVERS, SAVER_FACTS

T = TypeVar("T")

_IN_NO_ARGUMENT = ("expandable_segments", "streamed_layers")  # they hold before the trainer has read any


class Tier(IntEnum):
    SAME_RESULT = 1
    SLOW = 2
    CHANGES_DATA = 3


class Saves(Flag):
    """The memory that a knob saves, and so the OOMs that it may cure."""

    NOTHING = 0
    TRAINING = auto()  # what a training batch takes
    EVALUATION = auto()
    STATE = auto()  # weights, gradients and optimizer state
    VLLM = auto()  # what a colocated vLLM takes, or needs
    BATCHES = TRAINING | EVALUATION


@dataclass(frozen=True)
class Knob:
    name: str
    place: int  # in the order of the search, within its tier
    tier: Tier = Tier.SAME_RESULT
    saves: Saves = Saves.BATCHES
    lower_is_leaner: bool = False
    needs_restart: bool = False  # False: the probe can turn it within a launch
    survives_resume: bool = False
    changes_memory_model: bool = True  # measurements at two of its values are never pooled
    always_in_recipe: bool = False  # False: only where it is in use
    goes_with: str | None = None  # the switch that turns it too, unless it is None
    on: str | None = None  # for a switch whose values are names: the one that saves memory
    is_saver: bool = False  # the probe turns it, and only once the check has passed it
    is_optional: bool = False  # None means that the command has nothing of the kind, to turn or to mention

    def is_leaner(self, new: Any, old: Any) -> bool:
        if self.on:
            return bool(new == self.on != old)
        return (new or inf) < (old or inf) if self.lower_is_leaner else (new or 0) > (old or 0)


def knob(default: Any, **facts: Any) -> Any:
    return field(default=default, metadata=facts)


_size = partial(knob, lower_is_leaner=True, changes_memory_model=False, always_in_recipe=True)
_optional = partial(knob, None, is_optional=True, needs_restart=True)


def _with_the_savers(settings: type[T]) -> type[T]:
    """One that is for speed alone has a name to keep it by, and no value for the search to turn."""
    for name, facts in SAVER_FACTS.items():
        if facts.place:
            tier = Tier.SLOW if facts.is_last_resort else Tier.SAME_RESULT
            saves = Saves.BATCHES if facts.helps_evaluation else Saves.TRAINING
            own = knob(False, place=facts.place, tier=tier, saves=saves, is_saver=True, survives_resume=True)
        else:
            own = _optional(
                place=100, saves=Saves.NOTHING, needs_restart=False, survives_resume=True, changes_memory_model=False
            )
        settings.__annotations__[name] = "bool" if facts.place else "Optional[bool]"
        setattr(settings, name, own)
    return settings


@dataclass(frozen=True)
@_with_the_savers
class Settings:
    """The knobs. Their names are those of the recipe and of `--keep`."""

    batch_size: int = _size(1, place=30, saves=Saves.TRAINING, survives_resume=True)
    grad_accum: int = _size(1, place=31, saves=Saves.NOTHING, survives_resume=True)
    eval_batch_size: int = _size(1, place=10, saves=Saves.EVALUATION, survives_resume=True)
    max_length: Optional[int] = _size(None, place=30, tier=Tier.CHANGES_DATA, needs_restart=True)  # None: the model's
    max_pixels: Optional[int] = _size(None, place=10, tier=Tier.CHANGES_DATA, needs_restart=True)  # None: its family's
    checkpointing: bool = knob(False, place=60, saves=Saves.TRAINING, survives_resume=True, always_in_recipe=True)
    zero_stage: int = knob(0, place=80, saves=Saves.STATE, needs_restart=True, always_in_recipe=True)
    offload: bool = knob(False, place=20, tier=Tier.SLOW, saves=Saves.STATE, needs_restart=True)
    # It cures fragmentation, and changes nothing that is allocated.
    expandable_segments: bool = knob(
        False, place=20, saves=Saves.NOTHING, needs_restart=True, survives_resume=True, changes_memory_model=False
    )
    vision_checkpointing: Optional[bool] = knob(  # None: no vision tower is trained
        None, place=61, saves=Saves.TRAINING, survives_resume=True, goes_with="checkpointing"
    )
    attention: Optional[str] = knob(None, place=50, on="sdpa", is_saver=True, survives_resume=True)  # None: the model's
    max_frames: Optional[int] = _size(  # None: its family's
        None, place=20, tier=Tier.CHANGES_DATA, needs_restart=True, always_in_recipe=False
    )
    # Megatron's: none, selective, partial (of the layers, or of their inputs) or full.
    recompute: Optional[str] = _optional(place=82, on="full", saves=Saves.TRAINING, survives_resume=True)
    tensor_parallel: Optional[int] = _optional(place=84, saves=Saves.BATCHES | Saves.STATE)
    # Whether ms-swift gathers the weights for vLLM a few layers at a time: off or on.
    sync_in_parts: Optional[str] = _optional(place=88, on="on", saves=Saves.NOTHING, survives_resume=True)
    vllm_memory: Optional[float] = _optional(place=90, saves=Saves.VLLM, lower_is_leaner=True, survives_resume=True)
    # off, vllm-only, or on: the trainer also waits in host memory while vLLM is awake, if it can.
    vllm_sleep: Optional[str] = _optional(place=92, on="on", saves=Saves.VLLM, survives_resume=True)
    # When FSDP shards the gradients: each-step, and so keeps them whole while they accumulate, or each-batch.
    gradient_sync: Optional[str] = _optional(
        place=35, on="each-batch", saves=Saves.TRAINING, needs_restart=False, survives_resume=True
    )
    streamed_layers: bool = knob(  # how many is in the plan
        False, place=15, tier=Tier.SLOW, saves=Saves.STATE, needs_restart=True, survives_resume=True
    )
    # Whether ms-swift keeps a teacher in host memory between its passes: off or on.
    teacher_offload: Optional[str] = _optional(
        place=17, on="on", tier=Tier.SLOW, saves=Saves.STATE, survives_resume=True
    )
    if TYPE_CHECKING:  # the savers that the supervisor reads by name
        chunked_loss: bool = False
        tiled_mlp: bool = False

    @property
    def rows_per_step(self) -> int:
        """Rows that one rank takes for an optimizer step."""
        return self.batch_size * self.grad_accum

    @property
    def zero(self) -> tuple[int, bool]:
        """Where weights, gradients and optimizer state are kept."""
        return self.zero_stage, self.offload

    @property
    def data_limits(self) -> tuple[float, ...]:
        return tuple(getattr(self, name) or inf for name in DATA_KNOBS)

    @property
    def split(self) -> tuple[int, int]:
        """How the rows of a step are divided."""
        return self.batch_size, self.grad_accum

    def with_batch(self, batch_size: int) -> Settings:
        """The only way in which the micro-batch changes, so that the rows of a step cannot."""
        grad_accum, remainder = divmod(self.rows_per_step, batch_size)
        if remainder:
            raise ValueError(f"{batch_size} does not divide {self.rows_per_step}")
        return replace(self, batch_size=batch_size, grad_accum=grad_accum)

    def with_tensor_parallel(self, size: int) -> Settings:
        """Fewer ranks then take different rows, so each takes more of a step."""
        factor, remainder = divmod(size, self.tensor_parallel or 1)
        if remainder:
            raise ValueError(f"{size} is no multiple of {self.tensor_parallel}")
        return replace(self, tensor_parallel=size, grad_accum=self.grad_accum * factor)

    def has(self, name: str) -> bool:
        return not KNOBS[name].is_optional or getattr(self, name) is not None

    def with_switch(self, name: str, on: Any) -> Settings:
        others = [row.name for row in _ROWS if row.goes_with == name and getattr(self, row.name) is not None]
        return replace(self, **dict.fromkeys([name, *others], on))

    def switched_on(self, name: str) -> Settings:
        return self.with_switch(name, KNOBS[name].on or True)

    def switches_in_a_step(self, *, on_cuda: bool) -> list[dict[str, Any]]:
        """What the guard can still turn on after an OOM, in the order in which it tries."""
        names = [name for name in KNOBS if name in SAVERS or name == "checkpointing"]
        allocator = ["expandable_segments"] if on_cuda else []
        changes = (self.switched_on(name).changes_from(self) for name in (*allocator, *names))
        return [{name: new for name, (_, new) in change.items()} for change in changes if change]

    def with_values_of(self, other: Settings, names: Iterable[str]) -> Settings:
        return replace(self, **{name: getattr(other, name) for name in names})

    def with_allocator_of(self, other: Settings) -> Settings:
        return replace(self, expandable_segments=other.expandable_segments)

    def with_arguments_of(self, other: Settings) -> Settings:
        return other.with_values_of(self, _IN_NO_ARGUMENT)

    def saves_over(self, other: Settings) -> Saves:
        """The memory of which at least one knob saves more than in `other`."""
        return _saves_over(self, other)

    def is_slower_than(self, other: Settings) -> bool:
        return any(KNOBS[name].tier is Tier.SLOW for name in self.changes_from(other))

    def is_modelled_like(self, other: Settings, where: Saves) -> bool:
        """Whether their measurements of this memory may be pooled."""
        return _are_modelled_alike(self, other, where)

    def trains_like(self, other: Settings) -> bool:
        """Equal but for the allocator, which changes no argument and no result."""
        return self.changes_from(other).keys() <= {"expandable_segments"}

    def asks_like(self, other: Settings) -> bool:
        """Equal in all that the trainer's arguments say."""
        return self.with_arguments_of(other) == self

    def changes_from(self, original: Settings) -> dict[str, tuple[Any, Any]]:
        old = vars(original)
        return {name: (old[name], new) for name, new in vars(self).items() if new != old[name]}


def fast_parts(allows: Callable[..., bool]) -> tuple[str, ...]:
    """Those whose knobs may all be turned."""
    split = ("batch_size", "grad_accum")
    knobs: dict[str, tuple[str, ...]] = {name: (name,) for name in (*FAST_SAVERS, "packing")}
    knobs.update(spared_layers=("spared_layers", "checkpointing"), pieces=split, regrouping=split)
    return tuple(name for name, own in knobs.items() if allows(*own))


# The planner starts anew after each outcome, and asks these two of every candidate and every outcome.
@lru_cache(maxsize=1 << 16)
def _saves_over(ours: Settings, theirs: Settings) -> Saves:
    leaner = (
        KNOBS[name].saves for name, (old, new) in ours.changes_from(theirs).items() if KNOBS[name].is_leaner(new, old)
    )
    return reduce(or_, leaner, Saves.NOTHING)


@lru_cache(maxsize=1 << 16)
def _are_modelled_alike(ours: Settings, theirs: Settings, where: Saves) -> bool:
    changed = (KNOBS[name] for name in MODEL_KNOBS if getattr(ours, name) != getattr(theirs, name))
    return not any(row.saves & (where | Saves.STATE) for row in changed)


_ROWS = [Knob(row.name, **row.metadata) for row in fields(Settings)]
KNOBS: Mapping[str, Knob] = {row.name: row for row in sorted(_ROWS, key=lambda row: (row.tier, row.place))}
DATA_KNOBS = tuple(name for name, row in KNOBS.items() if row.tier is Tier.CHANGES_DATA)
SCALING_KNOBS = ("max_pixels", "max_frames")  # they keep every example and label
SAVERS = tuple(name for name, row in KNOBS.items() if row.is_saver)
MODEL_KNOBS = tuple(name for name, row in KNOBS.items() if row.changes_memory_model)
