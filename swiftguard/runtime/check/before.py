"""The check: a few short, uneven rows go through the trainer the typed way and each changed way, and are compared."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

import torch

from .. import ranks, shapes
from ..patches import replaced
from ..plan.meters import trained_weights
from ..protocol import Check
from ..redo import oom
from ..redo.snapshot import MOST_SAMPLED, sample_of
from ..step.pieces import IGNORED, WEIGHTINGS, Piece, is_same, run_pieces, weights
from ..trainers.hf import TrainerAdapter
from ..trainers.hf_rows import Source
from .savers import SaverCheck

_LENGTHS = (32, 12, 4)
_LABELS = (32, 3, 1)
_CANDIDATES = 8
_PIXELS, _FRAMES = 112 * 112, 4
_LARGEST_ADAPTER = 1 << 24  # elements of one matrix
_NOISE = 4099  # random numbers, which are repeated; a prime, so that rows differ
_RANDOM = re.compile(r"dropout|drop_prob|drop_path|layerdrop|jitter_noise|neftune_noise_alpha")
_FLOAT16_SCALE = 2**-6  # the loss scale starts so high that a first step overflows


class Checker:
    def __init__(self, adapter: TrainerAdapter, progress: Callable[[str], None]) -> None:
        self._adapter, self._trainer, self._progress = adapter, adapter.trainer, progress
        self._trained = trained_weights(self._trainer)
        self._scale = _FLOAT16_SCALE if self._trainer.args.fp16 else 1.0
        self.has_collectives = adapter.is_sharded  # ones that cannot be left out
        self._has_gathers = False
        self.fault: str | None = None

    def check(self, source: Source | None) -> Check:
        """Ranks may differ by rounding, or by an OOM, so all take the verdict that allows least."""
        try:
            with ranks.on_its_own(self._trainer) as self._gathers, self._prepared():
                own = self._compare(source or self._adapter.rows(self._trainer.get_train_dataloader()))
        except Exception as error:
            if self._adapter.is_sharded:  # the other ranks are waiting in this one's step
                raise
            is_oom = oom.is_oom(error, self._trainer.args.device)
            self.fault = None if is_oom else oom.described(error)
            own = self._adapter.by_rule("there was no memory for it" if is_oom else "it failed")
        self._trainer.model.zero_grad()
        own = replace(own, in_lockstep=own.in_lockstep or self.has_collectives or self._has_gathers)
        found: list[Check] = ranks.from_all(own)
        return replace(
            found[0],
            weighting=own.weighting if all(other.weighting == own.weighting for other in found) else None,
            by_flags=all(other.by_flags for other in found),
            checkpointing=all(other.checkpointing for other in found),
            in_lockstep=any(other.in_lockstep for other in found),
            savers={name: max(other.savers[name] for other in found) for name in own.savers},
        )

    def _compare(self, source: Source) -> Check:
        adapter, (rows, is_repeatable) = self._adapter, self._rows(source)
        tolerance, everything = self._tolerance(), range(len(rows))
        classes = getattr(getattr(self._trainer.model, "config", None), "num_labels", 2)
        relabel = _uneven_labels(source.collate(rows), len(rows), classes)

        def batch(places: Sequence[int] = everything) -> Any:
            return relabel(source.collate([rows[place] for place in places]), places)

        def whole() -> Any:
            return self._run([batch()])

        typed = whole()
        if len(rows) < 2 or not typed.isfinite().all() or not typed[1:].any():
            return adapter.by_rule("the typed gradient is zero or not finite")
        if _difference(whole(), typed) > tolerance / 2:
            return adapter.by_rule("the typed gradient is not repeatable")
        singles = [batch([place]) for place in everything]
        # At half weight, so that a step which does not take its weight through accelerate is found out.
        parts = [2 * self._run([batch()], Piece(single, 0.5)) for single in singles]
        sums = {name: _weighted(parts, weights(name, singles, [1] * len(rows))) for name in WEIGHTINGS}
        weighting = min(sums, key=lambda name: max(_difference(sums[name], typed), tolerance / 10))
        differences = {"pieces": _difference(sums[weighting], typed), "flags": _difference(self._run(singles), typed)}
        # A difference says nothing unless the gradient is the loss's at all. Sharded ranks could not part ways here.
        if min(differences.values()) > tolerance and not adapter.is_sharded:
            halved = self._run([batch()], Piece(batch(), 0.5))
            if _difference(2 * halved, typed) > tolerance:
                return adapter.by_rule("the typed gradient does not follow the loss")
        if not adapter.is_checkpointing and not adapter.why_irreversible():
            differences["checkpointing"] = self._with_checkpointing(lambda: _difference(whole(), typed))
            if differences["checkpointing"] > tolerance:
                with contextlib.suppress(Exception):  # a model that does not have it
                    adapter.apply({"checkpointing": False})
        is_tied = adapter.balances_experts() or _is_added_aside(self._run([batch()], Piece(batch(), 0.0)), typed)
        savers = SaverCheck(
            adapter,
            batch(),
            lambda: _difference(whole(), typed),
            tolerance,
            balances_experts=is_tied,
            has_collectives=self.has_collectives,
        )
        savers.run()
        differences.update(savers.differences)
        can_be_cut = is_repeatable and not is_tied and not adapter.why_unguarded()
        return Check(
            weighting if differences["pieces"] <= tolerance and can_be_cut else None,
            differences["flags"] <= tolerance and not is_tied,
            differences.get("checkpointing", 0) <= tolerance,
            {name: float(f"{value:.2g}") for name, value in differences.items()},
            savers=savers.reasons,
        )

    def _with_checkpointing(self, compare: Callable[[], float]) -> float:
        try:
            self._adapter.apply({"checkpointing": True})
            return compare()
        except Exception as error:  # a model may not have it, or lose its gradients under it
            if oom.is_oom(error, self._trainer.args.device):
                raise
            return 1.0

    def _tolerance(self) -> float:
        args, types = self._trainer.args, {weight.dtype for weight in self._trainer.model.parameters()}
        if args.bf16 or torch.bfloat16 in types:
            return 0.1
        if args.fp16 or torch.float16 in types:
            return 0.03
        return 0.01 if args.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32 else 0.001

    def _rows(self, source: Source) -> tuple[list[Any], bool]:
        """Three that differ in length and labels, and whether fetching a row again gives the same."""
        indices = sorted({len(source) * place // _CANDIDATES for place in range(_CANDIDATES)})
        with self._adapter.capped(_PIXELS, _FRAMES):
            known = list(filter(None, map(source.measure, indices)))
            known = [shape for shape in known if shape.supervised] or known  # audio and images may have no tokens
            known = sorted(known, key=lambda shape: shape.length)[: _CANDIDATES - 2]
            known.sort(key=lambda shape: -shape.supervised)
            chosen = dict.fromkeys(known[place].index for place in (0, len(known) // 2, -1))
            rows, again = ([source.item(index) for index in chosen] for _ in range(2))
        is_repeatable = not source.is_stream and is_same(source.collate(rows), source.collate(again))
        return list(map(shapes.shortened, rows, _LENGTHS, _LABELS)), is_repeatable

    def _run(self, batches: list[Any], instead: Piece | None = None) -> Any:
        """The loss and a sample of the gradient of one step. A piece is run `instead`, with that step's token count."""
        self._progress("checking which changes give the same gradient")
        trainer, found = self._trainer, {}  # type: ignore[var-annotated]

        def keep(place: int) -> Callable[[Any], None]:
            def hook(gradient: Any) -> None:
                found[place] = found.get(place, 0) + sample_of(gradient).float()

            return hook

        trainer.model.zero_grad()
        trainer.args.gradient_accumulation_steps = len(batches)
        batches, counts = self._adapter.fetch(batches)
        pieces = [
            Piece(inputs, weight * self._scale) for inputs, weight in ([instead] if instead else map(Piece, batches))
        ]
        gathers, collectives = len(self._gathers), ranks.collectives_so_far()
        with contextlib.ExitStack() as hooks:
            for place, weight in enumerate(self._trained):
                hooks.callback(weight.register_hook(keep(place)).remove)
            losses = run_pieces(trainer, lambda inputs: self._adapter.step(inputs, counts, is_last=False), pieces)
        self._has_gathers |= len(self._gathers) > gathers
        self.has_collectives |= ranks.collectives_so_far() > collectives
        vector = torch.zeros(1 + len(self._trained) * MOST_SAMPLED)
        vector[0] = float(sum(losses))
        for place, sample in found.items():
            vector[1 + place * MOST_SAMPLED :][: len(sample)] = sample.cpu()
        return vector

    @contextlib.contextmanager
    def _prepared(self) -> Iterator[None]:
        """Dropout is off, and adapters are off their zero start, at which half of them get no gradient."""
        trainer, noise = self._trainer, torch.randn(_NOISE, generator=torch.Generator().manual_seed(0)) * 0.02
        models = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
        modules = [module for model in models for module in model.modules()]
        with contextlib.ExitStack() as undo:
            undo.enter_context(replaced(trainer.args, gradient_accumulation_steps=1))
            for owner in (
                *modules,
                *(module.config for module in modules if hasattr(vars(module).get("config"), "to_dict")),
            ):
                for name, value in list(vars(owner).items()):
                    is_rate = _RANDOM.search(name) or (name == "p" and "Drop" in type(owner).__name__)
                    if is_rate and isinstance(value, (int, float)) and value and not isinstance(value, bool):
                        undo.enter_context(replaced(owner, **{name: 0.0}))
            for weight in self._trained:
                data = getattr(weight, "ds_tensor", weight).data  # ZeRO-3 keeps only a shard
                is_adapter = len(getattr(weight, "ds_shape", weight.shape)) > 1 and data.numel() <= _LARGEST_ADAPTER
                if is_adapter and not sample_of(data).any() and not data.any():
                    undo.callback(data.copy_, torch.zeros((), dtype=data.dtype).expand(data.shape))
                    data.copy_(noise.to(data).repeat(data.numel() // len(noise) + 1)[: data.numel()].view(data.shape))
            yield


def _uneven_labels(sample: Any, rows: int, classes: int) -> Callable[[Any, Sequence[int]], Any]:
    """Gives each row of a collated batch a class or a label count of its own. With equal ones, any weighting agrees."""
    labels = sample.get("labels")
    has_one_for_each = torch.is_tensor(labels) and labels.dtype == torch.long and labels.shape[:1] == (rows,)
    are_classes = has_one_for_each and labels.ndim == 1
    may_be_ignored = has_one_for_each and labels.ndim == 2 and bool((labels == IGNORED).any())

    def relabel(batch: Any, places: Sequence[int]) -> Any:
        if are_classes:
            batch["labels"] = labels.new_tensor([(0, 1, max(classes - 1, 0))[place] for place in places])
        elif may_be_ignored:
            to_the_end = (batch["labels"] != IGNORED).flip(1).cumsum(1).flip(1)
            most = labels.new_tensor([[_LABELS[place]] for place in places])
            batch["labels"] = batch["labels"].masked_fill(to_the_end > most, IGNORED)
        return batch

    return relabel


def _is_added_aside(weightless: Any, typed: Any) -> bool:
    """Whether a layer adds a gradient that is no part of the loss, as some routers do. Each piece would add it anew.

    It is too small to show in a comparison, but is all that is left of a loss with weight 0. If most is left, the
    step does not take that weight.
    """
    return bool(0 < weightless[1:].norm() < typed[1:].norm() / 2)


def _weighted(parts: list[Any], factors: list[float]) -> Any:
    return sum(part * factor for part, factor in zip(parts, factors))


def _difference(found: Any, typed: Any) -> float:
    """Relative: the larger of the loss's and the gradient's."""
    of_the_loss = abs(found[0] - typed[0]) / abs(typed[0]).clamp(min=1e-6)
    of_the_gradient = (found[1:] - typed[1:]).norm() / typed[1:].norm()
    return float(torch.stack([of_the_loss, of_the_gradient]).nan_to_num(1.0, 1.0).max())
