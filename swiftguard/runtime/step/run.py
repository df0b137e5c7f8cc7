"""`run_step`: the only code that runs a step. The check, the rehearsal, the guard and a recipe all come here."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterator, Sequence

import torch

from .. import ranks
from ..patches import replaced
from ..redo.reach import Path, of_a_step
from ..redo.snapshot import MOST_COPIED, Snapshot
from ..shapes import real_tokens_in, tokens_in, width_of
from ..shared.plan import Plan
from ..trainers.authors import package_of, runs_users_code
from ..trainers.hf import TrainerAdapter
from ..weights import modules_of
from .batches import Batch
from .ledger import KEPT, Account, Change
from .mirrored import mirror
from .packing import Packing, follows_the_width
from .pieces import Cut, Piece
from .savers import Savers

Call = Callable[[Any], Any]  # the trainer's own training or prediction step, on these inputs
_TYPED = "tokens as typed"
_RUN = "tokens run"


@dataclass
class Watch:
    """What the check sees of a step. A step that is watched logs nothing, and its numbers are not merged."""

    scale: float = 1.0  # of the loss
    losses: list[Any] = field(default_factory=list)  # as the backward pass got them
    changes: list[dict[Path, Change]] = field(default_factory=list)  # for each batch


class Stepper:
    def __init__(self, adapter: TrainerAdapter, *, evaluation: bool = False) -> None:
        self.adapter = adapter
        self.trainer = trainer = adapter.trainer
        self.evaluation = evaluation
        self.savers = Savers(trainer)
        self.packing = Packing(trainer)
        self.rules: dict[Path, list[str]] = {}  # for each number, those that merged it best in the checks
        self.gathers = False  # those numbers are of all ranks
        self.keeps_logits = False
        self.current: tuple[Cut, Piece] | None = None
        self._tokens: dict[str, Any] = dict.fromkeys(("real", "typed", "run"), 0)
        self.look_again()

    def look_again(self) -> None:
        """Callbacks may add hooks, and a script imports some modules late."""
        modules = modules_of(self.trainer)
        self.reach = of_a_step(self.trainer)
        self.buffered = [module for module in modules if module._buffers]
        self._noisy = [module for module in modules if vars(module).get("neftune_noise_alpha")]
        # TRL logs a mean for each batch, also where no check has seen it do so.
        logs_means = package_of(type(self.trainer).compute_loss) == "trl"
        self._reads_its_batch = bool(self._noisy) or logs_means or follows_the_width(self.trainer)
        # The user's code may change a tensor through `.data`, which its copy on the host would miss.
        self._may_mirror = not runs_users_code(self.trainer)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.reach, self.buffered)

    @property
    def merges_nothing(self) -> bool:
        """Whether all numbers are sums. A mean for each batch depends on which rows share one."""
        return all(rules[0] == KEPT for rules in self.rules.values())

    @property
    def may_regroup(self) -> bool:
        """Whether nothing but the gradient depends on which batch a row came in."""
        return not self._reads_its_batch and self.merges_nothing

    @property
    def tokens(self) -> collections.Counter[str]:
        """Of this rank's finished steps: "real", "typed" with their padding, and "run". It waits for the device."""
        return collections.Counter({name: int(count) for name, count in self._tokens.items()})

    def count(self, batches: Sequence[Batch], cuts: Sequence[Cut], plan: Plan) -> None:
        """Once for each step of the training, however often it was checked or redone."""
        real = sum(real_tokens_in(batch.inputs) for batch in batches)
        padded = sum(tokens_in(piece.inputs) for cut in cuts for piece in cut.pieces)
        self._tokens["real"] += real
        self._tokens["typed"] += sum(tokens_in(batch.inputs) for batch in batches)
        self._tokens["run"] += real if self._packs(plan) and not self.packing.refusal else padded

    def _packs(self, plan: Plan) -> bool:
        return plan.packing and not self.evaluation

    def run_step(self, cuts: Sequence[Cut], plan: Plan, call: Call, watch: Watch | None = None) -> list[Any]:
        """For each batch its loss, or in evaluation that and what each piece gave.

        Only the last piece may reduce the gradients, or make DeepSpeed apply them.
        """
        self.adapter.turn(plan)
        packing = self.packing.patched(is_watched=watch is not None) if self._packs(plan) else contextlib.nullcontext()
        with self.savers.patched(plan, keeps_logits=self.keeps_logits), packing:
            return [self._run_batch(cut, plan, call, watch, is_last=cut is cuts[-1]) for cut in cuts]

    def _run_batch(self, cut: Cut, plan: Plan, call: Call, watch: Watch | None, *, is_last: bool) -> Any:
        noted: dict[str, list[Any]] = {"eval_loss": []}
        logs: list[tuple[Any, ...]] = []
        is_merged = watch is not None or len(cut.pieces) > 1
        account = Account(replace(self.reach, roots={"noted": noted, **self.reach.roots})) if is_merged else None

        def log(values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            logs.append((values, args, kwargs))
            for name, value in values.items():
                noted.setdefault(f"logged {name}", []).append(value)

        results = []
        for piece in cut.pieces:
            self.current = cut, piece
            with replaced(self.trainer, **{"log": log} if is_merged else {}):
                ends = is_last and piece is cut.pieces[-1]
                results.append(self._run_piece(cut, piece, plan, call, watch, is_last=ends))
            if self.evaluation and results[-1][0] is not None:
                noted["eval_loss"].append(results[-1][0])
            if account:
                account.note_a_piece()
        if account:
            self._merge(account, cut, plan, watch)
        for values, args, kwargs in logs if watch is None else ():
            if all(noted[f"logged {name}"] for name in values):
                self.trainer.log({name: noted[f"logged {name}"].pop(0) for name in values}, *args, **kwargs)
        if self.evaluation:
            return next(iter(noted["eval_loss"]), None), results
        return results[0] if cut.is_whole else sum(loss * piece.weight for loss, piece in zip(results, cut.pieces))

    def _merge(self, account: Account, cut: Cut, plan: Plan, watch: Watch | None) -> None:
        counts = {} if cut.is_whole else cut.counts()
        counts[_TYPED] = [tokens_in(cut.batch.inputs)]
        counts[_RUN] = [sum(tokens_in(piece.inputs) for piece in cut.pieces)]
        if self.gathers and watch is None:
            everyones = ranks.from_all(counts)
            counts = {name: list(map(sum, zip(*(own.get(name, counts[name]) for own in everyones)))) for name in counts}
        changes = account.changes(counts, counts.pop(_TYPED)[0] / (counts.pop(_RUN)[0] or 1))
        if watch is not None:
            watch.changes.append(changes)
            return
        for path, change in changes.items():
            rule = self.rule_for(path, change, plan)
            if rule != KEPT and (merged := change.under(rule)) is not None:
                account.settle(path, change, merged)

    def rule_for(self, path: Path, change: Change, plan: Plan) -> str:
        """One that no check has seen is most likely a count, or in a list a mean like the loss.

        An accuracy that was 0 in the checks agreed under every rule. Its own shows once a piece has a hit.
        """
        rules = self.rules.get(path) or [change.rules(plan.weighting or "tokens")[change.start is None]]
        return rules[0] if rules[0] == KEPT else next(filter(change.is_a_ratio_under, rules), rules[0])

    def _run_piece(self, cut: Cut, piece: Piece, plan: Plan, call: Call, watch: Watch | None, *, is_last: bool) -> Any:
        inputs = copy.copy(piece.inputs)
        if piece.places or watch is not None:
            device = self.trainer.args.device
            inputs = sys.modules["accelerate.utils"].send_to_device(inputs, device, non_blocking=device.type == "cuda")
        if self._may_mirror and (self._packs(plan) or "chunked_loss" in plan.savers):
            mirror(inputs, piece.inputs)
        if self._packs(plan):
            self.packing.note_a_piece(piece.inputs)
        if self.evaluation or (cut.is_whole and is_last and watch is None and not plan.checkpointing):
            return call(inputs)
        with self._as_loud_as_typed(cut, piece), self._weighted(piece, plan, watch), self._synced_if(is_last, cut):
            return call(inputs)

    @contextlib.contextmanager
    def _weighted(self, piece: Piece, plan: Plan, watch: Watch | None) -> Iterator[None]:
        usual = self.trainer.accelerator.backward
        factor = piece.weight * (watch.scale if watch else 1)

        def backward(loss: Any, *args: Any, **kwargs: Any) -> Any:
            if watch is not None:
                watch.losses.append(loss)
            # A layer that is run again must not move its running statistics again.
            kept = [(own, own.clone()) for own in self._saved_buffers()] if plan.checkpointing else []
            result = usual(loss if factor == 1 else loss.float() * factor, *args, **kwargs)
            for buffer, before in kept:
                buffer.data.copy_(before)
            return result

        with replaced(self.trainer.accelerator, backward=backward):
            yield

    def _saved_buffers(self) -> Iterator[Any]:
        for module in self.buffered:
            for name, buffer in module._buffers.items():
                is_saved = buffer is not None and name not in module._non_persistent_buffers_set
                if is_saved and buffer.numel() <= MOST_COPIED:  # larger ones are masks, or quantised weights
                    yield buffer

    @contextlib.contextmanager
    def _synced_if(self, is_last: bool, cut: Cut) -> Iterator[None]:
        accelerator = self.trainer.accelerator
        syncs = accelerator.sync_gradients
        # FSDP holds whole gradients until it syncs, so pieces always do. A batch that is redone whole adds up as typed.
        is_as_typed = syncs and cut.is_whole
        is_plain = is_last or self.trainer.is_deepspeed_enabled or (self.adapter.is_fsdp and not is_as_typed)
        accelerator.gradient_state._set_sync_gradients(syncs and is_last)
        try:
            with contextlib.nullcontext() if is_plain else accelerator.no_sync(self.trainer.model_wrapped):
                yield
        finally:
            accelerator.gradient_state._set_sync_gradients(syncs)

    @contextlib.contextmanager
    def _as_loud_as_typed(self, cut: Cut, piece: Piece) -> Iterator[None]:
        """NEFTune divides its noise by the root of the padded length."""
        with contextlib.ExitStack() as undo:
            for module in self._noisy if piece.places else ():
                share = width_of(piece.inputs) / width_of(cut.batch.inputs)
                undo.enter_context(replaced(module, neftune_noise_alpha=module.neftune_noise_alpha * math.sqrt(share)))
            yield


def joined(parts: Sequence[Any], places: Sequence[int], padding: int) -> Any:
    """The outputs of an evaluation's pieces, whose rows had those `places`, as the whole batch would give them."""
    first = parts[0]
    if isinstance(first, (list, tuple)):
        return type(first)(joined(own, places, padding) for own in zip(*parts))
    if isinstance(first, dict):
        return type(first)({key: joined([part[key] for part in parts], places, padding) for key in first})
    if not torch.is_tensor(first) or not first.ndim:
        return first
    if first.ndim == 2:  # generated answers differ in length
        width = max(part.shape[1] for part in parts)
        parts = [torch.nn.functional.pad(part, (0, width - part.shape[1]), value=padding) for part in parts]
    whole = torch.cat(list(parts))
    return whole if list(places) == sorted(places) else whole[torch.tensor(places).argsort()]
