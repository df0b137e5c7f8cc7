"""Running a step only to see what it would do: its loss, a sketch of each gradient and buffer, and its numbers."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple, Sequence

import torch

from .. import ranks
from ..patches import replaced
from ..protocol import Plan
from ..redo.reach import Path
from ..step.ledger import Change
from ..step.pieces import Cut
from ..step.run import Call, Stepper, Watch, joined
from ..trainers.authors import is_users
from ..weights import modules_of, trained_weights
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
    flat = tensor.detach().reshape(-1)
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


class Observer:
    def __init__(self, stepper: Stepper, progress: Callable[[str], None]) -> None:
        self.stepper = stepper
        self.has_collectives = stepper.adapter.is_sharded  # ones that cannot be left out
        self.has_gathers = False
        self._trainer = trainer = stepper.trainer
        self._progress = progress
        modules = modules_of(trainer)
        names = {id(weight): name for name, weight in trainer.model.named_parameters()}
        self._trained = {names[id(weight)]: weight for weight in trained_weights(trainer) if not stepper.evaluation}
        self._names = {id(module): name for name, module in trainer.model.named_modules()}
        self._layers = linear_layers(modules)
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
        had_none = [weight for weight in self._trained.values() if weight.grad is None]
        with contextlib.ExitStack() as undo:
            undo.callback(self.stepper.snapshot().restore)
            self._gathers = undo.enter_context(ranks.on_its_own(self._trainer))
            undo.enter_context(replaced(self._trainer.callback_handler, callbacks=[]))
            undo.enter_context(replaced(torch.nn.functional, dropout=lambda inputs, *_, **__: inputs))
            for owner, name in self._rates:
                undo.enter_context(replaced(owner, **{name: 0.0}))
            try:
                yield
            finally:
                for weight in had_none:
                    weight.grad = None

    def observe(self, cuts: Sequence[Cut], plan: Plan, calling: Calling, variant: int, scale: float) -> Observation:
        self._progress("checking which changes give the same gradient")
        stepper = self.stepper
        watch = Watch(scale * (_FLOAT16_SCALE if self._trainer.args.fp16 else 1))
        sketches: dict[str, Any] = {}
        start = stepper.snapshot()
        buffers = self._buffers()
        try:
            with contextlib.ExitStack() as stack:
                call = stack.enter_context(calling(cuts))
                gathers = len(self._gathers)
                collectives = ranks.collectives_so_far()
                stack.enter_context(rerounded(self._layers, variant))
                for name, weight in self._trained.items():
                    stack.callback(weight.register_hook(_taking(name, sketches)).remove)
                results = stepper.run_step(cuts, plan, call, watch)
                self.has_gathers |= len(self._gathers) > gathers
                self.has_collectives |= ranks.collectives_so_far() > collectives
            if watch.losses and watch.scale:
                sketches = {name: sketch / watch.scale for name, sketch in sketches.items()}
            after = self._buffers()
            moved = (name for name in after.keys() & buffers.keys() if not after[name].equal(buffers[name]))
            sketches.update({f"the buffer {name}": after[name] - buffers[name] for name in moved})
        finally:
            start.restore()
        changes = watch.changes[0]
        if stepper.evaluation:
            outputs = _outputs(cuts[0], results[0][1])
            return Observation(0.0, stepper.adapter.resolution(), outputs, changes, cuts[0].is_whole)
        resolution = max(map(resolution_of, watch.losses), default=0.0)
        return Observation(float(sum(results)), resolution, sketches, changes, cuts[0].is_whole, len(cuts))

    def _buffers(self) -> dict[str, Any]:
        """The libraries'. The user's own are among the numbers."""
        return {
            f"{self._names[id(module)]}.{name}": sketch_of(buffer)
            for module in self.stepper.buffered
            if id(module) in self._names and not is_users(module)
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.ndim < 2 and name not in module._non_persistent_buffers_set
        }


def _taking(name: str, sketches: dict[str, Any]) -> Callable[[Any], Any]:
    """A hook that leaves zeros in a gradient's place, so that a step under way is not disturbed, under ZeRO too."""

    def take(gradient: Any) -> Any:
        sketches[name] = sketches.get(name, 0) + sketch_of(gradient.to_dense())
        return torch.zeros_like(gradient)

    return take


def _outputs(cut: Cut, results: Sequence[Any]) -> dict[str, Any]:
    places = [place for piece in cut.pieces for place in piece.places]
    whole = joined([result[1:] for result in results], places, 0)
    return {f"output {number}": sketch_of(own) for number, own in enumerate(_tensors_in(whole), start=1)}


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)):
        return [own for item in (value.values() if isinstance(value, dict) else value) for own in _tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


def _is_a_rate(owner: Any, name: str) -> bool:
    value = vars(owner)[name]
    is_named_so = _RANDOM.search(name) or (name == "p" and "Drop" in type(owner).__name__)
    return bool(is_named_so and isinstance(value, (int, float)) and value and not isinstance(value, bool))
