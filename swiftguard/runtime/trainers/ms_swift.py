"""What ms-swift's trainers and templates do differently."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from typing import Any, Callable, Iterator

from ..patches import wrap
from .hf import TrainerAdapter

_KEEP_FEWER_LOGITS = ("Seq2SeqTrainer", "DPOTrainer", "KTOTrainer")
_FRAME_CAPS = ("video_segments", "max_num_frames", "nframes", "num_frames")  # of a template


class SwiftAdapter(TrainerAdapter):
    def _checkpointing_as_launched(self) -> tuple[bool, bool | None]:
        is_on = getattr(self.trainer, "_was_built_to_checkpoint", False)
        return is_on, getattr(self.trainer.args, "vit_gradient_checkpointing", None)

    def generation_padding(self) -> int:
        return 0

    @property
    def _template(self) -> Any:
        return getattr(self.trainer, "template", None) or self.trainer.data_collator.func.__self__

    def balances_experts(self) -> bool:
        is_moe = getattr(getattr(self.trainer.model, "model_info", None), "is_moe_model", False)
        return bool(is_moe and getattr(self.trainer.args, "router_aux_loss_coef", 0))

    def known_weighting(self) -> str | None:
        trainer, owner = self.trainer, type(self.trainer).compute_loss.__qualname__.partition(".")[0]
        if not type(trainer).compute_loss.__module__.startswith(("swift.", "trl.")):
            return None
        if owner == "Seq2SeqTrainer":
            return None if getattr(trainer, "compute_loss_func", None) or trainer.label_smoother else "scaled"
        has_likelihood_term = getattr(trainer.args, "rpo_alpha", None) or "sft" in str(
            getattr(trainer, "loss_type", "")
        )
        return "rows" if owner == "DPOTrainer" and not has_likelihood_term else None

    def save_checkpoint(self, folder: str) -> None:
        """ms-swift copies its arguments into a checkpoint from the folder above."""
        with contextlib.suppress(FileNotFoundError):
            if self.trainer.args.should_save:
                os.makedirs(folder, exist_ok=True)
                shutil.copy(os.path.join(self.trainer.args.output_dir, "args.json"), folder)
        super().save_checkpoint(folder)

    def keep_the_order_on_resume(self) -> None:
        """Before 4.5.3 the batches that were trained on are skipped by a new loader, which is at epoch 0."""

        def in_its_epoch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            loader = original(*args, **kwargs)
            if kwargs.get("skip_batches"):
                sampler = getattr(loader, "batch_sampler", None)
                for holder in (sampler, getattr(sampler, "batch_sampler", None)):
                    if holder is not None and hasattr(holder, "set_epoch"):
                        holder.set_epoch(int(self.trainer.state.epoch))
            return loader

        if not hasattr(self.trainer, "_restore_dataloader_epoch"):
            wrap(self.trainer, "get_train_dataloader", in_its_epoch)

    def _source_type(self) -> Any:
        from .ms_swift_rows import SwiftSource

        return SwiftSource

    def _image_processor(self) -> Any:
        processor = getattr(self._template, "processor", None) or getattr(self._template.tokenizer, "processor", None)
        return getattr(processor, "image_processor", None)

    def vision_names(self) -> tuple[str, ...] | None:
        template = self._template
        if not hasattr(template, "model_meta"):  # 2.x
            return None
        kinds = (kind.__name__.replace("Template", "") for kind in type(template).__mro__[:-1])
        takes_images = template.model_meta.is_multimodal and getattr(template.model_meta.model_arch, "vision_tower", 1)
        return tuple(filter(None, (template.template_meta.template_type, *kinds))) if takes_images else ()

    def frames_of_a_video(self) -> int:
        return next(filter(None, (getattr(self._template, name, 0) for name in _FRAME_CAPS)), 0)

    def is_padded(self) -> bool:
        return not any(getattr(self._template, name, False) for name in ("padding_free", "packing", "_packing"))

    def logits(self) -> str:
        trainer = self.trainer
        if type(trainer).__name__ not in _KEEP_FEWER_LOGITS or not hasattr(trainer, "get_use_logits_to_keep"):
            return "all"
        if not trainer.get_use_logits_to_keep(True):
            return "all"
        return "tail" if len({parameter.device for parameter in trainer.model.parameters()}) > 1 else "supervised"

    def _switch_checkpointing(self, enabled: bool, vision: bool | None) -> None:
        trainer = self.trainer
        if not hasattr(trainer, "_prepare_gradient_checkpointing"):  # before 3.5
            super()._switch_checkpointing(enabled, vision)
            trainer.model.enable_input_require_grads()
            return
        model = self._template.get_base_model(trainer.accelerator.unwrap_model(trainer.model))
        if not enabled:
            model.gradient_checkpointing_disable()
            with contextlib.suppress(AttributeError):
                model.disable_input_require_grads()
        trainer.args.gradient_checkpointing, trainer.args.vit_gradient_checkpointing = enabled, bool(vision)
        trainer._prepare_gradient_checkpointing(model)

    @contextlib.contextmanager
    def capped(self, pixels: int | None, frames: int | None) -> Iterator[None]:
        """Close to the family's own control, not the same: a cap is confirmed in a launch that starts with it."""
        with contextlib.ExitStack() as undo:
            controls = (*(self._controls(pixels) if pixels else ()), *(self._frame_controls(frames) if frames else ()))
            for owner, name, cap in controls:
                usual = getattr(owner, name, 0)
                if usual is None or usual < 0 or usual > cap:
                    undo.callback(setattr, owner, name, usual)
                    setattr(owner, name, cap)
            yield

    def _frame_controls(self, frames: int) -> list[tuple[Any, str, int]]:
        qwen = sys.modules.get("qwen_vl_utils.vision_process")
        return [(qwen, "FPS_MAX_FRAMES", frames), *((self._template, name, frames) for name in _FRAME_CAPS)]

    def _controls(self, pixels: int) -> list[tuple[Any, str, int]]:
        template, qwen = self._template, sys.modules.get("qwen_vl_utils.vision_process")
        if qwen is None:
            tiles = max(1, pixels // getattr(template, "input_size", 448) ** 2)
            return [(template, "max_pixels", pixels), (template, "rescale_image", pixels), (template, "max_num", tiles)]
        tokens = pixels // (self.pixels_per_token() or 28 * 28)
        caps = {
            "MAX_PIXELS": pixels,
            "VIDEO_MAX_PIXELS": pixels,
            "IMAGE_MAX_TOKEN_NUM": tokens,
            "VIDEO_MAX_TOKEN_NUM": tokens,
        }
        return [(qwen, name, max(cap, getattr(qwen, name.replace("MAX", "MIN"), 0))) for name, cap in caps.items()]
