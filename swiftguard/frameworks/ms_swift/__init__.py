"""ms-swift 2.x, 3.x and 4.x."""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from swiftguard.core import Job
from swiftguard.frameworks.command.files import SideFiles
from swiftguard.frameworks.command.installation import parse_version
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import LOOPBACK, Topology, count_devices, torchrun_topology
from swiftguard.frameworks.framework import CheckpointLayout, Framework
from swiftguard.frameworks.models import find_family
from swiftguard.frameworks.ms_swift import config
from swiftguard.frameworks.ms_swift import versions as history
from swiftguard.frameworks.ms_swift.pixels import Pixels
from swiftguard.frameworks.trainer_base import ACCUMULATION, CHECKPOINTING, SwiftConfig, TrainingCommand, TrialRun
from swiftguard.knobs import Settings

PROGRAMS = ("swift", "megatron")
RLHF_SHORTCUTS = ("dpo", "orpo", "simpo")
SUBCOMMANDS = ("sft", "pt", "rlhf", *RLHF_SHORTCUTS)

_ENTRY_FILE = re.compile(r"(?:^|[/.])swift[/.]cli[/.](_megatron[/.])?(sft|pt|rlhf|main)(?:\.py)?$")
_ENTRY_CALL = re.compile(r"\b(megatron_)?(sft|pt|pretrain|rlhf)_main\(\)")
_LAUNCH_VARIABLES = ("NPROC_PER_NODE", "NNODES")
_TRUNCATION = {"truncation_left": "left", "ignore": "delete"}


@dataclass(frozen=True)
class Entry:
    subcommand: str
    through_cli: bool  # the `swift` program, which expands config files and starts torchrun
    megatron: bool


def _match(invocation: Invocation) -> int:
    return 3 if _take_entry(copy.deepcopy(invocation)) else 0


def _take_entry(invocation: Invocation) -> Entry | None:
    target, items = invocation.launcher.target, invocation.arguments.flags.items
    name = os.path.basename(target[-1])
    file = _ENTRY_FILE.search(target[-1]) or _ENTRY_FILE.search(invocation.path(target[-1]))
    if file and file[2] != "main":
        return Entry(file[2], through_cli=False, megatron=bool(file[1]))
    if file or name in PROGRAMS:
        if not items or items[0].spelling or items[0].values[0] not in SUBCOMMANDS:
            return None
        if invocation.arguments.flags.find("help", "h"):
            return None
        target.append(items[0].values.pop(0))
        if not items[0].values:
            del items[0]
        return Entry(target[-1], through_cli=True, megatron=name == "megatron" or bool(file and file[1]))
    source = invocation.script_source()
    if "from swift" in source and (call := _ENTRY_CALL.search(source)):
        return Entry("pt" if call[2] == "pretrain" else call[2], through_cli=False, megatron=bool(call[1]))
    return None


