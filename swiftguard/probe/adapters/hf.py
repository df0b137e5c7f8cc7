"""How to get at the data, the switches and the step of any transformers.Trainer."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from typing import TYPE_CHECKING, Any, Iterator, Mapping

from ..protocol import Resolved

if TYPE_CHECKING:
    from .hf_rows import Source


class TrainerAdapter:
    def __init__(self, trainer: Any, checkpointing: bool) -> None:
        """`checkpointing` is what the trainer's arguments said when it was built."""
        self.trainer = trainer
        self._checkpointing = [checkpointing or bool(getattr(trainer.model, "is_gradient_checkpointing", False)), None]

    def resolved(self) -> Resolved:
        args, state = self.trainer.args, self.trainer.accelerator.state
        plugin = getattr(args, "deepspeed_plugin", None) or getattr(state, "deepspeed_plugin", None)
        settings = {
            "batch_size": args.per_device_train_batch_size,
            "grad_accum": args.gradient_accumulation_steps,
            "eval_batch_size": args.per_device_eval_batch_size,
            "checkpointing": self._checkpointing[0],
            "zero_stage": int(plugin.zero_stage) if plugin is not None else 0,
        }
        return Resolved(settings, args.world_size, os.path.abspath(args.output_dir))

    def rows(self, loader: Any) -> Source:
        return self._source_type()(loader, getattr(self._image_processor(), "patch_size", None) or 14)

    def _source_type(self) -> type[Source]:
        from .hf_rows import Source  # it needs numpy and torch, which reporting the settings does not

        return Source

    def train_loader(self, batch_size: int) -> Any:
        usual, self.trainer._train_batch_size = self.trainer._train_batch_size, batch_size
        try:
            return self.trainer.get_train_dataloader()
        finally:
            self.trainer._train_batch_size = usual

    def fetch(self, batches: list[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """A step's batches as the trainer holds them, and the token count that newer versions pass with each."""
        from accelerate.utils import send_to_device  # type: ignore[import-not-found,unused-ignore]

        trainer = self.trainer
        trainer.current_gradient_accumulation_steps = len(batches)
        if not hasattr(trainer, "get_batch_samples"):
            return batches, ()
        # An override may take *args, so the signature is read from transformers' own class.
        base = sys.modules["transformers.trainer"].Trainer
        device = [trainer.args.device] if "device" in inspect.signature(base.get_batch_samples).parameters else []
        on_device = (send_to_device(batch, trainer.args.device) for batch in batches)
        batches, count = trainer.get_batch_samples(on_device, len(batches), *device)
        return batches, (count,)

    def step(self, batch: Any, counts: tuple[Any, ...], *, is_last: bool) -> Any:
        """One micro-batch forward and backward. DeepSpeed applies the optimizer inside the last one."""
        trainer, model = self.trainer, self.trainer.model_wrapped
        trainer.accelerator.gradient_state._set_sync_gradients(is_last)
        if trainer.is_deepspeed_enabled:
            model.set_gradient_accumulation_boundary(is_last)
        syncs = is_last or trainer.is_deepspeed_enabled
        with contextlib.nullcontext() if syncs else trainer.accelerator.no_sync(model):
            return trainer.training_step(model, batch, *counts)

    def gather_state(self) -> None:
        """The part of a save that takes memory."""
        trainer, model = self.trainer, self.trainer.model_wrapped
        gathers = trainer.is_deepspeed_enabled and model.zero_optimization_stage() == 3
        if gathers and model.zero_gather_16bit_weights_on_model_save():
            getattr(trainer, "_fix_zero3_gather_all_parameters", lambda: None)()  # ms-swift skips frozen weights
            trainer.accelerator.get_state_dict(model)
        elif not gathers and not getattr(trainer, "is_fsdp_enabled", False):
            trainer.model.state_dict()

    def _image_processor(self) -> Any:
        return getattr(getattr(self.trainer, "processing_class", None), "image_processor", None)

    def pixels_per_token(self) -> int | None:
        processor = self._image_processor()
        patch, merge = getattr(processor, "patch_size", None), getattr(processor, "merge_size", None)
        return (patch * merge) ** 2 if isinstance(patch, int) and isinstance(merge, int) else None

    def is_padded(self) -> bool:
        flattens = "Flattening" in type(self.trainer.data_collator).__name__
        return not (flattens or getattr(self.trainer.args, "padding_free", False))

    def logits(self) -> str:
        return "all"

    def has_eager_attention(self) -> bool:
        return getattr(getattr(self.trainer.model, "config", None), "_attn_implementation", None) == "eager"

    def apply(self, knobs: Mapping[str, Any]) -> None:
        """Turns the knobs that need no restart, other than the sizes of batches."""
        enabled, vision = knobs["checkpointing"], knobs["vision_checkpointing"]
        vision = self._checkpointing[1] if vision is None else vision
        if enabled != self._checkpointing[0] or self._checkpointing[1] not in (None, vision):
            self._switch_checkpointing(enabled, vision)
        self._checkpointing = [enabled, vision]

    def _switch_checkpointing(self, enabled: bool, vision: bool | None) -> None:
        model = self.trainer.model
        if enabled:
            # DDP that was set up without checkpointing looks for unused weights, which the reentrant kind breaks.
            safe = (
                {"use_reentrant": False}
                if getattr(self.trainer.model_wrapped, "find_unused_parameters", False)
                else None
            )
            options = self.trainer.args.gradient_checkpointing_kwargs or safe
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
        else:
            model.gradient_checkpointing_disable()

    @contextlib.contextmanager
    def pixel_cap(self, pixels: int | None) -> Iterator[None]:
        """While it lasts, rows are encoded with smaller images, where that can be arranged."""
        yield
