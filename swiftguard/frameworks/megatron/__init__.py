"""Megatron-SWIFT, the `megatron` program of ms-swift. It has no Trainer, so it is searched by short trials."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from dataclasses import astuple, replace
from pathlib import Path

from swiftguard.core import Job
from swiftguard.frameworks import objectives, vllm
from swiftguard.frameworks.bindings import Binding, Draft, count
from swiftguard.frameworks.command.installation import Version
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.topology import Topology
from swiftguard.frameworks.megatron import checkpoints, losses, versions
from swiftguard.frameworks.ms_swift import CHECKPOINTS, SwiftCommand, find_entry
from swiftguard.frameworks.ms_swift.versions import label, tuner_flags
from swiftguard.frameworks.writing import TrialRun, redirect_outputs
from swiftguard.runtime.shared.cost import divisors
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.traits import BATCH, FLAGS, TRAITS, WIDTH, ZERO, why_not

_TENSOR_PARALLEL = "tensor_model_parallel_size"
_FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": "1"}
_HEADS = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads")
_NOT_IN_A_TRIAL = ("report_to", "save_strategy", "save_retain_interval", "create_checkpoint_symlink")
_WRITTEN = (
    *("micro_batch_size", "global_batch_size", _TENSOR_PARALLEL, *_FULL_RECOMPUTE, "optimizer_cpu_offload"),
    *("train_iters", "train_samples", "finetune", "tensorboard_dir", "wandb_save_dir"),
)
_CHECKPOINTS = replace(CHECKPOINTS, marker=checkpoints.MARKER, is_complete=checkpoints.is_complete)
_WITH_A_REFERENCE = ("dpo", "kto", "grpo")


def _match(invocation: Invocation) -> int:
    entry = find_entry(invocation)
    return 4 if entry and entry.program == "megatron" else 0


class MegatronCommand(SwiftCommand):
    framework = replace(SwiftCommand.framework, programs=("megatron",), checkpoints=_CHECKPOINTS)
    match = staticmethod(_match)
    _splits_model = False

    def _infer_version(self, names: Collection[str], deepspeed: str | None) -> Version:
        return versions.infer(names)

    @property
    def _names(self) -> versions.FlagNames:
        return self._at(versions.FLAG_NAMES)

    @property
    def _is_mended(self) -> bool:
        return versions.is_mended(self._versions.get("ms-swift"))

    @property
    def _tensor_parallel(self) -> int:
        return self._arguments.integer(_TENSOR_PARALLEL) or 1

    @property
    def _global_batch(self) -> int:
        return self._arguments.integer("global_batch_size") or 16

    def _with_parallelism(self, topology: Topology) -> Topology:
        others = (self._arguments.integer(f"{kind}_parallel_size") or 1 for kind in ("pipeline_model", "context"))
        return replace(topology, ranks_per_row=self._tensor_parallel * math.prod(others))

    def _data_parallel(self, settings: Settings, ranks: int) -> int:
        others = self._topology.ranks_per_row // self._tensor_parallel
        return max(1, ranks // (others * (settings.tensor_parallel or self._tensor_parallel)))

    @property
    def _trains_all_weights(self) -> bool:
        has_adapter = self._arguments.given("adapters", self._names.adapter, "mcore_ref_adapter", "ref_adapter_load")
        return (self._arguments.text(*tuner_flags(self._version)) or "full") == "full" and not has_adapter

    @property
    def _uses_vllm(self) -> bool:
        return self._objective in vllm.GENERATING_TASKS and self._arguments.boolean("use_vllm", default=True)

    def _evaluates_during_training(self) -> bool:
        return super()._evaluates_during_training() and self._arguments.integer("eval_iters", minimum=None) != 0

    def _bind(self) -> dict[str, Binding]:
        arguments, recompute = self._arguments, self._bind_recompute()
        tensor_parallel = count(arguments, _TENSOR_PARALLEL, default=1)
        return super()._bind() | {
            "batch_size": count(arguments, "micro_batch_size", default=1),
            "eval_batch_size": Binding(1, why_fixed="Megatron evaluates in its training micro-batch"),
            "attention": Binding(None),
            "checkpointing": Binding(
                recompute.value != "none", "default: follows recompute", why_fixed="Megatron has recompute instead"
            ),
            "vision_checkpointing": Binding(None, why_fixed="Megatron checkpoints a trained vision tower by default"),
            "zero_stage": Binding(0, why_fixed="Megatron shards its optimizer itself"),
            "recompute": recompute,
            "tensor_parallel": replace(tensor_parallel, write=self._write_tensor_parallel),
            "offload": self._bind_offload(),
        }

    def _bind_accumulation(self) -> Binding:
        """Megatron works it out from the global batch, which only a night's target may change."""

        def value(settings: Settings) -> int:
            rows = settings.batch_size * self._data_parallel(settings, self._topology.ranks)
            return max(1, self._global_batch // rows)

        def write(draft: Draft, _: int) -> None:
            rows = draft.settings.rows_per_step * self._data_parallel(draft.settings, draft.ranks)
            if rows != self._global_batch:
                draft.arguments.set("global_batch_size", rows)

        return Binding(value, self._arguments.origin("global_batch_size"), write, ("global_batch_size",), always=True)

    def _keep_generation_batch(self, draft: Draft) -> None:
        """Here it is counted in global batches, whatever the micro-batch."""

    def _bind_recompute(self) -> Binding:
        arguments, name = self._arguments, "recompute_granularity"
        value = arguments.text(name) or "selective"
        if value == "full" and any(arguments.text(flag) != leanest for flag, leanest in _FULL_RECOMPUTE.items()):
            value = "partial"

        def write(draft: Draft, _: str) -> None:
            for flag, leanest in _FULL_RECOMPUTE.items():
                draft.arguments.set(flag, leanest)

        return Binding(value, arguments.origin(name), write, (name,), "it is already full" * (value == "full") or None)

    def _write_tensor_parallel(self, draft: Draft, size: int) -> None:
        draft.arguments.set(_TENSOR_PARALLEL, size)
        # Without it the activations between layers stay whole, and a model with experts refuses to train.
        if not self._arguments.boolean("mlp_padding_free"):
            draft.arguments.set("sequence_parallel", True)

    def _bind_offload(self) -> Binding:
        arguments, name = self._arguments, "optimizer_cpu_offload"

        def write(draft: Draft, is_on: bool) -> None:
            draft.arguments.set(name, is_on)
            draft.arguments.remove("optimizer_offload_fraction")
            if is_on:  # offload insists on it. Its number formats default to float32, as they are without it
                draft.arguments.set("use_precision_aware_optimizer", True)

        is_whole = arguments.boolean(name) and arguments.number("optimizer_offload_fraction", 1) >= 1
        return Binding(is_whole, arguments.origin(name), write, (name,))

    def _with_zero_offer(self, job: Job) -> Job:
        return job if "offload" in job.fixed else replace(job, offload_stages=(0,))

    def _describe(self, job: Job) -> Job:
        arguments, names = self._arguments, self._names
        # Other rows then share a micro-batch, and a rank runs more of them.
        why_no_wider = why_not(BATCH | FLAGS | WIDTH, self._traits())
        default_output = os.path.join("megatron_output", self._model.short_name)
        # Its sampler shuffles only the rows that fill whole micro-batches, and in 3.x each rank's share apart.
        reordering = () if job.streams else ("batch_size", "tensor_parallel")
        steps = arguments.integer("train_iters")
        return replace(
            super()._describe(job),
            variant="Megatron-SWIFT",
            fixed={**job.fixed, "tensor_parallel": why_no_wider} if why_no_wider else job.fixed,
            tensor_parallel_sizes=() if why_no_wider else self._wider_sizes(),
            batch_divides=self._prompts_per_rank(),
            evaluates_in_micro_batch=True,
            max_steps=None if arguments.given(names.epochs) else steps,
            order_follows_batch=bool(reordering),
            reordering_knobs=reordering,
            output_dir=self._invocation.path(arguments.text(names.output) or default_output),
            resume_from=self._typed_checkpoint(),
        )

    def _traits(self) -> dict[str, object]:
        arguments, names = self._arguments, self._names
        rows = (arguments.integer("micro_batch_size") or 1) * self._topology.data_parallel
        is_adam = (arguments.text("optimizer") or "adam") == "adam"
        hidden = arguments.mapping("megatron_extra_kwargs").keys() & {*_WRITTEN, *astuple(names)}
        return {
            # It shards and offloads by itself, so what forbids ZeRO does not count.
            **{name: holds for name, holds in super()._traits().items() if not TRAITS[name][0] & ZERO},
            **losses.traits_of(self._objective, arguments, is_mended=self._is_mended),
            "megatron": True,
            "old_megatron": self._version < versions.SEARCHED_SINCE and label(versions.SEARCHED_SINCE),
            "hidden_arguments": ", ".join(sorted(hidden)),
            "odd_global_batch": self._global_batch % rows,
            # An epoch ends with its last whole micro-batch. Within one epoch, that moves no more than a seed does.
            "epochs": not self._streams and arguments.number(names.epochs, 1) != 1,
            "unshuffled": not self._streams and not arguments.boolean("dataset_shuffle", default=True),
            "megatron_fsdp": arguments.boolean("use_megatron_fsdp"),
            "no_distributed_adam": not (is_adam and arguments.boolean("use_distributed_optimizer", default=True)),
            "widest": not self._wider_sizes(),
            "saves_no_optimizer": arguments.boolean("no_save_optim"),
            "rereads_its_stream": arguments.boolean("streaming"),
            "skips_prompts": self._objective == "grpo" and not self._is_mended,
            "loads_its_reference": self._reference_follows_load and not arguments.given("load"),
        }

    def _traits_of_rollouts(self) -> dict[str, object]:
        """Its losses are its own, and `losses` has their rules."""
        return objectives.traits_of_rollouts("grpo", self._arguments) if self._objective == "grpo" else {}

    def _wider_sizes(self) -> tuple[int, ...]:
        """Within a node. Only a local model shows its heads; for another, a failed trial rules a size out."""
        config, topology = self._model.config, self._topology
        sections = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
        heads = [number for part in sections for name in _HEADS if isinstance(number := part.get(name), int)]
        sizes = (self._tensor_parallel * factor for factor in divisors(topology.data_parallel) if factor > 1)
        return tuple(size for size in sorted(sizes) if math.gcd(topology.ranks_per_node, *heads) % size == 0)

    def _prompts_per_rank(self) -> int | None:
        """GRPO reads the prompts of a generation in whole micro-batches."""
        if self._objective != "grpo":
            return None
        arguments = self._arguments
        by_steps = self._global_batch * (arguments.integer("steps_per_generation") or 1)
        prompts = (arguments.integer("generation_batch_size") or by_steps) // (
            arguments.integer("num_generations") or 8
        )
        return prompts // self._topology.data_parallel

    @property
    def _checkpoint_flag(self) -> str:
        return self._names.weights if self._trains_all_weights else self._names.adapter

    def _typed_checkpoint(self) -> str | None:
        if self._arguments.boolean("finetune", default=self._at(versions.FINETUNES)):
            return None
        typed = filter(None, map(self._arguments.text, (self._checkpoint_flag, "adapters", "model")))
        paths = map(self._invocation.path, typed)
        return next((path for path in paths if os.path.exists(os.path.join(path, checkpoints.MARKER))), None)

    @property
    def _reference_follows_load(self) -> bool:
        """3.x takes the reference model from `load` too, unless it has a checkpoint of its own."""
        has_reference = self._objective in _WITH_A_REFERENCE and self._trains_all_weights
        return has_reference and self._version < (4,) and not self._arguments.given("ref_load")

    def _write_resume(self, draft: Invocation, checkpoint: Path) -> None:
        if self._reference_follows_load and (start := self._arguments.text("load")):
            draft.arguments.set("ref_load", start)
        draft.arguments.set(self._checkpoint_flag, str(checkpoint))
        draft.arguments.set("finetune", False)
        draft.arguments.remove("no_load_optim", "no_load_rng")
        if self._arguments.boolean("no_save_rng"):
            draft.arguments.set("no_load_rng", True)

    def _write_trial(self, draft: Invocation, trial: TrialRun) -> None:
        arguments, names = draft.arguments, self._names
        # Megatron always saves the whole model after its last step, so a trial is given steps to spare, and is ended
        # once it has overrun. That might leave a rollout server waiting for the rest of the weights.
        steps = trial.steps if self._vllm_mode == "server" else 2 * trial.steps
        steps = min(steps, self.job.max_steps or steps)
        arguments.remove(*_NOT_IN_A_TRIAL, names.epochs)
        arguments.set(names.output, str(trial.output_dir))
        redirect_outputs(arguments, trial)
        arguments.set("train_iters", steps)
        arguments.set(names.log_steps, 1)
        arguments.set(names.save_steps, steps + 1)
        arguments.set("check_model", False)
        if self.job.resume_from:  # or it would begin beyond its last step, and pass
            arguments.set("finetune", True)
        if (warmup := arguments.integer("lr_warmup_iters", minimum=0)) and not arguments.given("lr_decay_iters"):
            arguments.set("lr_decay_iters", warmup + steps)  # the schedule must outlast its warm-up
        if trial.evaluate:
            arguments.set(names.eval_steps, min(trial.steps, steps))
        else:
            arguments.set("eval_iters", 0)

    def _warnings(self) -> list[str]:
        return [warning for warning in super()._warnings() if "another version" not in warning]