class SwiftCommand(TrainingCommand):
    _variables_read = (
        *TrainingCommand._variables_read,
        *("NPROC_PER_NODE", "MASTER_PORT", "MAX_PIXELS", "VIDEO_MAX_PIXELS", "FPS_MAX_FRAMES"),
        *("IMAGE_MAX_TOKEN_NUM", "VIDEO_MAX_TOKEN_NUM", "MAX_SLICE_NUMS"),
    )
    _derives_accumulation = True

    def __init__(
        self, framework: Framework, invocation: Invocation, versions: Mapping[str, str], gpus: int | None
    ) -> None:
        arguments = invocation.arguments
        entry = _take_entry(invocation)
        assert entry
        self._entry = entry
        self._starts_torchrun = entry.through_cli and not invocation.launcher.distributes
        config.attach(invocation)
        names = [*arguments.names(), *(["config"] if arguments.flags.find("config") else [])]
        self._version = parse_version(versions.get("ms-swift")) or history.infer(
            names, arguments.text("deepspeed"), entry.subcommand
        )
        self._is_2 = self._version < (3,)
        config.settle_precedence(invocation, self._version, through_cli=entry.through_cli)
        super().__init__(framework, invocation, versions, gpus)
        if self._is_2:
            self._batch_flags = ("per_device_train_batch_size", "batch_size")
            self._eval_batch_flags = ("per_device_eval_batch_size", "eval_batch_size")
        else:
            self._eval_strategy_flags = ("eval_strategy",)
        self._ranks_per_row = arguments.integer("sequence_parallel_size") or 1
        self._choose_presets()
        family = find_family(map(arguments.text, ("model_type", "template", "template_type")), self._model)
        self._pixels = Pixels(invocation, family, self._version, parse_version(versions.get("qwen-vl-utils")))
        job = self._complete(
            self._describe(),
            splits_model=self._splits_model or bool(arguments.given("device_map", "device_map_config")),
            quantised=bool(arguments.integer("quant_bits", "quantization_bit", minimum=0)),
            groups_per_step=self._at(history.GRPO_GROUPS_PER_STEP),
        )
        self.job = self._as_megatron(job) if entry.megatron else job

    def as_swift_config(self) -> SwiftConfig:
        invocation = copy.deepcopy(self._invocation)
        launcher, subcommand = invocation.launcher, self._entry.subcommand
        if self._starts_torchrun:
            words = [*launcher.head, *launcher.target[:-1]]
            extra = {name: self._variables[name] for name in _LAUNCH_VARIABLES if name in self._variables}
        else:
            words = ["megatron" if self._entry.megatron else "swift"]
            extra = {"NPROC_PER_NODE": str(self._topology.ranks_per_node)} if launcher.distributes else {}
            if self._topology.devices is not None:
                extra["CUDA_VISIBLE_DEVICES"] = self._topology.devices
        if subcommand in RLHF_SHORTCUTS:
            # The shortcut would put its flag before the file, which must come first.
            invocation.arguments.set("rlhf_type", self.job.task)
            subcommand = "rlhf"
        return config.export(invocation, self._version, [*words, subcommand], extra)

    def _at(self, table: history.History[history.T]) -> history.T:
        return history.at(self._version, table)

    def _read_topology(self, gpus: int | None) -> Topology:
        variables = self._launch_variables()
        if not self._starts_torchrun:
            return super()._read_topology(gpus)
        if not any(name in variables for name in _LAUNCH_VARIABLES):
            return Topology(origin="NPROC_PER_NODE is not set")
        per_node, nodes = (variables.get(name, "1") for name in _LAUNCH_VARIABLES)
        visible = count_devices(self._variables.get("CUDA_VISIBLE_DEVICES"), gpus)
        return torchrun_topology(per_node, nodes, "NPROC_PER_NODE", visible, self._arguments.problems)

    def _launch_variables(self) -> Mapping[str, str]:
        # The versions whose ENV block wins apply it after choosing the launcher.
        return self._invocation.environment.variables() if self._invocation.env_block_wins else self._variables

    def _choose_presets(self) -> None:
        self._zero_presets = self._at(history.ZERO_PRESETS)
        preset = self._read_zero().preset
        if self._at(history.PRESETS_OWN_OPTIMIZER):
            # A run that has such a preset must stay among them, and one that has none must not get one.
            if preset:
                self._zero_stages = (2, 3)
            else:
                self._zero_presets = {}

    @property
    def _has_launcher(self) -> bool:
        by_variables = self._starts_torchrun and any(name in self._launch_variables() for name in _LAUNCH_VARIABLES)
        return by_variables or super()._has_launcher

    @property
    def _splits_model(self) -> bool:
        single = self._variables.get("SWIFT_SINGLE_DEVICE_MODE") == "1"
        return not single and (self._visible or 0) >= 2 * self._topology.ranks_per_node

    @property
    def _task(self) -> str:
        subcommand = self._entry.subcommand
        if subcommand in ("sft", "pt"):
            return subcommand
        return self._arguments.text("rlhf_type") or ("dpo" if subcommand == "rlhf" else subcommand)

    @property
    def _trains_all_weights(self) -> bool:
        default = "full" if self._task == "pt" and self._is_2 else "lora"
        return (self._arguments.text(*history.tuner_flags(self._version)) or default) == "full"

    def _describe(self) -> Job:
        arguments = self._arguments
        batch_size = arguments.integer(*self._batch_flags) or 1
        grad_accum, accumulation_origin = self._accumulation(batch_size)
        checkpointing = arguments.boolean(CHECKPOINTING, default=True)
        vision_flag = self._at(history.VISION_CHECKPOINTING_FLAG)
        settings = Settings(
            batch_size=batch_size,
            grad_accum=grad_accum,
            eval_batch_size=self._eval_batch(batch_size),
            max_length=self._max_length(),
            max_pixels=self._pixels.cap,
            checkpointing=checkpointing,
            vision_checkpointing=self._vision_checkpointing(checkpointing),
        )
        origins = {"grad_accum": accumulation_origin, "max_pixels": self._pixels.origin}
        origins["vision_checkpointing"] = arguments.origin(vision_flag or "", default="default")
        truncation = arguments.text("truncation_strategy") or ("left" if self._task == "grpo" else "delete")
        return Job(
            command=self._invocation.command,
            framework=self.framework.name,
            settings=settings,
            task=self._task,
            data_parallel=max(1, self._topology.ranks // self._ranks_per_row),
            origins=origins,
            warnings=tuple(self._own_warnings()),
            unsearchable="it trains in Ray workers" if arguments.boolean("use_ray") else None,
            unrehearsable=self._why_unrehearsable(),
            fixed={"max_pixels": reason} if (reason := self._pixels.why_fixed) else {},
            truncation=_TRUNCATION.get(truncation, truncation),
            truncation_flag="truncation_strategy",
            length_needs_restart=arguments.boolean("packing") or truncation == "split",
            pixel_control=self._pixels.control,
            evaluates=self._evaluates_during_training(),
            output_dir=self._invocation.path(arguments.text("output_dir") or self._default_output_dir()),
            trains_all_weights=self._trains_all_weights,
        )

    def _default_output_dir(self) -> str:
        return "output" if self._is_2 else os.path.join("output", self._model.short_name if self._model.config else "")

    def _accumulation(self, batch_size: int) -> tuple[int, str]:
        if typed := self._arguments.integer(ACCUMULATION):
            return typed, self._arguments.origin(ACCUMULATION, default="")
        rows = self._at(history.DEFAULT_ROWS_GRPO if self._task == "grpo" else history.DEFAULT_ROWS)
        if rows is None:
            return 1, "default"
        ranks = self._topology.ranks
        return max(1, math.ceil(rows / (batch_size * ranks))), f"default: {rows} / batch size / ranks, rounded up"

    def _eval_batch(self, batch_size: int) -> int:
        follows = self._is_2 and not self._arguments.boolean("predict_with_generate")
        return self._arguments.integer(*self._eval_batch_flags) or (batch_size if follows else 1)

    def _eval_batch_if_unchanged(self, settings: Settings) -> int:
        return self._eval_batch(settings.batch_size)

    def _max_length(self) -> int | None:
        if self._arguments.text("max_length") == "-1":
            return None
        return self._arguments.integer("max_length") or (2048 if self._is_2 else None)

    def _vision_checkpointing(self, checkpointing: bool) -> bool | None:
        flag = self._at(history.VISION_CHECKPOINTING_FLAG)
        frozen = self._arguments.boolean("freeze_vit", default=not (self._is_2 and self._trains_all_weights))
        if flag is None or frozen or not self._pixels.multimodal:
            return None
        default = self._at(history.VISION_CHECKPOINTING_DEFAULT)
        return self._arguments.boolean(flag, default=checkpointing if default is None else default)

    def _evaluates_during_training(self) -> bool:
        arguments = self._arguments
        strategy = arguments.text(*self._eval_strategy_flags, *([] if self._is_2 else ["save_strategy"]))
        held_out = arguments.given("val_dataset", "cached_val_dataset", "custom_val_dataset_path", "eval_dataset")
        split = arguments.number(*self._at(history.VALIDATION_SPLIT)) > 0
        if self._is_2 and arguments.boolean("streaming"):
            split = bool(arguments.integer("streaming_val_size", minimum=0))
        return strategy != "no" and (bool(held_out) or split)

    def _own_warnings(self) -> list[str]:
        arguments = self._arguments
        warnings = [*history.foreign_flags(arguments.names(), self._version), *self._pixels.warnings]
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
        if self._is_2 and all(map(arguments.given, self._batch_flags)):
            warnings.append("--batch_size has no effect: --per_device_train_batch_size overrides it.")
        return warnings

    def _as_megatron(self, job: Job) -> Job:
        integer = self._arguments.integer
        kinds = ("tensor_model", "pipeline_model", "context")
        data_parallel = max(1, job.world_size // math.prod(integer(f"{kind}_parallel_size") or 1 for kind in kinds))
        batch_size = integer("micro_batch_size") or 1
        settings = replace(
            job.settings,
            batch_size=batch_size,
            grad_accum=max(1, (integer("global_batch_size") or 16) // (batch_size * data_parallel)),
            checkpointing=self._arguments.text("recompute_granularity") != "none",
        )
        flags = {"batch_size": "micro_batch_size", "grad_accum": "global_batch_size"}
        flags["checkpointing"] = "recompute_granularity"
        origins = {knob: self._arguments.origin(flag, default="default") for knob, flag in flags.items()}
        return replace(
            job,
            settings=settings,
            data_parallel=data_parallel,
            origins=dict(job.origins) | origins,
            warnings=tuple(warning for warning in job.warnings if "another version" not in warning),
            unsearchable="Megatron has its own memory settings",
        )

    def _write_settings(self, draft: Invocation, settings: Settings, ranks: int, side: SideFiles) -> None:
        if self._entry.megatron:
            draft.arguments.set("micro_batch_size", settings.batch_size)
            return
        super()._write_settings(draft, settings, ranks, side)
        flag, wanted = self._at(history.VISION_CHECKPOINTING_FLAG), settings.vision_checkpointing
        if flag and wanted is not None and wanted != self._vision_checkpointing(settings.checkpointing):
            draft.arguments.set(flag, wanted)

    def _write_length(self, draft: Invocation, length: int | None) -> None:
        if length is None and not self._is_2:
            draft.arguments.remove("max_length")
            return
        draft.arguments.set("max_length", length or -1)
        if length and (self._arguments.integer("packing_length") or 0) > length:
            draft.arguments.set("packing_length", length)

    def _why_unrehearsable(self) -> str | None:
        if self._arguments.given("resume_from_checkpoint") and (self._is_2 or not self._arguments.given("model")):
            return "it takes its model from the checkpoint, which a trial does not load"
        return "sequence parallelism spreads each row over ranks" if self._ranks_per_row > 1 else None

    def _write_pixels(self, draft: Invocation, cap: int | None) -> None:
        self._pixels.write(draft, cap)

    def _write_trial(self, draft: Invocation, trial: TrialRun) -> None:
        super()._write_trial(draft, trial)
        draft.arguments.set("check_model_is_latest" if self._is_2 else "check_model", False)

    def _write_cpu_flag(self, draft: Invocation) -> None:
        # 2.x has no such flag, and takes the CPU when it is shown no GPU.
        if not self._is_2:
            super()._write_cpu_flag(draft)
        if self._has_launcher:
            draft.arguments.set("ddp_backend", "gloo")

    def _set_ranks(self, draft: Invocation, ranks: int, port: int | None) -> None:
        if not self._starts_torchrun:
            super()._set_ranks(draft, ranks, port)
            return
        values = {} if port is None and self._has_launcher else {"NPROC_PER_NODE": str(ranks)}
        if port is not None:
            values |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
            values |= {name: value for name, value in (("NNODES", "1"), ("NODE_RANK", "0")) if name in self._variables}
        for name, value in values.items():
            if draft.env_block_wins:
                draft.remove_variable(name)
            draft.environment.set(name, value)


MS_SWIFT = Framework(
    "ms-swift",
    _match,
    SwiftCommand,
    programs=PROGRAMS,
    packages=("swift.cli",),
    adapter="ms_swift",
    # 2.x puts the model type between the output folder and its versions.
    checkpoints=CheckpointLayout(r"v\d+-\d{8}-\d{6}", ("v*-*-*", "*/v*-*-*")),
)
