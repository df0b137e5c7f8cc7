"""Where the probe meets transformers.Trainer. In a real run it only acts before training begins."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable

from .channel import Channel
from .patches import after_import, arguments_among, wrap


def attach(hooks: dict[str, Any]) -> None:
    channel = Channel(hooks["channel"])
    checkpointing: dict[int, bool] = {}

    def construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = arguments_among(args, kwargs)
        for name, value in hooks.get("arguments", {}).items():
            if hasattr(arguments, name):
                setattr(arguments, name, value)
        original(trainer, *args, **kwargs)
        # ms-swift clears the argument once it has switched checkpointing on by itself.
        checkpointing[id(trainer)] = bool(trainer.args.gradient_checkpointing)

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # a report that cannot be made must not cost the run
            channel.send("resolved", **_resolved(trainer, checkpointing.get(id(trainer), False)))
        if "resume" in hooks:
            asked = args[0] if args else kwargs.get("resume_from_checkpoint")
            checkpoint = _checkpoint_for(trainer, asked, hooks["resume"])
            if checkpoint is not asked:
                args = (checkpoint, *args[1:])
                kwargs.pop("resume_from_checkpoint", None)
        if "rehearse" in hooks:
            _rehearse_before_step_one(trainer, channel, hooks, checkpointing.get(id(trainer), False))
        result = original(trainer, *args, **kwargs)
        if hooks.get("stop_after_training"):  # what a script does next is to save or upload the trial's model
            raise SystemExit(0)
        return result

    def evaluate(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.train_dataset is None:  # this is the script's work itself, which belongs in the real run
            channel.send("only_evaluates")
            raise SystemExit(0)
        return original(trainer, *args, **kwargs)

    def patch(module: Any) -> None:
        with contextlib.suppress(OSError):
            channel.send("hooked")
        wrap(module.Trainer, "__init__", construct)
        wrap(module.Trainer, "train", train)
        if hooks.get("stop_if_only_evaluating"):
            wrap(module.Trainer, "evaluate", evaluate)
            wrap(module.Trainer, "predict", evaluate)

    after_import("transformers.trainer", patch)


def _checkpoint_for(trainer: Any, asked: Any, resume: dict[str, Any]) -> Any:
    """Many scripts never pass their flag on, some look for a checkpoint themselves, and some give it to any Trainer."""
    if not resume.get("is_taken") and resume["owner"] in (None, os.path.abspath(trainer.args.output_dir)):
        resume["is_taken"] = True
        return resume["path"]
    return resume["typed"] if str(asked) == resume["path"] else asked


def _rehearse_before_step_one(trainer: Any, channel: Channel, hooks: dict[str, Any], checkpointing: bool) -> None:
    args = trainer.args
    strategy = getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", "no")
    hooks["rehearse"]["evaluates"] |= strategy != "no" or bool(getattr(args, "eval_on_start", False))
    handler = trainer.callback_handler
    handler.callbacks = [
        callback
        for callback in handler.callbacks
        if not type(callback).__module__.startswith("transformers.integrations")
    ]

    def begin(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        from .rehearsal import rehearse

        rehearse(trainer, channel, hooks, checkpointing, lambda: original(*args, **kwargs))

    wrap(handler, "on_train_begin", begin)


def _resolved(trainer: Any, checkpointing: bool) -> dict[str, Any]:
    args = trainer.args
    plugin = getattr(args, "deepspeed_plugin", None) or getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    is_ms_swift = type(trainer).__module__.startswith("swift.")
    by_the_script = not is_ms_swift and getattr(trainer.model, "is_gradient_checkpointing", False)
    return {
        "settings": {
            "batch_size": args.per_device_train_batch_size,
            "grad_accum": args.gradient_accumulation_steps,
            "eval_batch_size": args.per_device_eval_batch_size,
            "checkpointing": bool(checkpointing or by_the_script),
            "zero_stage": int(plugin.zero_stage) if plugin is not None else 0,
        },
        "ranks": args.world_size,
        "output_dir": os.path.abspath(args.output_dir),
    }
