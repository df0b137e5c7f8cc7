"""Where the probe meets transformers.Trainer."""

from __future__ import annotations

import contextlib
import os
import traceback
from typing import Any, Callable, Iterator

from ..patches import after_import, arguments_among, replaced, wrap
from ..protocol import Fault, Hooks, Reached, Resume
from ..trainers import adapter_for
from ..trainers.hf import TrainerAdapter
from .channel import Channel


def attach(hooks: Hooks, folder: str) -> None:
    channel, has_resumed, trainings = Channel(folder), False, 0
    checkpointing: dict[int, bool] = {}

    def construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = arguments_among(args, kwargs)
        for name, value in hooks.trial_arguments.items():
            if hasattr(arguments, name):
                setattr(arguments, name, value)
        original(trainer, *args, **kwargs)
        # ms-swift clears the argument once it has switched checkpointing on by itself.
        checkpointing[id(trainer)] = bool(trainer.args.gradient_checkpointing)

    def checkpoint_for(trainer: Any, asked: Any, resume: Resume) -> Any:
        """Many scripts never pass their flag on, some look for a checkpoint, and some give it to any Trainer."""
        nonlocal has_resumed
        if not has_resumed and resume.owner in (None, os.path.abspath(trainer.args.output_dir)):
            has_resumed = True
            return resume.path or None
        return resume.typed if str(asked) == resume.path else asked

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal trainings
        trainings += 1
        if hooks.resume:
            asked = args[0] if args else kwargs.pop("resume_from_checkpoint", None)
            args = (checkpoint_for(trainer, asked, hooks.resume), *args[1:])
        with contextlib.ExitStack() as undo:
            with _own_work(channel):
                adapter = adapter_for(trainer, checkpointing.get(id(trainer), False))
                channel.send(adapter.resolved())
                if hooks.resume:
                    adapter.keep_the_order_on_resume()
                _start_before_step_one(adapter, channel, hooks, trainings, undo)
            result = original(trainer, *args, **kwargs)
        if hooks.trial_arguments:  # what a script does next is to save or upload the trial's model
            raise SystemExit(0)
        return result

    def evaluate(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.train_dataset is None:  # this is the script's work itself, which belongs in the real run
            channel.send(Reached("evaluation only"))
            raise SystemExit(0)
        return original(trainer, *args, **kwargs)

    def patch(module: Any) -> None:
        channel.try_to_send(Reached("transformers"))
        wrap(module.Trainer, "__init__", construct)
        wrap(module.Trainer, "train", train)
        if hooks.stop_if_only_evaluating:
            wrap(module.Trainer, "evaluate", evaluate)
            wrap(module.Trainer, "predict", evaluate)

    after_import("transformers.trainer", patch)


@contextlib.contextmanager
def _own_work(channel: Channel) -> Iterator[None]:
    """A fault in it must not cost the run."""
    try:
        yield
    except Exception:
        channel.try_to_send(Fault("probe", traceback.format_exc()))


def _start_before_step_one(
    adapter: TrainerAdapter, channel: Channel, hooks: Hooks, training: int, undo: contextlib.ExitStack
) -> None:
    handler = adapter.trainer.callback_handler
    original = handler.on_train_begin

    def begin(*args: Any, **kwargs: Any) -> Any:
        with _own_work(channel):
            from .start import Start

            Start(adapter, channel, hooks, training, undo).prepare(lambda: original(*args, **kwargs))
        return original(*args, **kwargs)

    if hooks.is_trial:
        handler.callbacks = [c for c in handler.callbacks if not type(c).__module__.startswith("transformers.integr")]
    undo.enter_context(replaced(handler, on_train_begin=begin))
