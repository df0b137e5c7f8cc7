"""Running a step only to see what it would do: its loss, a sketch of each gradient and buffer, and its numbers."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple, Sequence

import torch

from .. import ranks
from ..patches import replaced
from ..redo.reach import Path, name_of
from ..redo.snapshot import MOST_COPIED
from ..shared.plan import Plan
from ..step.ledger import MOST_ELEMENTS, Change
from ..step.pieces import Cut
from ..step.run import Call, Stepper, Watch, joined
from ..step.savers import head_of
from ..trainers.authors import is_users
from ..trainers.sharding import fsdp2_groups_of, fsdp2_roots_of
from ..weights import models_of, modules_of, shard_of, trained_weights
from .rounding import linear_layers, loss_scale, rerounded, resolution_of

Calling = Callable[[Sequence[Cut]], ContextManager[Call]]  # gives the trainer's own step, ready for these batches

_SKETCH = 1021  # a prime, so that the rows of a matrix do not fall on each other
_RANDOM = re.compile(r"dropout|drop_prob|drop_path|layerdrop|jitter_noise|neftune_noise_alpha")
_FLOAT16_SCALE = 2**-6  # the loss scale starts so high that a first step overflows


class Observation(NamedTuple):
    loss: float
    resolution: float  # see `resolution_of`
    sketches: Mapping[str, Any]  # by the name of the tensor
    changes: Mapping[Path, Change]
    is_whole: bool
    batches: int = 1  # the numbers of several are the trainer's to merge


def sketch_of(tensor: Any) -> Any:
    """Every element is added to one of a few. That is linear, and keeps lengths and angles."""
    flat = shard_of(tensor).detach().to_dense().reshape(-1)
    rows, rest = divmod(len(flat), _SKETCH)
    sketch = flat[: rows * _SKETCH].view(rows, _SKETCH).sum(0, dtype=torch.float32)
    sketch[:rest] += flat[rows * _SKETCH :]
    return sketch


class Side:
    """One way to run some rows. Its first observation is the plain one, and each further one is rounded anew."""

    def __init__(self, observer: Observer, cuts: Sequence[Cut], plan: Plan, calling: Calling) -> None:
        self.plan = plan
        self._run = functools.partial(observer.observe, cuts, plan, calling)
        self._seen: list[Observation] = []

    def take(self, count: int) -> list[Observation]:
        while len(self._seen) < count:
            self._seen.append(self._run(len(self._seen), loss_scale(len(self._seen))))
        return self._seen

    def scaled(self, scale: float) -> Observation:
        return self._run(0, scale)

    @functools.cached_property
    def halved(self) -> Observation:
        return self.scaled(0.5)


class Observer:
    def __init__(self, stepper: Stepper, progress: Callable[[str], None]) -> None:
        self.stepper = stepper
        self.has_collectives = stepper.adapter.is_sharded  # ones that cannot be left out
        self.has_gathers = False
        self.is_settled = False  # all ranks have agreed on those two, and none may change its mind
        self._trainer = trainer = stepper.trainer
        self._progress = progress
        modules = modules_of(trainer)
        names = {id(weight): name for name, weight in trainer.model.named_parameters()}
        self._trained = {names[id(weight)]: weight for weight in trained_weights(trainer) if not stepper.evaluation}
        self._names = {id(module): name for name, module in trainer.model.named_modules()}
        # Scaling the output layer would copy the logits. The noise of the others reaches it anyway.
        heads = [head_of(model) for model in models_of(trainer)]
        self._layers = linear_layers([own for own in modules if own not in heads]) or linear_layers(modules)
        configs = (module.config for module in modules if hasattr(vars(module).get("config"), "to_dict"))
        owners = {id(owner): owner for owner in (*modules, *configs)}
        self._rates = [(owner, name) for owner in owners.values() for name in vars(owner) if _is_a_rate(owner, name)]

    def any_rank(self, holds: object) -> bool:
        """Where the ranks talk within a pass, all must make as many."""
        if not self.has_collectives:
            return bool(holds)
        return not ranks.least([int(not holds)], self._trainer.args.device)[0]

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Dropout is off, no callback or other rank hears of the steps inside, and they leave nothing behind."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.stepper.snapshot().restore)
            self._gathers = undo.enter_context(ranks.on_its_own(self._trainer))
            undo.enter_context(replaced(self._trainer.callback_handler, callbacks=[]))
            undo.enter_context(replaced(torch.nn.functional, dropout=lambda inputs, *_, **__: inputs))
            for owner, name in self._rates:
                undo.enter_context(replaced(owner, **{name: 0.0}))
            yield

    def observe(self, cuts: Sequence[Cut], plan: Plan, calling: Calling, variant: int, scale: float) -> Observation:
        self._progress("checking which changes give the same gradient")
        stepper = self.stepper
        watch = Watch(scale * (_FLOAT16_SCALE if self._trainer.args.fp16 else 1))
        sketches: dict[str, Any] = {}
        start = stepper.snapshot()
        before = {name: own.clone() if own.numel() <= MOST_COPIED else own for name, own in self._state().items()}
        try:
            with contextlib.ExitStack() as stack:
                call = stack.enter_context(calling(cuts))
                gathers = len(self._gathers)
                collectives = ranks.collectives_so_far()
                stack.enter_context(rerounded(self._layers, variant))
                stack.enter_context(self._taking_the_gradients(sketches))
                results = stepper.run_step(cuts, plan, stack.enter_context(self._unlike_twice(call)), watch)
                if not self.is_settled:
                    self.has_gathers |= len(self._gathers) > gathers
                    self.has_collectives |= ranks.collectives_so_far() > collectives
            if watch.losses and watch.scale:
                sketches = {name: sketch / watch.scale for name, sketch in sketches.items()}
            for name, now in self._state().items() if before else ():
                kept = before.get(name, now)
                if kept is not now and kept.shape == now.shape and not kept.equal(now):
                    sketches[f"the buffer {name}"] = sketch_of(now) - sketch_of(kept)
        finally:
            start.restore()
        changes = watch.changes[0]
        if stepper.evaluation:
            outputs = _outputs(cuts[0], results[0][1])
            return Observation(0.0, stepper.adapter.resolution(), outputs, changes, cuts[0].is_whole)
        resolution = max(map(resolution_of, watch.losses), default=0.0)
        return Observation(float(sum(results)), resolution, sketches, changes, cuts[0].is_whole, len(cuts))

    def _state(self) -> dict[str, Any]:
        """The libraries' buffers, and the user's tensors that are too large to be among the numbers."""
        buffers = {
            f"{self._names[id(module)]}.{name}": buffer
            for module in self.stepper.buffered
            if id(module) in self._names and not is_users(module)
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }
        tensors = ((path, own) for path, own in self.stepper.reach if type(own) is torch.Tensor and not own.is_meta)
        return {**buffers, **{name_of(path): own for path, own in tensors if own.numel() > MOST_ELEMENTS}}

    @contextlib.contextmanager
    def _taking_the_gradients(self, sketches: dict[str, Any]) -> Iterator[None]:
        """As the optimizer would find them, since a step may read or clip them. ZeRO takes them away sooner."""
        usual = [(weight, weight.grad) for weight in self._trained.values()]
        with contextlib.ExitStack() as undo:
            if self._trainer.is_deepspeed_enabled:
                for name, weight in self._trained.items():
                    undo.callback(weight.register_hook(_taking(name, sketches)).remove)
                yield
                return
            for group in (own for root in fsdp2_roots_of(self._trainer) for own in fsdp2_groups_of(root)):
                undo.enter_context(replaced(group, reduce_grads=True, all_reduce_grads=True))  # or none would show
            for weight, gradient in usual:
                undo.callback(setattr, weight, "grad", gradient)
                weight.grad = None
            yield
            sketches.update({name: sketch_of(own.grad) for name, own in self._trained.items() if own.grad is not None})

    @contextlib.contextmanager
    def _unlike_twice(self, call: Call) -> Iterator[Call]:
        """Dropout makes two passes over the same rows differ, and a loss may be made of that. So they still differ."""
        embedding = _embedding_of(self._trainer.model) if self._rates else None
        seen: list[Any] = []

        def perturbed(_: Any, inputs: tuple[Any, ...], output: Any) -> Any:
            if not (inputs and torch.is_tensor(inputs[0]) and torch.is_tensor(output) and torch.is_grad_enabled()):
                return None
            is_repeated = any(inputs[0].equal(earlier) for earlier in seen)
            seen.append(inputs[0])
            return output * (torch.arange(output.shape[-1], device=output.device) % 5 > 0) if is_repeated else None

        def anew(inputs: Any) -> Any:
            seen.clear()
            return call(inputs)

        with embedding.register_forward_hook(perturbed) if embedding is not None else contextlib.nullcontext():
            yield anew


def _embedding_of(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return next((module for module in model.modules() if not any(module.children())), None)


def _taking(name: str, sketches: dict[str, Any]) -> Callable[[Any], Any]:
    """A hook that leaves zeros in a gradient's place, so that nothing of it reaches the optimizer."""

    def take(gradient: Any) -> Any:
        sketches[name] = sketches.get(name, 0) + sketch_of(gradient)
        return torch.zeros_like(gradient)

    return take


def _outputs(cut: Cut, results: Sequence[Any]) -> dict[str, Any]:
    places = [place for piece in cut.pieces for place in piece.places]
    whole = joined([result[1:] for result in results], places, 0)
    tensors = (own.nan_to_num(0, 0, 0) for own in _tensors_in(whole))  # logits may be masked with infinities
    return {f"output {number}": sketch_of(own) for number, own in enumerate(tensors, start=1)}


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)):
        return [own for item in (value.values() if isinstance(value, dict) else value) for own in _tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


def _is_a_rate(owner: Any, name: str) -> bool:
    value = vars(owner)[name]
    is_named_so = _RANDOM.search(name) or (name == "p" and "Drop" in type(owner).__name__)
    return bool(is_named_so and isinstance(value, (int, float)) and value and not isinstance(value, bool))
