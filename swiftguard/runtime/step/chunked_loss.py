"""The saver that gives a trainer `LazyLogits`, and what is known of the positions that trainers read."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Iterator

import torch

from ..patches import replaced
from ..shapes import IGNORED
from ..shared.plan import CHUNK
from ..trainers.authors import package_of, runs_users_code
from . import distillation
from .logits import LazyLogits, as_now
from .saver import Patch, Saver, is_hooked
from .slices import positions_in


class ChunkedLoss(Saver):
    name = "chunked_loss"
    why_unused = "the model makes its logits in no output layer that can be run in slices"
    least_tokens = CHUNK
    _read: Any = None  # a mask of the positions that the running `compute_loss` reads. None: any

    @classmethod
    def why_not(cls, trainer: Any, *, balances_experts: bool) -> str:
        return "" if hasattr(torch, "get_autocast_dtype") else "its torch is older than 2.4"

    def patches(self, model: Any) -> Iterator[Patch]:
        head = head_of(model)
        if head is None or self._step.keeps_logits:
            return
        yield head, "_call_impl", functools.partial(self._head, head)  # outside the module's hooks
        trainer = self._step.trainer
        # These work on all positions and then mask some, which no single operation shows.
        for package, name, wrapper in (
            ("swift", "get_per_token_logps", self._log_probabilities),
            ("swift", "_compute_acc", self._accuracy),
            ("trl", "compute_loss", self._loss_of_trl),
            ("swift", "_compute_jsd_loss", functools.partial(self._distilled, distillation.of_swift)),
            ("swift", "generalized_jsd_loss", functools.partial(self._distilled, distillation.of_swift3)),
            ("trl", "generalized_jsd_loss", functools.partial(self._distilled, distillation.of_trl)),
        ):
            if package_of(getattr(trainer, name, None)) == package:
                yield trainer, name, wrapper
        for file in {sys.modules.get(kind.__module__) for kind in type(trainer).__mro__}:
            if package_of(getattr(file, "entropy_from_logits", None)) in ("trl", "swift"):
                yield file, "entropy_from_logits", self._entropy

    def _head(self, head: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step = self._step
        least = 0 if step.gathers_weights else min(CHUNK, step.chunking.size)
        is_long = len(args) == 1 and not kwargs and positions_in(args[0]) > least
        is_plain = type(head) is torch.nn.Linear and "forward" not in vars(head)
        if not is_long or (step.gathers_weights and not is_plain):
            return call(*args, **kwargs)
        (hidden,) = args
        weights: Any = None if any(weight.requires_grad for weight in head.parameters()) else ()
        if step.gathers_weights:  # ranks differ in their number of slices, so those run on a copy of the weights
            with replaced(head, forward=lambda own: (own.view_as(own), *map(torch.clone, _weights_of(head)))):
                hidden, *weights = call(hidden)
            call = torch.nn.functional.linear
        elif is_plain and not is_hooked(head):
            # An offloaded teacher leaves the device before its logits are read.
            weights = [own if torch.is_grad_enabled() else own.detach() for own in _weights_of(head)]
            call = torch.nn.functional.linear

        def lazily() -> LazyLogits:
            later = as_now(call, hidden.device.type, list(head.modules()))
            logits = LazyLogits.of(hidden, later, weights, step.chunking, self._or_as_typed)
            if self._read is not None and self._read.shape == logits.positions.shape:
                logits.wanted = logits.only_at(self._read)
            self._note_its_use()
            return logits

        return self._or_as_typed(lazily, lambda: call(hidden, *weights or ()))

    def _log_probabilities(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logits, labels, ignored, *_ = *args[:3], *[kwargs.get("label_pad_token_id", IGNORED)] * 3
        if not _is_lazy_at(logits, labels):
            return original(*args, **kwargs)
        with replaced(logits, wanted=logits.only_at(labels != ignored)):
            logits.gather(-1, labels.clamp(min=0)[..., None])  # first, since its pass gives the mean too
            return original(*args, **kwargs)

    def _accuracy(self, original: Callable[..., Any], outputs: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        logits = getattr(outputs, "logits", None)
        template = self._step.trainer.template
        is_shifted = template.is_encoder_decoder or getattr(template, "sequence_parallel_size", 1) > 1
        if is_shifted or not _is_lazy_at(logits, labels):
            return original(outputs, labels, *args, **kwargs)
        with replaced(logits, wanted=logits.only_at(labels.roll(-1, -1) != IGNORED)):  # type: ignore[union-attr]
            return original(outputs, labels, *args, **kwargs)

    def _distilled(self, sliced: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._or_as_typed(lambda: sliced(original, *args, **kwargs), lambda: original(*args, **kwargs))

    def _entropy(self, original: Callable[..., Any], logits: Any, *args: Any, **kwargs: Any) -> Any:
        """ms-swift builds a graph for it, and then only logs it or compares it with a threshold."""
        has_gradient = torch.is_grad_enabled() and logits.requires_grad and package_of(original) != "swift"
        is_a_metric = isinstance(logits, LazyLogits) and not has_gradient
        return logits.metric("entropy").to(logits.dtype) if is_a_metric else original(logits, *args, **kwargs)

    def _loss_of_trl(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._step.trainer
        is_own = self._remembered("own loss", lambda: not runs_users_code(trainer))
        kind = type(trainer).compute_loss.__qualname__ if is_own else ""
        read = None
        if kind == "DPOTrainer.compute_loss" and "completion_mask" in inputs:
            read = inputs["completion_mask"].bool().roll(-1, -1)
        elif kind == "SFTTrainer.compute_loss" and "labels" in inputs and "attention_mask" in inputs:
            labelled = inputs["labels"].roll(-1, -1) != IGNORED
            mask = inputs["attention_mask"].bool()  # its entropy is that of the prompts too
            read = mask | labelled if mask.shape == labelled.shape else None
        with replaced(self, _read=read):
            return original(model, inputs, *args, **kwargs)


def head_of(model: Any) -> Any:
    return getattr(model, "get_output_embeddings", lambda: None)()


def _weights_of(head: Any) -> list[Any]:
    return [weight for weight in (head.weight, head.bias) if weight is not None]


def _is_lazy_at(logits: Any, labels: Any) -> bool:
    return isinstance(logits, LazyLogits) and torch.is_tensor(labels) and labels.shape == logits.positions.shape
