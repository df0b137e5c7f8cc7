"""How a step is run, as data. Python 3.8 evaluates these annotations."""

from dataclasses import dataclass, field, replace
from typing import Any, Iterable, Mapping, NamedTuple, Optional, Tuple

CHUNK = 256  # positions in a slice of the logits. A batch with no more is left alone
TILE = 512  # likewise for an MLP, whose tiles grow with the batch up to `Plan.tile`
ALL_LAYERS = 1 << 20  # of a model whose depth is not known yet


class SaverFacts(NamedTuple):
    place: Optional[int] = None  # among the knobs of the search. None: it is for speed alone, and cures no OOM
    helps_evaluation: bool = False
    is_fast: bool = False  # worth having even where memory is not short
    rests: bool = False  # on batches that fit without it, since it costs time
    is_last_resort: bool = False  # it comes after sharding


# Our own code, which a plan turns on. Each has a subclass of `Saver`, and a knob is made of each.
SAVER_FACTS = {
    "chunked_loss": SaverFacts(40, helps_evaluation=True, is_fast=True),
    "detached_tower": SaverFacts(55, is_fast=True),
    "tiled_mlp": SaverFacts(70, helps_evaluation=True, rests=True),
    "activation_offload": SaverFacts(10, rests=True, is_last_resort=True),
    "lean_adapters": SaverFacts(is_fast=True),
    "fused_layers": SaverFacts(is_fast=True),
    "packing": SaverFacts(),
    "spared_layers": SaverFacts(),
}
PLAN_SAVERS = tuple(name for name in SAVER_FACTS if name not in ("packing", "spared_layers"))  # those two have fields
IN_STEP_SAVERS = tuple(name for name, facts in SAVER_FACTS.items() if facts.place)  # those that the search turns
FOR_SPEED = tuple(name for name in SAVER_FACTS if name not in IN_STEP_SAVERS)  # checked only for a plan that has them
SLOW_SAVERS = tuple(name for name, facts in SAVER_FACTS.items() if facts.rests)
FAST_SAVERS = tuple(name for name, facts in SAVER_FACTS.items() if facts.is_fast)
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
    tile: int = 4096
    attention: bool = False  # sdpa takes the place of eager
    checkpointing: Optional[bool] = None  # None: as the command says
    # The most tokens in a piece at which no layer is checkpointed, and those from which all are. None: always all.
    spared: Optional[Tuple[int, int]] = None
    vision_checkpointing: Optional[bool] = None
    streamed_layers: Optional[int] = None  # whose frozen matrices wait on the host. With any, models load so
    training: int = 1  # the script's call of Trainer.train that it is for

    @property
    def switches(self) -> Tuple[str, ...]:
        """Those that it turns on."""
        fields = (name for name in ("packing", "attention", "checkpointing") if getattr(self, name))
        return (*self.savers, *fields, *(["spared_layers"] if self.spared else []))

    @property
    def changes_steps(self) -> bool:
        """Whether code of ours must run in the training step."""
        return bool(self.budget or self.savers or self.packing or self.checkpointing or self.spared)

    @property
    def fills_memory(self) -> bool:
        """Whether it spends on speed the memory that its settings leave free."""
        return bool(self.spared or (self.budget and self.budget.costs) or self.may_stream_more)

    @property
    def may_stream_more(self) -> bool:
        return self.streamed_layers not in (None, ALL_LAYERS)

    def layers_spared(self, layers: int, tokens: int) -> int:
        """As many as keep `a * tokens + b * tokens * spared` at what it is at both ends."""
        low, high = self.spared or (0, 0)
        if tokens <= low:
            return layers
        return 0 if tokens >= high else layers * low * (high - tokens) // (tokens * (high - low))

    def with_switches(self, knobs: Mapping[str, Any]) -> "Plan":
        """The savers among these knobs are turned on, and checkpointing on or off."""
        return replace(
            self,
            savers={**{name: 0 for name in PLAN_SAVERS if knobs.get(name)}, **self.savers},
            packing=self.packing or bool(knobs.get("packing")),
            attention=self.attention or knobs.get("attention") == "sdpa",
            spared=self.spared or ((0, 0) if knobs.get("spared_layers") else None),
            streamed_layers=self.streamed_layers or (ALL_LAYERS if knobs.get("streamed_layers") else None),
            **{name: knobs[name] for name in ("checkpointing", "vision_checkpointing") if name in knobs},
        )

    def without(self, names: Iterable[str]) -> "Plan":
        """Those of its switches."""
        gone = set(names).intersection(self.switches)
        plan = replace(self, savers={name: above for name, above in self.savers.items() if name not in gone})
        if "checkpointing" in gone:
            plan = replace(plan, checkpointing=False, vision_checkpointing=plan.vision_checkpointing and False)
        if "spared_layers" in gone:
            plan = replace(plan, spared=None)
        return replace(plan, **dict.fromkeys(gone & {"packing", "attention"}, False))  # type: ignore[arg-type]

    def over(self, earlier: "Plan") -> "Plan":
        """All that either changes."""
        own = {name: value for name, value in vars(self).items() if value != getattr(Plan(), name)}
        return replace(earlier, **{**own, "savers": {**earlier.savers, **self.savers}})
