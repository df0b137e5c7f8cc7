"""Setting a Trainer's arguments from outside its script."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterator

from ..patches import after_import, arguments_among, wrap
from ..shared.recipe_plan import SPLIT

_BATCH, _ACCUMULATION = SPLIT
_SHAPE_THE_LOSS = (
    *("loss_type", "label_smoothing_factor", "rpo_alpha", "cpo_alpha", "router_aux_loss_coef", "neftune_noise_alpha"),
    *("top_entropy_quantile", "entropy_coef", "dataloader_drop_last", "group_by_length", "train_sampling_strategy"),
)
# Checkpointing that is on from the start would change both: to the reentrant kind in older versions, and to no search.
AS_REHEARSED: dict[str, Any] = {
    "gradient_checkpointing_kwargs": {"use_reentrant": False},
    "ddp_find_unused_parameters": True,
}
# From transformers 5.23 the Trainer reads only the new name, and the old one is a copy.
RENAMED = {
    name: name.replace("gradient", "activation") for name in ("gradient_checkpointing", "gradient_checkpointing_kwargs")
}


def _with_what_follows(arguments: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """Adds the arguments that were derived from those that change, when the arguments were built."""
    changes = dict(changes)
    if changes.get("gradient_checkpointing") and not getattr(arguments, "deepspeed", None):
        changes.update({name: value for name, value in AS_REHEARSED.items() if getattr(arguments, name, value) is None})
    changes.update({new: changes[old] for old, new in RENAMED.items() if old in changes and hasattr(arguments, new)})
    if _BATCH in changes and getattr(arguments, "steps_per_generation", None):  # it counts micro-batches
        rows = arguments.steps_per_generation * getattr(arguments, _BATCH)
        if rows % changes[_BATCH]:
            raise ValueError(f"a batch of {changes[_BATCH]} does not divide the {rows} rows that are generated at once")
        changes["steps_per_generation"] = rows // changes[_BATCH]
    return changes


@contextlib.contextmanager
def _changed(trainer: Any, arguments: Any, changes: dict[str, Any]) -> Iterator[None]:
    def assign(values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(arguments, name, value)
        trainer._train_batch_size = arguments.train_batch_size  # its own copy, from which it builds the loader
        if getattr(trainer, "_accelerator_accumulates", False):
            trainer.accelerator.gradient_accumulation_steps = getattr(arguments, _ACCUMULATION)

    changes = _with_what_follows(arguments, changes)
    before = {name: getattr(arguments, name) for name in changes}
    assign(changes)
    try:
        yield
    finally:
        assign(before)


def _kind_of(trainer: Any) -> tuple[Any, ...]:
    """What decides whether a smaller batch gives the same gradient. It is kept, since training may wrap the model."""
    parts = (trainer, trainer.model, getattr(trainer, "data_collator", None), trainer.train_dataset)
    options = (getattr(trainer.args, name, None) for name in _SHAPE_THE_LOSS)
    kind = (*map(type, parts), getattr(trainer, "compute_loss_func", None), *options)
    return tuple(vars(trainer).setdefault("_kind_for_overrides", kind))


def override_arguments(values: dict[str, Any], training: int = 1, **own: Any) -> None:
    """Gives `values` to the first Trainer, from that call of `train` on, with the batch and accumulation of `own`.

    Later ones of the same kind get them too, as in a loop over folds. Any other is left alone. They hold only while
    that Trainer works, since the script may go on to build another from the same arguments.
    """
    changes = {name: value for name, value in values.items() if value != own[name]}
    but_the_split = {name: value for name, value in changes.items() if name not in SPLIT}
    most_accumulation = max(own[_ACCUMULATION], values[_ACCUMULATION])
    calls = 0
    searched: tuple[Any, ...] | None = None

    def has_the_split(arguments: Any) -> bool:
        return all(getattr(arguments, name, None) == own[name] for name in SPLIT)

    def construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = arguments_among(args, kwargs)
        if arguments is None and len(args) < 2:  # those that the Trainer would make for itself
            arguments = kwargs["args"] = sys.modules["transformers.trainer"].TrainingArguments("tmp_trainer")
        trainer._takes_overrides = has_the_split(arguments)
        if not trainer._takes_overrides:
            original(trainer, *args, **kwargs)
            return
        # Some versions copy the accumulation into the accelerator here, which only one above 1 can show.
        with _changed(trainer, arguments, changes if values[_ACCUMULATION] == most_accumulation else but_the_split):
            original(trainer, *args, **kwargs)
            copied = getattr(trainer.accelerator, _ACCUMULATION, 1)
            trainer._accelerator_accumulates = copied == most_accumulation > 1

    def is_meant(trainer: Any) -> bool:
        if not (getattr(trainer, "_takes_overrides", False) and has_the_split(trainer.args)):
            return False
        return calls + 1 >= training if searched is None else _kind_of(trainer) == searched

    def work(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        applies = is_meant(trainer) and kwargs.get("trial") is None  # a hyperparameter search sets its own
        with _changed(trainer, trainer.args, changes) if applies else contextlib.nullcontext():
            return original(trainer, *args, **kwargs)

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls, searched
        if is_meant(trainer):
            searched = _kind_of(trainer)
        try:
            return work(original, trainer, *args, **kwargs)
        finally:
            calls += 1

    def patch(module: Any) -> None:
        wrap(module.Trainer, "__init__", construct)
        wrap(module.Trainer, "train", train)
        wrap(module.Trainer, "evaluate", work)
        wrap(module.Trainer, "predict", work)

    after_import("transformers.trainer", patch)


def sync_each_batch() -> None:
    """FSDP then shards the gradients after every micro-batch. Older Trainers ignore accelerate's option for that."""

    def no_sync(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        is_fsdp = accelerator.distributed_type == "FSDP"
        return contextlib.nullcontext() if is_fsdp else original(accelerator, *args, **kwargs)

    after_import("accelerate.accelerator", lambda module: wrap(module.Accelerator, "no_sync", no_sync))
