"""ms-swift 2.x, 3.x and 4.x."""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from swiftguard.core import Job
from swiftguard.families import Family, find_frame_control
from swiftguard.frameworks import objectives, vllm
from swiftguard.frameworks.bindings import Binding, Draft, attention, count, flag, named_switch, switch
from swiftguard.frameworks.command.installation import Version, parse_version
from swiftguard.frameworks.command.invocation import RANK_COUNT_VARIABLES, Invocation
from swiftguard.frameworks.command.topology import Topology, count_devices, options_in, torchrun_topology
from swiftguard.frameworks.framework import CheckpointLayout, Framework
from swiftguard.frameworks.models import family_of_template, find_family
from swiftguard.frameworks.ms_swift import config
from swiftguard.frameworks.ms_swift import versions as history
from swiftguard.frameworks.ms_swift.adapters import has_another_adapter
from swiftguard.frameworks.ms_swift.pixels import CAP_VARIABLES, Pixels, bind_frames
from swiftguard.frameworks.pitfalls import idle_quantisation
from swiftguard.frameworks.reading import FLOAT32, HALF_PRECISION_FLAGS, NO_VISION_TOWER
from swiftguard.frameworks.writing import TrainerConfig, TrainingCommand, TrialRun
from swiftguard.frameworks.zero import Zero
from swiftguard.runtime.shared.rollout_rules import unknown_step, unlisted

SUBCOMMANDS = ("sft", "pt", "rlhf", *history.RLHF_SHORTCUTS)

_ENTRY_FILE = re.compile(r"(?:^|[/.])swift[/.]cli[/.](_megatron[/.])?(sft|pt|rlhf|main)(?:\.py)?$")
_ENTRY_CALL = re.compile(r"\b(megatron_)?(sft|pt|pretrain|rlhf)_main\(\)")
_TEACHER_OFFLOAD = "offload_teacher_model"
_CAPS = ("max_pixels", "max_frames")
# 2.x puts the model type between the output folder and its versions.
CHECKPOINTS = CheckpointLayout(r"v\d+-\d{8}-\d{6}", ("v*-*-*", "*/v*-*-*"))
_TRUNCATION = {"truncation_left": "left", "ignore": "delete"}


@dataclass(frozen=True)
class Entry:
    program: str  # swift or megatron
    subcommand: str
    through_cli: bool  # the program itself, which expands config files and starts torchrun


def _match(invocation: Invocation) -> int:
    return 3 if find_entry(invocation) else 0


def find_entry(invocation: Invocation) -> Entry | None:
    target, flags = invocation.launcher.target[-1], invocation.arguments.flags
    file = _ENTRY_FILE.search(target) or _ENTRY_FILE.search(invocation.path(target))
    program = ("megatron" if file[1] else "swift") if file else os.path.basename(target)
    if file and file[2] != "main":
        return Entry(program, file[2], through_cli=False)
    if program in ("swift", "megatron"):
        word = flags.words()[0] if flags.items else ""
        return Entry(program, word, through_cli=True) if word in SUBCOMMANDS and not flags.find("help", "h") else None
    source = invocation.script_source()
    if "from swift" in source and (call := _ENTRY_CALL.search(source)):
        return Entry("megatron" if call[1] else "swift", "pt" if call[2] == "pretrain" else call[2], through_cli=False)
    return None


