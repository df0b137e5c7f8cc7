"""How a step is run, as data. Python 3.8 evaluates these annotations."""

from dataclasses import dataclass, field, replace
from typing import Any, Mapping, Optional, Tuple

CHUNK, TILE = 256, 512  # positions in a slice of the logits, and of an MLP. A saver leaves a smaller batch alone
SLOW_SAVERS = ("tiled_mlp", "activation_offload")  # they rest on batches that fit without them
IN_STEP_SAVERS = ("chunked_loss", "detached_tower", *SLOW_SAVERS)  # our own code, which a plan turns on
# A loss is already scaled for the whole step, or is a mean over next tokens, all labels, or rows.
WEIGHTINGS = ("scaled", "tokens", "labels", "rows")


@dataclass(frozen=True)
class Budget:
    """The batches that fit, and what it costs to run one more."""

    costs: Tuple[Tuple[int, ...], ...] = ()  # a piece may be as heavy as any of these: see `BatchCost.drivers`
    rows: Optional[int] = None
    overhead: int = 256  # a piece takes as long as this many more tokens would
    regroups: bool = False  # a step's rows are regrouped even where they fit


@dataclass(frozen=True)
class Plan:
    """How a step is run. The default is as typed."""

    weighting: Optional[str] = None  # of pieces. None: a batch stays whole
    budget: Optional[Budget] = None
    tokens: Optional[int] = None  # the most in a piece, since an OOM
    packing: bool = False  # the rows of a piece are joined, with no padding
    keeps_width: bool = False  # a piece has all the padding of its batch
    eval_rows: Optional[int] = None  # the most in a piece of an evaluation's batch
    savers: Mapping[str, int] = field(default_factory=dict)  # each with the tokens up to which a batch runs without it
    chunk: int = CHUNK
    tile: int = TILE
    attention: bool = False  # sdpa takes the place of eager
    checkpointing: Optional[bool] = None  # None: as the command says
    vision_checkpointing: Optional[bool] = None
    training: int = 1  # the script's call of Trainer.train that it is for

    @property
    def switches(self) -> Tuple[str, ...]:
        """Those that it turns on."""
        return (*self.savers, *(name for name in ("packing", "attention", "checkpointing") if getattr(self, name)))

    @property
    def changes_steps(self) -> bool:
        """Whether code of ours must run in the training step."""
        return bool(self.budget or self.savers or self.packing or self.checkpointing)

    def with_switches(self, knobs: Mapping[str, Any]) -> "Plan":
        """The savers among these knobs are turned on, and checkpointing on or off."""
        savers = {**{name: 0 for name in IN_STEP_SAVERS if knobs.get(name)}, **self.savers}
        turned = {name: knobs[name] for name in ("checkpointing", "vision_checkpointing") if name in knobs}
        packing = self.packing or bool(knobs.get("packing"))
        attention = self.attention or knobs.get("attention") == "sdpa"
        return replace(self, savers=savers, packing=packing, attention=attention, **turned)

    def over(self, earlier: "Plan") -> "Plan":
        """All that either changes."""
        own = {name: value for name, value in vars(self).items() if value != getattr(Plan(), name)}
        return replace(earlier, **{**own, "savers": {**earlier.savers, **self.savers}})
