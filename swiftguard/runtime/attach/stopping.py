"""After a SIGTERM the ranks stop at the same point, and save the last whole step. A later launch goes on from there.

The usual point is the end of a step, with its logging, evaluation and saving done. A slow step is given up between
two micro-batches, and a slow evaluation between two batches: a snapshot then takes the run back to where it began.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import shutil
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any, Callable, NoReturn

import torch
from torch.utils.data import DataLoader

from .. import ranks
from ..patches import around, around_a_method, replaced
from ..redo import oom
from ..redo.snapshot import Snapshot
from ..shared.protocol import STOPPED_FOLDER, Reached, Stopped
from ..trainers.hf import TrainerAdapter
from .reporter import Reporter
from .sigterm import Sigterm, die

_LEFT_TO_DO = "swiftguard-left-to-do.json"  # in the checkpoint
_SLOW_SECONDS = 2  # of a step that may be given up. Snapshots are taken from half of that, since ranks' times differ


class _GivenUp(BaseException):
    """Out of the micro-batch of a lone rank."""


@dataclass(frozen=True)
class LeftToDo:
    """Of the step in a checkpoint."""

    has_ended: bool = False  # no step is to follow it
    evaluates: bool = False
    saves: bool = False
    is_epochs_end: bool = False  # that evaluation was the epoch's


class Agreement:
    """Where the ranks stop. One key in their store holds the furthest point that any has passed, or the one to stop at.

    So no rank waits for another, and nothing is added to the training's collectives.
    """

    def __init__(self, training: int) -> None:
        self._store = torch.distributed.distributed_c10d._get_default_store() if ranks.are_several() else None
        self._key = f"swiftguard/stop/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{training}"
        self._point = 0
        if self._store is not None:
            self._store.compare_set(self._key, "", "0")
            self._store.add(f"{self._key}/ranks", 1)

    def is_of_all(self) -> bool:
        return self._store is None or self._store.add(f"{self._key}/ranks", 0) == torch.distributed.get_world_size()

    def passing(self, wish: str | None) -> str | None:
        """Takes this rank's wish to stop, if it has one, and gives the first rank's wish once that is due."""
        if self._store is None:
            return wish
        self._point += 1
        found = self._swap(self._point - 1, wish)
        while wish and found.isdecimal():  # another rank is ahead
            found = self._swap(int(found), wish)
        point, _, agreed = found.partition(" ")
        return agreed if agreed and int(point) <= self._point else None

    def _swap(self, passed: int, wish: str | None) -> str:
        assert self._store is not None
        return str(self._store.compare_set(self._key, str(passed), f"{passed + 1} {wish or ''}".strip()).decode())


class Stopper:
    def __init__(
        self,
        adapter: TrainerAdapter,
        reporter: Reporter,
        notice: str,
        snapshot: Callable[[], Snapshot] | None,
        guards_snapshot: Callable[[], Snapshot | None],
    ) -> None:
        """Without `snapshot`, nothing is given up. The guard may have one of this step, where none was taken."""
        self._adapter = adapter
        self._trainer = trainer = adapter.trainer
        self._listener = reporter.listener
        self._snapshot = snapshot
        self._guards_snapshot = guards_snapshot
        self._agreement: Agreement | None = Agreement(reporter.training)
        self._step = began_at = trainer.state.global_step
        self._sigterm = Sigterm(notice, lambda: trainer.state.global_step > began_at, self._interrupt)
        self._is_alone = not (ranks.are_several() or adapter.is_sharded)
        self._is_saved = True  # the trainer's own checkpoint holds all that has been done
        self._is_epochs_end = False
        self._is_wrapping_up = False
        self._is_in_a_micro_batch = False
        self._is_slow = False
        self._step_began = time.monotonic()
        self._way_back: Snapshot | None = None  # to where this step or evaluation began
        self._random_states: Snapshot | None = None
        self._tokens = 0
        self._updates: int | None = None

    def install(self, undo: contextlib.ExitStack) -> None:
        trainer = self._trainer
        undo.enter_context(self._sigterm.held_back())
        undo.enter_context(around(trainer, _maybe_log_save_evaluate=self._wrap_up, _save_checkpoint=self._note_a_save))
        if self._snapshot is not None:
            inner_points = {"on_substep_end": self._after_a_micro_batch, "on_prediction_step": self._after_a_prediction}
            undo.enter_context(around(trainer.callback_handler, **inner_points))
            undo.enter_context(around(trainer, evaluate=self._evaluate))
            if self._is_alone:
                undo.enter_context(around(trainer, training_step=self._micro_batch))

    def _wrap_up(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The loop calls it after each step, and once more at the end of an epoch."""
        trainer, control = self._trainer, self._trainer.control
        self._is_epochs_end = trainer.state.global_step == self._step
        self._is_saved &= self._is_epochs_end and not (control.should_log or control.should_evaluate)
        self._step = trainer.state.global_step
        self._way_back = self._random_states = None
        self._is_wrapping_up = True
        result = original(*args, **kwargs)
        self._is_wrapping_up = False
        self._way_back = None
        if self._is_epochs_end or not _ends_an_epoch(trainer):
            self._after_a_whole_step()
        return result

    def _note_a_save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._is_saved = self._is_wrapping_up and not self._trainer.args.save_only_model
        return result

    def _after_a_whole_step(self) -> None:
        seconds = time.monotonic() - self._step_began
        self._step_began += seconds
        self._is_slow = seconds > _SLOW_SECONDS
        if self._passing(wants_to_stop=self._sigterm.has_come):
            self._stop(LeftToDo(has_ended=self._trainer.control.should_training_stop))
        self._mark(takes_a_snapshot=seconds > _SLOW_SECONDS / 2)

    def _mark(self, *, takes_a_snapshot: bool) -> None:
        if self._snapshot is None:
            return
        self._tokens = getattr(self._trainer.state, "num_input_tokens_seen", 0)
        self._updates = self._updates_so_far()
        with contextlib.suppress(Exception):  # it is then run to its end
            self._way_back = self._snapshot() if takes_a_snapshot else None
            self._random_states = Snapshot(()) if self._is_alone else None

    def _updates_so_far(self) -> int | None:
        """DeepSpeed makes them inside a micro-batch."""
        return self._trainer.model_wrapped.global_steps if self._trainer.is_deepspeed_enabled else None

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_wrapping_up and self._way_back is None:
            self._mark(takes_a_snapshot=True)
        return original(*args, **kwargs)

    def _after_a_prediction(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        control = self._trainer.control
        # Once one of several data sets has been logged, the evaluation cannot be done again.
        if self._is_wrapping_up and control.should_evaluate and self._gives_up(is_slow=True):
            self._stop(LeftToDo(control.should_training_stop, True, control.should_save, self._is_epochs_end))
        return result

    def _after_a_micro_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._gives_up(is_slow=self._is_slow):
            self._stop(LeftToDo())
        return original(*args, **kwargs)

    def _micro_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self._is_in_a_micro_batch = True
            try:
                return original(*args, **kwargs)
            finally:
                self._is_in_a_micro_batch = False
        except _GivenUp:
            pass
        return self._stop(LeftToDo())  # out here, where the activations are free

    def _interrupt(self) -> None:
        if self._is_in_a_micro_batch and self._random_states is not None:
            self._way_back = self._way_back or self._guards_snapshot()
            if self._way_back is not None:
                self._is_in_a_micro_batch = False
                raise _GivenUp

    def _gives_up(self, *, is_slow: bool) -> bool:
        wish = self._passing(wants_to_stop=self._sigterm.is_overdue and is_slow, is_slow=is_slow)
        return wish == "anywhere" and self._way_back is not None and self._updates == self._updates_so_far()

    def _passing(self, *, wants_to_stop: bool, is_slow: bool = False) -> str | None:
        wish = "anywhere" if is_slow or self._is_slow else "after a step"
        try:
            return self._agreement.passing(wish if wants_to_stop else None) if self._agreement else None
        except RuntimeError:  # the store has gone, which the training may not even notice
            self._agreement = None
            return None

    def _stop(self, left: LeftToDo) -> NoReturn:
        state = self._trainer.state
        error = None
        try:
            if not (self._agreement and self._agreement.is_of_all()):
                raise RuntimeError("some of the ranks have a SIGTERM handler of their own")
            self._listener.try_to_send(Reached("saving"))
            if self._way_back is not None:
                for snapshot in filter(None, (self._way_back, self._random_states)):
                    snapshot.restore()
                state.num_input_tokens_seen = self._tokens
            if not self._is_saved or (left.has_ended and state.global_step < state.max_steps):
                self._save(left)
            _wait_for_all()
        except Exception as caught:
            error = oom.described(caught)
        self._listener.try_to_send(Stopped(state.global_step, error))
        die()

    def _save(self, left: LeftToDo) -> None:
        """Under another name, until every rank has written its part."""
        args, name = self._trainer.args, f"checkpoint-{self._trainer.state.global_step}"
        folder = os.path.join(args.output_dir, STOPPED_FOLDER)
        unfinished = os.path.join(folder, "unfinished")
        if args.should_save:
            for old in (unfinished, os.path.join(folder, name)):
                shutil.rmtree(old, ignore_errors=True)
        _wait_for_all()
        try:
            self._trainer.model.zero_grad()
            self._adapter.save_checkpoint(unfinished)
            if args.should_save:
                with open(os.path.join(unfinished, name, _LEFT_TO_DO), "w") as file:
                    json.dump(asdict(left), file)
            _wait_for_all()
            if args.should_save:
                with contextlib.suppress(FileNotFoundError):  # another node shares the folder, and was first
                    os.rename(os.path.join(unfinished, name), os.path.join(folder, name))
            _wait_for_all()
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def take_up(trainer: Any, checkpoint: str, undo: contextlib.ExitStack) -> None:
    """In a launch that resumes: what was left of the checkpoint's step, and no further step if that was the last."""
    left = LeftToDo()
    with contextlib.suppress(FileNotFoundError), open(os.path.join(checkpoint, _LEFT_TO_DO)) as file:
        left = LeftToDo(**json.load(file))
    undo.enter_context(_without_new_seeds(trainer))
    control = trainer.control
    control.should_training_stop |= left.has_ended or trainer.state.global_step >= trainer.state.max_steps
    if left.evaluates:
        trainer._load_rng_state(checkpoint)
        control.should_log = False
        control.should_evaluate = True
        control.should_save = left.saves
        _evaluate_and_save(trainer)
        if not left.is_epochs_end and _ends_an_epoch(trainer):
            trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, control)
            _evaluate_and_save(trainer)
        afterwards = Snapshot(())
        undo.enter_context(replaced(trainer, _load_rng_state=lambda _: afterwards.restore()))
    if control.should_training_stop:  # the Trainer looks at that only after a step
        undo.enter_context(replaced(trainer, get_batch_samples=lambda *_, **__: ([], None)))
        undo.enter_context(replaced(trainer, _maybe_log_save_evaluate=lambda *_, **__: None))
        undo.enter_context(replaced(trainer.callback_handler, on_epoch_end=lambda *_: control))