class SwiftCommand(TrainingCommand):
    framework = Framework("ms-swift", programs=("swift",), packages=("swift.cli",), checkpoints=CHECKPOINTS)
    match = staticmethod(_match)
    _variables_read = (*TrainingCommand._variables_read, "NPROC_PER_NODE", "MASTER_PORT", *CAP_VARIABLES)

    def __init__(self, invocation: Invocation, versions: Mapping[str, str], gpus: int | None) -> None:
        arguments = invocation.arguments
        entry = find_entry(invocation)
        assert entry
        if entry.through_cli:
            invocation.take_subcommand()
        self._entry = entry
        self._takes_rank_variables = entry.through_cli and not invocation.launcher.distributes
        config.attach(invocation)
        names = [*arguments.names(), *(["config"] if arguments.flags.find("config") else [])]
        self._version = parse_version(versions.get("ms-swift")) or self._infer_version(
            names, arguments.text("deepspeed")
        )
        self._is_2 = self._version < (3,)
        config.settle_precedence(invocation, self._version, through_cli=entry.through_cli)
        if entry.program == "swift":
            self._default_vllm_mode = self._at(history.DEFAULT_VLLM_MODE)
        if not self._is_2:
            self._eval_strategy_flags = ("eval_strategy",)
        super().__init__(invocation, versions, gpus)

    def _infer_version(self, names: Collection[str], deepspeed: str | None) -> Version:
        return history.infer(names, deepspeed, self._entry.subcommand)

    @property
    def goes_on_from(self) -> str | None:
        checkpoint = super().goes_on_from
        return None if checkpoint and has_another_adapter(Path(checkpoint), self._arguments) else checkpoint

    def as_config(self) -> TrainerConfig:
        invocation = copy.deepcopy(self._invocation)
        launcher, subcommand = invocation.launcher, self._entry.subcommand
        if self._takes_rank_variables:
            words = [*launcher.head, *launcher.target[:-1]]
            extra = {name: self._variables[name] for name in RANK_COUNT_VARIABLES if name in self._variables}
        else:
            words = [self._entry.program]
            extra = {"NPROC_PER_NODE": str(self._topology.ranks_per_node)} if launcher.distributes else {}
            if self._topology.devices is not None:
                extra["CUDA_VISIBLE_DEVICES"] = self._topology.devices
        if subcommand in history.RLHF_SHORTCUTS:
            # The shortcut would put its flag before the file, which must come first.
            invocation.arguments.set("rlhf_type", self.job.task)
            subcommand = "rlhf"
        return config.export(invocation, self._version, [*words, subcommand], extra)

    def _at(self, table: history.History[history.T]) -> history.T:
        return history.at(self._version, table)

    def _read_topology(self, gpus: int | None) -> Topology:
        variables = self._launch_variables()
        if not self._takes_rank_variables:
            return super()._read_topology(gpus)
        if not any(name in variables for name in RANK_COUNT_VARIABLES):
            return Topology(origin="NPROC_PER_NODE is not set")
        visible = count_devices(self._variables.get("CUDA_VISIBLE_DEVICES"), gpus)
        return torchrun_topology(options_in(variables), variables, "NPROC_PER_NODE", visible, self._arguments.problems)

    def _launch_variables(self) -> Mapping[str, str]:
        # The versions whose ENV block wins apply it after choosing the launcher.
        return self._invocation.environment.variables() if self._invocation.env_block_wins else self._variables

    def _with_parallelism(self, topology: Topology) -> Topology:
        return replace(topology, ranks_per_row=self._arguments.integer("sequence_parallel_size") or 1)

    def _read_zero(self) -> Zero:
        presets = self._at(history.ZERO_PRESETS)
        zero = Zero.read(self._invocation, presets)
        if not self._at(history.PRESETS_OWN_OPTIMIZER):
            return replace(zero, presets=presets)
        # A run that has such a preset must stay among them, and one that has none must not get one.
        return replace(zero, presets=presets, stages=(2, 3), preset_has_optimizer=True) if zero.preset else zero

    @property
    def _has_launcher(self) -> bool:
        by_variables = self._takes_rank_variables and any(
            name in self._launch_variables() for name in RANK_COUNT_VARIABLES
        )
        return by_variables or super()._has_launcher

    @property
    def _deepspeed_casts_weights(self) -> bool:
        arguments = self._arguments
        if self._is_2:  # its dtype decides the mixed precision too, and full tuning in fp16 loads float32
            return arguments.text("dtype") == "fp16" and self._trains_all_weights
        # For float32 weights it turns fp16 on, unless told not to.
        is_mixed = any(arguments.boolean(name, default=name == "fp16") for name in HALF_PRECISION_FLAGS)
        return (arguments.text("torch_dtype") or self._model.dtype) in FLOAT32 and is_mixed

    @property
    def _splits_model(self) -> bool:
        single = self._variables.get("SWIFT_SINGLE_DEVICE_MODE") == "1"
        return not single and (self._visible or 0) >= 2 * self._topology.ranks_per_node

    def _quantises(self) -> bool:
        return bool(self._arguments.integer("quant_bits", "quantization_bit", minimum=0))

    @property
    def _objective(self) -> str:
        subcommand = self._entry.subcommand
        if subcommand in ("sft", "pt"):
            return subcommand
        return self._arguments.text("rlhf_type") or ("dpo" if subcommand == "rlhf" else subcommand)

    @property
    def _trains_all_weights(self) -> bool:
        default = "full" if self._objective == "pt" and self._is_2 else "lora"
        return (self._arguments.text(*history.tuner_flags(self._version)) or default) == "full"

    @property
    def _vllm_mode(self) -> str | None:
        return super()._vllm_mode if self._objective in vllm.GENERATING_TASKS else None

    def _bind(self) -> dict[str, Binding]:
        arguments = self._arguments
        names = list(map(arguments.text, ("model_type", "template", "template_type")))
        self._vision_names: tuple[str, ...] | None = None
        caps = self._bind_caps(find_family(names, self._model), names, is_known=bool(self._model.config))
        eval_follows = self._is_2 and not arguments.boolean("predict_with_generate")
        return {
            "batch_size": count(arguments, *self._at(history.BATCH_FLAGS), default=1),
            "grad_accum": self._bind_accumulation(),
            "eval_batch_size": count(
                arguments,
                *self._at(history.EVAL_BATCH_FLAGS),
                default=lambda settings: settings.batch_size if eval_follows else 1,
            ),
            "max_length": self._bind_length(),
            **caps,
            "attention": attention(arguments, "attn_impl"),
            "checkpointing": self._bind_checkpointing(),
            "vision_checkpointing": self._bind_vision_checkpointing(),
            **(vllm.bind_in_swift(arguments) if self._vllm_mode == "colocate" else {}),
            **self._bind_rollouts(),
        }

    def _bind_rollouts(self) -> dict[str, Binding]:
        arguments = self._arguments
        bindings: dict[str, Binding] = {}
        if self._entry.program != "swift" or not self._at(history.HAS_ROLLOUT_KNOBS):
            return bindings
        if self._vllm_mode:
            bindings["sync_in_parts"] = vllm.bind_the_sync(arguments)
        if self._objective == "gkd" and arguments.given("teacher_model") and self._visible != 0:
            bindings["teacher_offload"] = named_switch(arguments, _TEACHER_OFFLOAD, is_on=self._offloads_teacher)
        return bindings

    @property
    def _offloads_teacher(self) -> bool:
        return self._arguments.boolean(_TEACHER_OFFLOAD)

    def _bind_caps(self, family: Family | None, names: Iterable[str | None], *, is_known: bool) -> dict[str, Binding]:
        utils = parse_version(self._versions.get("qwen-vl-utils"))
        self._pixels = Pixels(self._invocation, family, self._version, utils)
        frames = find_frame_control((*names, self._model.config.get("model_type"), self._model.short_name), family)
        self._frames = frames if family and not self._is_2 else None
        pixels = self._pixels.bind(is_known=is_known)
        return {"max_pixels": pixels, "max_frames": bind_frames(self._invocation, self._frames)}

    def learn_the_model(self, job: Job, vision_names: tuple[str, ...]) -> Job:
        if vision_names != self._vision_names:
            self._vision_names = vision_names
            family = family_of_template(vision_names, self._model)
            for knob, binding in self._bind_caps(family, vision_names, is_known=True).items():
                self.bindings[knob] = replace(binding, value=self.bindings[knob].value)  # which a render compares with
        others = {knob: why for knob, why in job.fixed.items() if knob not in _CAPS}
        fixed = {knob: why for knob in _CAPS if (why := self.bindings[knob].why_fixed)}
        return replace(job, fixed=others | fixed, pixel_control=self._pixels.control, frame_control=self._frames)

    def _bind_accumulation(self) -> Binding:
        """Its default depends on other settings, so it is always stated."""
        binding = count(self._arguments, "gradient_accumulation_steps", default=None, always=True)
        rows = self._at(history.DEFAULT_ROWS_GRPO if self._objective == "grpo" else history.DEFAULT_ROWS)
        if binding.value or rows is None:
            return replace(binding, value=binding.value or 1)
        return replace(
            binding,
            value=lambda settings: math.ceil(rows / (settings.batch_size * self._topology.ranks)),
            origin=f"default: {rows} / batch size / ranks, rounded up",
        )

    def _bind_length(self) -> Binding:
        arguments, default = self._arguments, 2048 if self._is_2 else None
        length = None if arguments.text("max_length") == "-1" else arguments.integer("max_length") or default
        return replace(flag(arguments, "max_length", value=length), write=self._write_length)

    def _write_length(self, draft: Draft, length: int | None) -> None:
        if length is None and not self._is_2:
            draft.arguments.remove("max_length")
            return
        draft.arguments.set("max_length", length or -1)
        if length and (self._arguments.integer("packing_length") or 0) > length:
            draft.arguments.set("packing_length", length)

    @property
    def _freezes_tower(self) -> bool:
        return self._arguments.boolean("freeze_vit", default=not (self._is_2 and self._trains_all_weights))

    def _bind_checkpointing(self) -> Binding:
        binding = switch(self._arguments, "gradient_checkpointing", default=True)
        return replace(binding, write=self._write_checkpointing)

    def _write_checkpointing(self, draft: Draft, is_on: bool) -> None:
        draft.arguments.set("gradient_checkpointing", is_on)
        name = self._at(history.VISION_CHECKPOINTING_FLAG)
        if name is None or self._arguments.given(name) or self._at(history.VISION_CHECKPOINTING_DEFAULT) is not None:
            return
        # Checkpointing a frozen tower gives its inputs gradients, and so builds a graph through it.
        if is_on and self._pixels.multimodal and self._freezes_tower:
            draft.arguments.set(name, False)

    def _bind_vision_checkpointing(self) -> Binding:
        name, is_on = self._at(history.VISION_CHECKPOINTING_FLAG), self._at(history.VISION_CHECKPOINTING_DEFAULT)
        if name is None or self._freezes_tower or not self._pixels.multimodal:
            return NO_VISION_TOWER
        return switch(
            self._arguments, name, default=lambda settings: settings.checkpointing if is_on is None else is_on
        )

    def _describe(self, job: Job) -> Job:
        arguments = self._arguments
        truncation = arguments.text("truncation_strategy") or ("left" if self._objective == "grpo" else "delete")
        by_model = self._model.short_name if self._model.config and not self._is_2 else ""
        return replace(
            job,
            task=self._objective,
            truncation=_TRUNCATION.get(truncation, truncation),
            truncation_flag="truncation_strategy",
            length_needs_restart=job.packing or truncation == "split",
            pixel_control=self._pixels.control,
            frame_control=self._frames,
            output_dir=self._invocation.path(arguments.text("output_dir") or os.path.join("output", by_model)),
            trains_all_weights=self._trains_all_weights,
        )

    def _evaluates_during_training(self) -> bool:
        arguments = self._arguments
        strategy = arguments.text(*self._eval_strategy_flags, *([] if self._is_2 else ["save_strategy"]))
        held_out = arguments.given("val_dataset", "cached_val_dataset", "custom_val_dataset_path", "eval_dataset")
        split = arguments.number(*self._at(history.VALIDATION_SPLIT)) > 0
        if self._is_2 and arguments.boolean("streaming"):
            split = bool(arguments.integer("streaming_val_size", minimum=0))
        return strategy != "no" and (bool(held_out) or split)

    def _warnings(self) -> list[str]:
        arguments = self._arguments
        warnings = [
            *super()._warnings(),
            *history.foreign_flags(arguments.names(), self._version),
            *self._pixels.warnings,
        ]
        if self._splits_model and not (self._has_launcher or self._topology.started_outside):
            warnings.append(
                f"{self._visible} GPUs are visible but NPROC_PER_NODE is not set, so one process splits the model over "
                f"them. For data parallelism, export NPROC_PER_NODE={self._visible}."
            )
        if self._splits_model and self._zero.used:
            warnings.append("ms-swift refuses DeepSpeed with several GPUs for each rank. Start one rank for each GPU.")
        if "NPROC_PER_NODE" in self._variables and not self._has_launcher:
            warnings.append("NPROC_PER_NODE has no effect here: only `swift` reads it, and before any ENV block.")
        if not self._is_2 and arguments.text("max_length") == "-1":
            warnings.append("max_length -1 means no limit only in ms-swift 2.x. Here every row is too long: remove it.")
        if self._is_2 and all(map(arguments.given, self._at(history.BATCH_FLAGS))):
            warnings.append("--batch_size has no effect: --per_device_train_batch_size overrides it.")
        if not (self._is_2 or self._model.quantised):
            details = ("quant_bits", "bnb_4bit_quant_type", "bnb_4bit_compute_dtype")
            warnings += idle_quantisation(arguments, details, ["quant_method"])
        return warnings

    def _traits(self) -> dict[str, object]:
        arguments, has_a_server = self._arguments, self._vllm_mode == "server"
        # A server keeps one with its own `vllm_enable_lora`, which the trainer's command does not show.
        replaces_the_adapter = "ms-swift" in self._versions and self._at(history.SENDS_ADAPTER_AT_START)
        names_no_model = self._is_2 or not arguments.given("model")
        return super()._traits() | {
            "ray": arguments.boolean("use_ray"),
            "server_keeps_adapter": has_a_server and not (self._trains_all_weights or replaces_the_adapter),
            "server_stays_taken": has_a_server and not self._at(history.RECONNECTS_TO_SERVER),
            "model_in_checkpoint": arguments.given("resume_from_checkpoint") and names_no_model,
            "old_swift": self._is_2,
            "offloads_teacher": self._offloads_teacher,
            # It calls the smoother itself, without the step's token count.
            "smooths_each_batch": arguments.number("label_smoothing_factor", 0) > 0,
            "spread_model": self._splits_model or arguments.given("device_map", "device_map_config"),
        }

    def _traits_of_rollouts(self) -> dict[str, object]:
        version, loss = self._versions.get("ms-swift"), " ".join(self._losses) or "grpo"
        found = objectives.traits_of_rollouts(self._objective, self._arguments)
        found["unknown_rollouts"] = unknown_step("ms-swift", version, self._objective)
        return found | {"unlisted": unlisted("ms-swift", version, self._objective, loss)}

    def _write_trial(self, draft: Invocation, trial: TrialRun) -> None:
        super()._write_trial(draft, trial)
        draft.arguments.set("check_model_is_latest" if self._is_2 else "check_model", False)

    def _write_cpu_flag(self, draft: Invocation) -> None:
        # 2.x has no such flag, and takes the CPU when it is shown no GPU.
        if not self._is_2:
            super()._write_cpu_flag(draft)
        if self._has_launcher:
            draft.arguments.set("ddp_backend", "gloo")
