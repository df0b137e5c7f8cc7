"""The next plan after an OOM: smaller pieces, or one more switch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, NamedTuple, Sequence

from .. import ranks
from ..shared.plan import ALL_LAYERS, CHUNK, SLOW_SAVERS, TILE, Plan
from ..step.savers import KINDS, tile_for
from ..trainers.hf import TrainerAdapter
from .meters import room

# With this much more room than at the OOM, its limit no longer holds.
_RECOVERY = 1.1
_LEAST_RECOVERY = 64 << 20


class Remedy(NamedTuple):
    plan: Plan
    words: str
    knobs: Mapping[str, Any] = {}  # that it turns


class Shortfall(NamedTuple):
    """Of the piece that ran out of memory."""

    tokens: int
    half: int | None  # the limit that would cut it in two


class Shortage:
    """The sizes that OOMs have lowered, for as long as memory is that short."""

    def __init__(self, device: Any, *, in_lockstep: bool = False) -> None:
        """Ranks `in_lockstep` must call it alike."""
        self._device = device
        self._in_lockstep = in_lockstep
        self._room = 0
        self._usual: Plan | None = None

    def lowered(self, plan: Plan, tokens: int, *, is_short_here: bool = True) -> Plan:
        """Half a piece would spare more layers, and so take as much, if nothing else were halved."""
        spared = plan.spared and (min(plan.spared[0] // 2, tokens), plan.spared[1] // 2)
        self._room = room(self._device) if is_short_here else self._room
        self._usual = self._usual or plan
        return replace(plan, tokens=tokens, spared=spared)

    def recovered(self, plan: Plan) -> Plan:
        usual = self._usual
        if usual is None:
            return plan
        is_over = int(room(self._device) > self._room * _RECOVERY + _LEAST_RECOVERY)
        if not (ranks.least([is_over], self._device)[0] if self._in_lockstep else is_over):
            return plan
        self._usual = None
        self._room = 0
        return replace(plan, tokens=usual.tokens, spared=plan.spared and usual.spared)


class Switches:
    """For when a single row is too much."""

    def __init__(self, adapter: TrainerAdapter, offered: Sequence[Mapping[str, Any]]) -> None:
        self._adapter = adapter
        self._left = list(offered)

    def turn_the_next(self, plan: Plan, tokens: int, *, evaluation: bool = False) -> Remedy | None:
        """A piece of so many `tokens` ran out of memory."""
        if plan.spared and not evaluation:
            return Remedy(replace(plan, spared=None), "with every layer checkpointed")
        if plan.may_stream_more:
            return Remedy(replace(plan, streamed_layers=ALL_LAYERS), "with every layer streamed")
        if "chunked_loss" in plan.savers and plan.chunk > CHUNK:
            return Remedy(replace(plan, chunk=CHUNK), "with smaller slices of the logits")
        for name in SLOW_SAVERS:
            if 0 < tokens <= plan.savers.get(name, 0) and self._may_help(name, plan, tokens, evaluation):
                lowered = replace(plan, savers={**plan.savers, name: tokens // 2})
                return Remedy(lowered, f"with {name} on shorter rows too")
        for knobs in self._left:
            turned = plan.with_switches(knobs)
            if turned != plan and all(self._may_help(name, plan, tokens, evaluation) for name in knobs):
                self._left.remove(knobs)
                slow = {name: tokens // 2 for name in SLOW_SAVERS if name in knobs}
                words = " and ".join(value if isinstance(value, str) else name for name, value in knobs.items())
                return Remedy(replace(turned, savers={**turned.savers, **slow}), f"with {words}", knobs)
        if "tiled_mlp" in plan.savers and tile_for(plan, tokens) > TILE:
            return Remedy(replace(plan, tile=TILE), "with smaller tiles")
        return None

    def _may_help(self, name: str, plan: Plan, tokens: int, evaluation: bool) -> bool:
        checkpoints = self._adapter.checkpoints_under(plan)
        kind = KINDS.get(name)
        if kind is None:  # a switch of the model's own
            return name == "attention" or not (evaluation or (name == "checkpointing" and checkpoints))
        is_ready = checkpoints or not kind.needs_checkpointing
        return is_ready and (kind.helps_evaluation or not evaluation) and not 0 < tokens <= kind.least_tokens
