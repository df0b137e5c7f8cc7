"""What a run has counted that the trainer's checkpoints leave out, carried over a restart that swiftguard causes.

That is the running loss, the callbacks' counters, such as early stopping's, and any other number or generator of the
trainer or the script that has moved since the training began.
"""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import pickle
import re
import sys
import time
from dataclasses import replace
from typing import Any, Callable, Iterator

import torch

from ..patches import around
from ..redo.reach import GENERATORS, SEQUENCES, Path, Reach, assign, entries, of_a_step
from ..redo.snapshot import set_state, state_of
from ..shapes import is_stream
from ..step.ledger import is_the_trainings, numbers_in, read
from .reporter import Reporter

_KEPT = 4  # files; a run resumes from one of its newest checkpoints
_SHOWS_PROGRESS = re.compile(r"integrations|Progress|Printer")
_OF_ONE_LAUNCH = {"args", "_tr_loss", "current_flos", "_train_batch_size"}


class Carrier:
    def __init__(self, trainer: Any, reporter: Reporter, folder: str | None) -> None:
        self._trainer = trainer
        self._reporter = reporter
        self._prefix = folder and os.path.join(folder, f"{reporter.training}-{trainer.args.process_index}-")
        self._at_first: dict[Path, Any] = {}
        self._running_loss: Any = None  # since the last one that was logged
        self._earlier_loss = 0.0
        self._earlier_seconds = 0.0
        self._began: float | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(around(sys.modules["transformers.trainer"], speed_metrics=self._speeds))
            if self._prefix:
                wrappers = {"_maybe_log_save_evaluate": self._after_a_step, "_save_checkpoint": self._save}
                undo.enter_context(around(self._trainer, **wrappers))
            yield

    def begin(self, *, resumes: bool) -> None:
        """After the callbacks have begun too. The Trainer's clock starts again, so that no rehearsal is on it."""
        self._began = time.time()
        if not self._prefix:
            return
        self._at_first = self._numbers()
        path = f"{self._prefix}{self._trainer.state.global_step}"
        if resumes and os.path.exists(path):
            with open(path, "rb") as file:
                self._take(**pickle.load(file))

    def _speeds(self, original: Callable[..., Any], split: str, start_time: float, *args: Any, **kwargs: Any) -> Any:
        if split == "train" and self._began is not None:
            start_time = self._began - (self._earlier_seconds if "num_steps" in kwargs else 0)
        return original(split, start_time, *args, **kwargs)

    def _after_a_step(self, original: Callable[..., Any], running_loss: Any, *args: Any, **kwargs: Any) -> Any:
        if self._earlier_loss:
            running_loss += self._earlier_loss
            self._earlier_loss = 0.0
        self._running_loss = running_loss
        try:
            return original(running_loss, *args, **kwargs)
        finally:
            self._running_loss = running_loss.clone()  # the guard may save when half of the next step has been added

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(OSError, pickle.PickleError):  # a full disk must not end the training
            self._write(f"{self._prefix}{self._trainer.state.global_step}")
        return original(*args, **kwargs)

    def _write(self, path: str) -> None:
        trainer = self._trainer
        numbers = {path: own for path, own in self._numbers().items() if _differs(own, self._at_first.get(path))}
        if hasattr(trainer, "_initial_global_step"):  # the mean loss is over the steps since then
            numbers["trainer", "_initial_global_step"] = trainer._initial_global_step
        # A stream is read again from its start, and so draws its numbers again.
        found = () if is_stream(trainer.train_dataset) else self._reach()
        carried = {
            "numbers": numbers,
            "generators": {path: state_of(own) for path, own in found if isinstance(own, GENERATORS)},
            "loss": self._earlier_loss + float(0 if self._running_loss is None else self._running_loss),
            "seconds": self._earlier_seconds + time.time() - (self._began or time.time()),
        }
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.new", "wb") as file:
            pickle.dump(carried, file)
        os.replace(f"{path}.new", path)
        for old in sorted(glob.glob(f"{glob.escape(str(self._prefix))}*"), key=os.path.getmtime)[:-_KEPT]:
            os.remove(old)

    def _take(self, numbers: dict[Path, Any], generators: dict[Path, Any], loss: float, seconds: float) -> None:
        self._earlier_loss = loss
        self._earlier_seconds = seconds
        found = dict(self._reach())
        for path in generators.keys() & found.keys():
            set_state(found[path], generators[path])
        for path, value in numbers.items():
            known = max((length for length in range(len(path)) if path[:length] in found), default=0)
            holder = found.get(path[:known])
            for key in path[known:-1]:  # a table of metrics makes its entries as they are asked for
                holder = holder[key] if isinstance(holder, collections.defaultdict) else None
            if holder is not None:
                _put(holder, path[-1], value, self._trainer.args.device)

    def _reach(self) -> Reach:
        trainer = self._trainer
        reach = of_a_step(trainer)
        callbacks = [own for own in trainer.callback_handler.callbacks if not _SHOWS_PROGRESS.search(str(type(own)))]
        roots = {(type(own).__name__, place): own for place, own in enumerate(callbacks)}
        return replace(reach, roots={**roots, **reach.roots}, apart=frozenset({id(trainer.train_dataset)}))

    def _numbers(self) -> dict[Path, Any]:
        found = {}
        for path, entry in read(self._reach()).items():
            is_list = isinstance(entry.value, SEQUENCES)
            is_plain = not is_list or all(len(numbers_in(item)) for item in entry.value)
            if is_plain and is_the_trainings(path[-1], path[-2]) and _OF_ONE_LAUNCH.isdisjoint(path):
                found[path] = list(entry.value) if is_list else entry.copy
        return found


def _differs(now: Any, before: Any) -> bool:
    return now != before if isinstance(now, bool) else numbers_in(now) != numbers_in(before)


def _put(holder: Any, key: Any, value: Any, device: Any) -> None:
    now = entries(holder).get(key)
    if isinstance(now, SEQUENCES):
        now.clear()
        now.extend(value)
    else:
        assign(holder, key, value.to(getattr(now, "device", device)) if torch.is_tensor(value) else value)