def _without_new_seeds(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """A loader with persistent workers draws their seed only once. To draw it again would shift all later dropout."""
    has_evaluated = any(name.startswith("eval_") for entry in trainer.state.log_history for name in entry)

    def start(original: Callable[..., Any], loader: Any) -> Any:
        evaluating = getattr(trainer, "_eval_dataloaders", {}).values() if has_evaluated else ()
        loaders = (trainer.callback_handler.train_dataloader, *evaluating)
        earlier = [getattr(own, "base_dataloader", own) for own in loaders]
        if not (loader.persistent_workers and loader in earlier):
            return original(loader)
        state = torch.get_rng_state()
        iterator = original(loader)
        torch.set_rng_state(state)
        return iterator

    return around_a_method(DataLoader, "_get_iterator", start)


def _evaluate_and_save(trainer: Any) -> None:
    """As the loop does, whose arguments differ from version to version."""
    known = {"model": trainer.model_wrapped, "epoch": int(trainer.state.epoch), "start_time": time.time()}
    method = sys.modules["transformers.trainer"].Trainer._maybe_log_save_evaluate
    names = list(inspect.signature(method).parameters)[2:]
    no_loss = torch.zeros((), device=trainer.args.device)  # the running one is kept for the loop's own call
    type(trainer)._maybe_log_save_evaluate(trainer, no_loss, *map(known.get, names))


def _ends_an_epoch(trainer: Any) -> bool:
    control = trainer.control
    return bool(float(trainer.state.epoch).is_integer() or control.should_epoch_stop or control.should_training_stop)


def _wait_for_all() -> None:
    if ranks.are_several():
        torch.distributed.barrier()
