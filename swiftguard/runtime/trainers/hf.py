"""How to get at the data, the switches and the step of any transformers.Trainer."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..offload import streamers
from ..patches import replaced
from ..shapes import is_stream
from ..shared.plan import Plan
from ..shared.protocol import Resolved
from ..shared.traits import GUARD, UNDO, Traits, why_not
from ..weights import keeps_its_state, models_of, modules_of, plain_optimizer
from . import rollouts
from .sharding import can_go_back_together, odd_deepspeed, odd_fsdp

if TYPE_CHECKING:
    from .hf_rows import Source

_TRL_FUSED_HEAD = "_ChunkedLogProbFunction"
_ATTENTION = "_attn_implementation_internal"


def _current(model: Any, name: str) -> Any:
    """From transformers 5.23, the names with `gradient` print a warning."""
    renamed = name.replace("gradient", "activation")
    return getattr(model, renamed if hasattr(model, renamed) else name, None)


def checkpoints(model: Any) -> bool:
    return bool(_current(model, "is_gradient_checkpointing"))


class TrainerAdapter:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.syncs_each_batch = False  # for FSDP's rehearsal
        self._as_launched = self._checkpointing = self._checkpointing_as_launched()
        self._eager_configs: list[tuple[Any, Any]] = []  # while sdpa has taken its place

    def _checkpointing_as_launched(self) -> tuple[bool, bool | None]:
        """Of the model, and of a vision tower that has a switch of its own."""
        return checkpoints(self.trainer.model) or getattr(self.trainer, "_was_built_to_checkpoint", False), None

    @property
    def is_fsdp(self) -> bool:
        return bool(getattr(self.trainer, "is_fsdp_enabled", False))

    @property
    def is_sharded(self) -> bool:
        return self.is_fsdp or bool(self.trainer.is_deepspeed_enabled)

    def checkpoints_under(self, plan: Plan) -> bool:
        return self._as_launched[0] if plan.checkpointing is None else plan.checkpointing

    @property
    def effective_batch(self) -> int:
        args = self.trainer.args
        return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size)

    def traits(self) -> Traits:
        trainer, args = self.trainer, self.trainer.args
        steps_in_backward = "lomo" in str(args.optim).lower() or any(
            getattr(weight, "_post_accumulate_grad_hooks", None) for weight in trainer.model.parameters()
        )
        generates = rollouts.generates(trainer)
        return {
            "odd_deepspeed": odd_deepspeed(trainer),
            "keeps_its_state": trainer.is_deepspeed_enabled and keeps_its_state(plain_optimizer(trainer)),
            "streams": is_stream(trainer.train_dataset),
            "old_transformers": not hasattr(trainer, "get_batch_samples"),
            "fsdp": self.is_fsdp,
            "odd_fsdp": odd_fsdp(trainer),
            "data_parallel": args.n_gpu > 1,
            "counts_batches": self._steps_by_count(),
            "compiled": args.torch_compile or hasattr(trainer.model, "_orig_mod"),
            "finds_its_batch": args.auto_find_batch_size,
            "steps_in_backward": steps_in_backward and not self.is_sharded and "its",
            "static_graph": getattr(trainer.model_wrapped, "static_graph", False),
            "split_by_a_file": getattr(trainer, "splits_its_batches", False),  # of release 0.1
            "other_device": args.device.type not in ("cpu", "cuda") and args.device,
            "generates": generates and "its Trainer",
            "shared_rollouts": generates and not self._can_redo_rollouts() and "its Trainer",
            **(rollouts.traits_of(trainer) if generates else {}),
        }

    def _can_redo_rollouts(self) -> bool:
        trainer = self.trainer
        is_alone = trainer.args.world_size == 1 and not self.is_sharded
        is_wrapped = trainer.model_wrapped is not trainer.model  # until then, only the arguments tell
        return is_alone or not (self.is_fsdp or (is_wrapped and not can_go_back_together(trainer)))

    def has_guarded_rollouts(self) -> bool:
        return rollouts.generates(self.trainer) and not self.why_unguarded()

    def checks_together(self) -> bool:
        """Whether a rank that left a step of the check would leave the others waiting in it."""
        return self.is_sharded or (self.trainer.args.world_size > 1 and self.has_guarded_rollouts())

    def why_unguarded(self) -> str | None:
        return why_not(GUARD, self.traits())

    def why_irreversible(self) -> str | None:
        """Why steps that are run before step 1 could not be undone."""
        return why_not(UNDO | GUARD, self.traits())

    def _steps_by_count(self) -> bool:
        engine = getattr(self.trainer.accelerator, "deepspeed_engine_wrapped", None)
        return engine is not None and "sync_gradients" not in inspect.signature(engine.backward).parameters

    def has_a_short_step(self, steps: float) -> bool:
        dataset, rows_a_step = self.trainer.train_dataset, self.effective_batch
        size = len(dataset) if hasattr(dataset, "__len__") else 0
        return bool(size % rows_a_step and steps > size // rows_a_step)

    def balances_experts(self) -> bool:
        """That loss is a statistic of the micro-batch, and may be too small for the check to see."""
        config = getattr(self.trainer.model, "config", None)
        return bool(getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 0))

    def has_the_usual_loss(self) -> bool:
        """A causal language model's own, over the tokens of the whole step. Other heads take that count and drop it."""
        trainer = self.trainer
        model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
        if not type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
            return False
        is_plain = type(trainer).compute_loss.__module__ in ("transformers.trainer", "trl.trainer.sft_trainer")
        has_another = getattr(trainer, "compute_loss_func", None) or trainer.label_smoother
        return bool(is_plain and not has_another and getattr(trainer, "model_accepts_loss_kwargs", False))

    def known_weighting(self) -> str | None:
        return "scaled" if self.has_the_usual_loss() else None

    def resolution(self) -> float:
        """The relative step between the numbers of the coarsest format that it computes in."""
        import torch

        args = self.trainer.args
        formats = {weight.dtype for weight in self.trainer.model.parameters() if weight.element_size() == 2}
        formats |= {own for own, is_on in ((torch.bfloat16, args.bf16), (torch.float16, args.fp16)) if is_on}
        return max((float(torch.finfo(own).eps) for own in formats if own.is_floating_point), default=0.0)

    def samples_answers(self) -> bool:
        """In an evaluation that generates."""
        config = getattr(self.trainer.model, "generation_config", None)
        return bool(getattr(self.trainer, "_gen_kwargs", {}).get("do_sample", getattr(config, "do_sample", False)))

    def generation_padding(self) -> int:
        return getattr(getattr(self.trainer.model, "generation_config", None), "pad_token_id", None) or 0

    @contextlib.contextmanager
    def counting_once(self, inputs: Any) -> Iterator[None]:
        """Newer versions count an evaluation batch's tokens over all ranks. Its pieces share that one count."""
        trainer, counts = self.trainer, []  # type: ignore[var-annotated]
        count = getattr(type(trainer), "_get_num_items_in_batch", None)

        def once(_: Any, *args: Any) -> Any:
            if count and not counts:
                counts.append(count(trainer, [inputs], *args))
            return counts[0]

        with replaced(trainer, **{"_get_num_items_in_batch": once} if count else {}):
            yield

    def save_checkpoint(self, folder: str) -> None:
        """Of the last completed step, apart from the user's checkpoints and their hub. It never counts as the best."""
        trainer = self.trainer
        changes = {"push_to_hub": False, "save_total_limit": None, "save_only_model": False, "use_flash_ckpt": False}
        with replaced(trainer.args, output_dir=folder, save_strategy="no", create_checkpoint_symlink=False, **changes):
            trainer._save_checkpoint(trainer.model_wrapped, None)

    def keep_the_order_on_resume(self) -> None:
        """For trainers that lose their place in the shuffled data."""

    def resolved(self) -> Resolved:
        args, state = self.trainer.args, self.trainer.accelerator.state
        plugin = getattr(args, "deepspeed_plugin", None) or getattr(state, "deepspeed_plugin", None)
        settings = {
            "batch_size": args.per_device_train_batch_size,
            "grad_accum": args.gradient_accumulation_steps,
            "eval_batch_size": args.per_device_eval_batch_size,
            "checkpointing": self._as_launched[0],
            "zero_stage": int(plugin.zero_stage) if plugin is not None else 0,
            "streamed_layers": bool(streamers.LOADED),
        }
        return Resolved(settings, args.world_size, os.path.abspath(args.output_dir))

    def rows(self, loader: Any) -> Source:
        return self._source_type()(loader, self.patch_size(), self.frames_of_a_video)

    def patch_size(self) -> int:
        size = getattr(self._image_processor(), "patch_size", None)
        return size if isinstance(size, int) else 14

    def _source_type(self) -> type[Source]:
        from .hf_rows import Source  # it needs numpy and torch, which reporting the settings does not

        return Source

    def fetch(self, batches: list[Any]) -> tuple[list[Any], Callable[[Any], Any]]:
        """A step's batches as the trainer holds them, and its step on one of them, with that step's count of tokens."""
        from accelerate.utils import send_to_device  # type: ignore[import-not-found,unused-ignore]

        trainer = self.trainer
        trainer.current_gradient_accumulation_steps = len(batches)
        counts = []
        if hasattr(trainer, "get_batch_samples"):
            # An override may take *args, so the signature is read from transformers' own class.
            base = sys.modules["transformers.trainer"].Trainer
            device = [trainer.args.device] if "device" in inspect.signature(base.get_batch_samples).parameters else []
            on_device = (send_to_device(copy.copy(batch), trainer.args.device) for batch in batches)
            batches, *counts = trainer.get_batch_samples(on_device, len(batches), *device)
        return batches, lambda inputs: trainer.training_step(trainer.model_wrapped, inputs, *counts)

    @contextlib.contextmanager
    def micro_batch(self, *, is_last: bool) -> Iterator[None]:
        """As the Trainer's loop sets it up. DeepSpeed applies the optimizer inside the last one."""
        trainer = self.trainer
        state = trainer.accelerator.gradient_state
        usual = state.sync_gradients
        state._set_sync_gradients(is_last)
        if trainer.is_deepspeed_enabled:
            trainer.model_wrapped.set_gradient_accumulation_boundary(is_last)
        syncs = is_last or trainer.is_deepspeed_enabled or self.syncs_each_batch
        try:
            with contextlib.nullcontext() if syncs else trainer.accelerator.no_sync(trainer.model_wrapped):
                yield
        finally:
            state._set_sync_gradients(usual)

    def gather_state(self) -> None:
        """The part of a save that takes memory."""
        trainer, model = self.trainer, self.trainer.model_wrapped
        gathers = trainer.is_deepspeed_enabled and model.zero_optimization_stage() == 3
        if gathers and model.zero_gather_16bit_weights_on_model_save():
            getattr(trainer, "_fix_zero3_gather_all_parameters", lambda: None)()  # ms-swift skips frozen weights
            trainer.accelerator.get_state_dict(model)
        elif not gathers and not self.is_fsdp:
            trainer.model.state_dict()

    def _image_processor(self) -> Any:
        return getattr(getattr(self.trainer, "processing_class", None), "image_processor", None)

    def pixels_per_token(self) -> int | None:
        processor = self._image_processor()
        patch, merge = getattr(processor, "patch_size", None), getattr(processor, "merge_size", None)
        return (patch * merge) ** 2 if isinstance(patch, int) and isinstance(merge, int) else None

    def vision_names(self) -> tuple[str, ...] | None:
        """None where the trainer does not say whether its model takes images."""
        return None

    @contextlib.contextmanager
    def watching_the_head(self, head: Any, enter: Callable[[Any, tuple[Any, ...]], None]) -> Iterator[None]:
        """`enter` is called before logits are made: by the output layer, or from its weights by TRL's fused head."""
        utils = sys.modules.get("trl.trainer.utils")
        fused: Any = getattr(utils, _TRL_FUSED_HEAD, None)

        def apply(*inputs: Any) -> Any:
            enter(head, inputs)
            return fused.apply(*inputs)

        watched = (
            replaced(utils, **{_TRL_FUSED_HEAD: SimpleNamespace(apply=apply)}) if fused else contextlib.nullcontext()
        )
        with watched, head.register_forward_pre_hook(enter):
            yield

    def frames_of_a_video(self) -> int:
        """Where the encoded row does not show them: the most that are sampled."""
        return 0

    def is_padded(self) -> bool:
        flattens = "Flattening" in type(self.trainer.data_collator).__name__
        return not (flattens or getattr(self.trainer.args, "padding_free", False))

    def logits(self) -> str:
        return "all"

    def has_eager_attention(self) -> bool:
        """As it was launched."""
        kind = getattr(getattr(self.trainer.model, "config", None), "_attn_implementation", None)
        return kind == "eager" or bool(self._eager_configs)

    def turn(self, plan: Plan) -> None:
        """The model's own switches. They stay so until another plan."""
        streamers.turn(plan.streamed_layers)
        enabled = self.checkpoints_under(plan)
        vision = self._as_launched[1] if plan.vision_checkpointing is None else plan.vision_checkpointing
        if enabled != self._checkpointing[0] or self._checkpointing[1] not in (None, vision):
            self._switch_checkpointing(enabled, vision)
        self._checkpointing = enabled, vision
        if plan.attention and not self._eager_configs and self.has_eager_attention():
            self._fuse_attention()
        while not plan.attention and self._eager_configs:
            config, kind = self._eager_configs.pop()
            vars(config)[_ATTENTION] = kind

    def _fuse_attention(self) -> None:
        configs = [vars(module).get("config") for module in modules_of(self.trainer)]
        configs += [getattr(config, name, None) for config in configs for name in getattr(config, "sub_configs", ())]
        owners = (config for config in configs if _ATTENTION in getattr(config, "__dict__", ()))
        self._eager_configs = [(config, vars(config)[_ATTENTION]) for config in owners]
        for model in models_of(self.trainer):
            model.set_attn_implementation("sdpa")

    def is_told_to_sync(self) -> bool:
        """By accelerate's own option, which only newer Trainers obey."""
        is_set = self.trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        return bool(is_set) and '"sync_each_batch"' in inspect.getsource(sys.modules["transformers.trainer"])

    def _switch_checkpointing(self, enabled: bool, vision: bool | None) -> None:
        model = self.trainer.model
        if enabled:
            # The reentrant kind loses an adapter's gradients, and breaks DDP's search for unused weights.
            usual = {} if self.trainer.is_deepspeed_enabled else {"use_reentrant": False}
            options = dict(self.trainer.args.gradient_checkpointing_kwargs or usual)
            enable = _current(model, "gradient_checkpointing_enable")
            own = inspect.signature(enable).parameters
            apart = {name: options.pop(name) for name in list(options) if name in own}
            enable(options or None, **apart)
        else:
            _current(model, "gradient_checkpointing_disable")()

    @contextlib.contextmanager
    def capped(self, pixels: int | None, frames: int | None) -> Iterator[None]:
        """While it lasts, rows are encoded with smaller images and fewer frames, where that can be arranged."""
        yield
