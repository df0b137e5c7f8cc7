"""From a command to a Job, for every framework built on transformers' Trainer."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from swiftguard.core import Job
from swiftguard.frameworks import allocator, features, objectives, optimizers, pitfalls, zero
from swiftguard.frameworks.bindings import Binding, by_side_file
from swiftguard.frameworks.command.arguments import FALSE_WORDS
from swiftguard.frameworks.command.files import ConfigFile
from swiftguard.frameworks.command.installation import Version, interpreter_of, parse_version
from swiftguard.frameworks.command.invocation import SHAPING_VARIABLE, Invocation, choosing_the_cpu
from swiftguard.frameworks.command.launchers import Accelerate
from swiftguard.frameworks.command.topology import Topology, count_devices, outside_topology
from swiftguard.frameworks.framework import Framework
from swiftguard.frameworks.models import Model
from swiftguard.runtime.shared import traits
from swiftguard.runtime.shared.knobs import SAVERS, Settings
from swiftguard.runtime.shared.plan import FOR_SPEED, IN_STEP_SAVERS
from swiftguard.runtime.shared.traits import why_not

NO_VISION_TOWER = Binding(None, why_fixed="no vision tower is known to be trained")
FLOAT32 = ("float32", "fp32")
HALF_PRECISION_FLAGS = ("fp16", "bf16", "fp16_full_eval", "bf16_full_eval")  # each turns on DeepSpeed's own
OUTPUT_FLAGS = (
    *("logging_dir", "log_dir", "log_file", "log_path", "tensorboard_dir", "save_dir", "save_path"),
    *("output_path", "output_file", "out_dir", "final_model_dir", "merged_output_dir", "wandb_save_dir"),
)

# Versions of transformers.
_FETCHES_WHOLE_STEPS_SINCE = (4, 46)
_STREAMED_SINCE = (5,)
_KEEPS_THE_STORED_DTYPE_SINCE = (5,)
_SMOOTHS_OVER_THE_STEP_SINCE = (5, 15)  # a label-smoothed loss is divided by the tokens of the whole step

_COUNTS_OF_ROWS = ("batch_size", "grad_accum", "eval_batch_size")
_MOST_ROWS = 1_000_000  # the search lists the divisors of batch × accumulation

_CACHES = ("cache_dir", "dataset_prepared_path", "tokenized_path")
_NOT_INPUTS = frozenset({"output_dir", *_CACHES, "resume_from_checkpoint", "run_name", *OUTPUT_FLAGS})
# The knobs that a trait can fix, each with what it then forbids.
_FORBIDDEN_AS = {
    "batch_size": traits.BATCH,
    "grad_accum": traits.BATCH,
    "eval_batch_size": traits.EVAL_BATCH,
    "zero_stage": traits.STAGE,
    "offload": traits.OFFLOAD,
}
_RESETS_FSDP_SINCE = (2, 13)
_SWIFTS_FSDP2 = {"fsdp_version": 2, "activation_checkpointing": True}  # its preset
_WITH_A_REFERENCE = ("dpo", "kto")
_OWN_LOADERS = ("LLaMA-Factory", "Axolotl")
_FSDP_CHECKPOINTING = ("activation_checkpointing", "fsdp_activation_checkpointing")
_INPUT_WORDS = ("data", "model", "file", "path", "config", "adapters", "plugins", "tokenizer", "folder", "system")


class CommandReader(ABC):
    """A subclass binds the knobs, and supplies what its framework does differently."""

    framework: Framework
    match: Callable[[Invocation], int]  # 0 if the command is not its own. The highest wins; "some Trainer script" is 1

    _eval_strategy_flags: Sequence[str] = ("eval_strategy", "evaluation_strategy")
    _model_flags: Sequence[str] = ("model", "model_id_or_path", "model_name_or_path", "model_path", "model_name")
    _variables_read: Sequence[str] = ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF")
    _default_vllm_mode: str | None = None

    def __init__(self, invocation: Invocation, versions: Mapping[str, str], gpus: int | None) -> None:
        self._invocation = invocation
        self._arguments = invocation.arguments
        self._versions = versions
        invocation.launcher.load(invocation.environment, self._arguments.problems)
        self._variables = invocation.variables()
        self._topology = self._read_topology(gpus)
        if self._topology.ranks == 1 and not self._has_launcher:
            reads_slurm = "SLURM_NTASKS" in self._variables and "SLURM_" in invocation.script_source()
            self._topology = outside_topology(self._variables, reads_slurm=reads_slurm) or self._topology
        if self._topology.devices is not None:
            self._variables["CUDA_VISIBLE_DEVICES"] = self._topology.devices
        self._asks_for_cpu = (
            self._topology.on_cpu
            or any(map(self._arguments.boolean, ("use_cpu", "no_cuda")))
            or bool(choosing_the_cpu(self._variables))
            or count_devices(self._variables.get("CUDA_VISIBLE_DEVICES"), None) == 0
        )
        self._visible = 0 if self._asks_for_cpu else count_devices(self._variables.get("CUDA_VISIBLE_DEVICES"), gpus)
        name = self._arguments.text(*self._model_flags)
        self._model = Model.inspect(name, invocation.path(name)) if name else Model()
        self._zero = self._read_zero()
        self._topology = self._with_parallelism(self._topology)
        files = invocation.command.files
        self.bindings = {
            "expandable_segments": allocator.bind(self._variables),
            **{name: by_side_file(name, files) for name in (*IN_STEP_SAVERS, "streamed_layers")},
            **dict.fromkeys(FOR_SPEED, Binding(None)),  # only a plan turns them
            **self._zero.bind(),
            **self._bind(),
        }
        if self._uses_fsdp:
            self.bindings["gradient_sync"] = by_side_file("gradient_sync", files, "each-batch", "each-step")
        self.job = self._read_job()
        swift = parse_version(versions.get("ms-swift"))
        self.job = replace(self.job, on_offer=features.on_offer(self.job.trainer, self.features, swift))

    @property
    def saves_on_each_node(self) -> bool:
        return self._arguments.boolean("save_on_each_node")

    @property
    def interpreter(self) -> str | None:
        return interpreter_of(self._invocation.launcher.program, self._invocation.environment)

    @property
    def features(self) -> set[str]:
        """Those that it uses, by their names in `features`."""
        source = self._invocation.script_source() if self.framework.is_script else ""
        found = {
            **features.shown_by(self._arguments, self._model, source, quantises=self._quantises()),
            "lora": not self.job.trains_all_weights,
            "sequence_parallel": self._topology.ranks_per_row > 1,
            "compiled": self._compiles,
        }
        return {name for name, is_used in found.items() if is_used}

    def loaded_size(self) -> int | None:
        """Of the weights on a device. A hub's model is looked for in its cache, where a launch has put it."""
        name, arguments = self._model.name, self._arguments
        model = self._model if self._model.weights_size else Model.in_a_cache(name, self._variables)
        dtype = arguments.text("torch_dtype", "dtype", "model_dtype")
        is_silent = self.job.task == "script" and not re.search("dtype|half", self._invocation.script_source())
        if dtype is None and is_silent and (self._transformers or ()) < _KEEPS_THE_STORED_DTYPE_SINCE:
            dtype = "float32"
        bits = None
        if "quantisation" in self.features:
            is_8 = arguments.boolean("load_in_8bit") or arguments.text("quant_bits", "quantization_bit", "bits") == "8"
            bits = 8 if is_8 else 4
        return model.loaded_size(dtype, bits)

    def learn_the_model(self, job: Job, vision_names: tuple[str, ...]) -> Job:
        """From now on commands are written for the model that the trainer has named. Returns `job` with its caps."""
        return job

    @abstractmethod
    def _bind(self) -> dict[str, Binding]:
        """By the name of the knob. One without a binding is left alone."""

    @abstractmethod
    def _describe(self, job: Job) -> Job:
        """Adds the framework's own findings to those that hold for any Trainer."""

    @abstractmethod
    def _with_parallelism(self, topology: Topology) -> Topology: ...

    @property
    @abstractmethod
    def _objective(self) -> str:
        """Such as sft or dpo, for `objectives`."""

    @abstractmethod
    def _quantises(self) -> bool: ...

    @abstractmethod
    def _evaluates_during_training(self) -> bool: ...

    def _read_topology(self, gpus: int | None) -> Topology:
        return self._invocation.launcher.topology(self._variables, gpus, self._arguments.problems)

    def _read_zero(self) -> zero.Zero:
        return zero.Zero.read(self._invocation, {})

    @property
    def _losses(self) -> list[str]:
        return self._arguments.values("loss_type") or []

    @property
    def _resumes_from(self) -> str | None:
        """The checkpoint that the typed command goes on from; true where it is left to the Trainer to find."""
        typed = self._arguments.text("resume_from_checkpoint") or "none"
        return None if typed.lower() in ("none", "false") else typed

    @property
    def _has_launcher(self) -> bool:
        return self._invocation.launcher.distributes or isinstance(self._invocation.launcher, Accelerate)

    @property
    def _uses_fsdp(self) -> bool:
        launcher = self._invocation.launcher
        typed = self._arguments.values("fsdp")
        by_flag = typed is not None and " ".join(typed or ["true"]).lower() not in ("", "false")
        return by_flag or (isinstance(launcher, Accelerate) and launcher.mode == "FSDP")

    @property
    def _streams(self) -> bool:
        return any(map(self._arguments.boolean, ("streaming", "dataset_streaming")))

    @property
    def _uses_vllm(self) -> bool:
        return self._arguments.boolean("use_vllm")

    @property
    def _vllm_mode(self) -> str | None:
        """colocate or server. None without vLLM, or where the command does not show which."""
        if not self._uses_vllm:
            return None
        has_address = self._arguments.given("vllm_server_host", "vllm_server_base_url")
        return "server" if has_address else self._arguments.text("vllm_mode") or self._default_vllm_mode

    @property
    def _compiles(self) -> bool:
        launcher, arguments = self._invocation.launcher, self._arguments
        by_launcher = launcher.setting("dynamo_backend") if isinstance(launcher, Accelerate) else None
        backend = by_launcher or self._variables.get("ACCELERATE_DYNAMO_BACKEND") or "no"
        by_flag = arguments.boolean("torch_compile") or arguments.given("torch_compile_backend", "torch_compile_mode")
        return bool(by_flag) or backend.lower() not in FALSE_WORDS

    @property
    def _groups_by_length(self) -> bool:
        by_strategy = self._arguments.text("train_sampling_strategy") in ("group_by_length", "batch_rebalance")
        return self._arguments.boolean("group_by_length") or by_strategy

    @property
    def _transformers(self) -> Version | None:
        return parse_version(self._versions.get("transformers"))

    @property
    def _deepspeed_casts_weights(self) -> bool:
        """Under mixed precision the Trainer keeps float32 weights as they are, and DeepSpeed does not."""
        dtype = self._arguments.text("torch_dtype", "dtype", "model_dtype")
        return dtype in FLOAT32 and any(map(self._arguments.boolean, HALF_PRECISION_FLAGS))

    def _fsdp_checkpoints(self) -> bool:
        return any(str(own).lower() not in FALSE_WORDS for own in self._fsdp_options(*_FSDP_CHECKPOINTING))

    def _odd_fsdp(self) -> str | None:
        """As far as the command shows. The default version differs between trainers, so the Trainer tells that."""
        if "1" in map(str, self._fsdp_options("fsdp_version", "version")):
            return "FSDP 1"
        torch = parse_version(self._versions.get("torch"))
        return "FSDP of a torch before 2.13" if torch and torch < _RESETS_FSDP_SINCE else None

    def _fsdp_options(self, *keys: str) -> list[object]:
        """The values that the launcher and the arguments give to any of these."""
        launcher = self._invocation.launcher
        found: list[object] = [launcher.setting(key) for key in keys if isinstance(launcher, Accelerate)]
        for name in ("fsdp", "fsdp_config"):
            config, typed = self._arguments.mapping(name), self._arguments.text(name) or ""
            if typed.endswith(".json"):
                file = ConfigFile.load(self._invocation.path(typed), "the FSDP config", self._arguments.problems)
                config = file.content if file else {}
            options = config.get("fsdp_config", config)
            options = _SWIFTS_FSDP2 if typed == "fsdp2" else options
            found += map(options.get, keys) if isinstance(options, dict) else ()
        return list(filter(None, found))

    def _read_job(self) -> Job:
        arguments, topology, settings = self._arguments, self._topology, Settings()
        bindings = dict(self.bindings)
        for knob, default in vars(Settings()).items():  # in this order, since a default may follow an earlier knob
            unbound = Binding(default, why_fixed="swiftguard knows no setting for it in this trainer")
            settings = replace(settings, **{knob: bindings.setdefault(knob, unbound).value_with(settings)})
        for knob in _COUNTS_OF_ROWS:
            if (getattr(settings, knob) or 0) > _MOST_ROWS:
                arguments.problems.append(f"{knob} is over {_MOST_ROWS:,}, from {bindings[knob].origin}. Lower it")
                settings = settings.with_values_of(Settings(), (knob,))  # as for any value that is refused
        if self._uses_fsdp and self._fsdp_checkpoints():
            settings, reason = replace(settings, checkpointing=True), "FSDP's activation checkpointing is on"
            by_fsdp = replace(bindings["checkpointing"], value=True, write=None, why_fixed=reason)
            self.bindings["checkpointing"] = bindings["checkpointing"] = by_fsdp
        if self._uses_vllm and not (segments := bindings["expandable_segments"]).why_fixed:
            bindings["expandable_segments"] = replace(segments, why_fixed="it conflicts with vLLM's own memory pool")
        max_steps = arguments.integer("max_steps", minimum=None) or 0
        resume, found = self._resumes_from, self._traits()
        found["guarded_rollouts"] = not why_not(traits.GUARD, found) and found.get("generates")
        reasons = {knob: binding.why_fixed for knob, binding in bindings.items()}
        reasons |= {knob: reasons[knob] or why_not(change, found) for knob, change in _FORBIDDEN_AS.items()}
        job = Job(
            command=self._invocation.command,
            framework=self.framework.name,
            settings=settings,
            world_size=topology.ranks,
            data_parallel=topology.data_parallel,
            on_cpu=self._asks_for_cpu,
            env={name: value for name, value in sorted(self._variables.items()) if SHAPING_VARIABLE.fullmatch(name)},
            versions=dict(self._versions),
            origins={knob: bindings[knob].origin for knob in vars(settings)} | {"world_size": topology.origin},
            warnings=(*self._warnings(), *self._zero.mismatches(self._invocation, settings, topology.ranks)),
            unsearchable=why_not(traits.SEARCH, found),
            unrehearsable=why_not(traits.REHEARSAL, found),
            why_unguarded=why_not(traits.GUARD, found),
            why_throwaway=why_not(traits.UNDO, found),
            why_flags_differ=why_not(traits.FLAGS, found),
            why_not_resumed=why_not(traits.RESUME, found),
            started_outside=topology.started_outside,
            nodes=topology.nodes,
            meeting=topology.meeting,
            fixed={knob: why for knob, why in reasons.items() if why},
            model_max_length=self._model.max_length,
            packing=arguments.boolean("packing"),
            streams=self._streams,
            evaluates=self._evaluates_during_training(),
            max_steps=max_steps if max_steps > 0 else None,
            order_follows_batch=self._groups_by_length,
            resume_from=self._invocation.path(resume) if resume and resume.lower() != "true" else None,
            inputs=tuple(dict.fromkeys(self._inputs())),
            weights_size=self._model.weights_size,
        )
        job = self._describe(self._with_zero_offer(job))
        job = replace(job, fixed={**self._useless_savers(job), **self._unstreamed(job, found), **job.fixed})
        warnings = (*job.warnings, *(f"{problem}." for problem in arguments.problems))
        return replace(job, unsearchable=next(iter(arguments.problems), job.unsearchable), warnings=warnings)

    def _useless_savers(self, job: Job) -> dict[str, str]:
        """As far as the command shows. The check has the last word on the others."""
        if job.why_unguarded:
            return dict.fromkeys(SAVERS, job.why_unguarded)
        return {"activation_offload": "the run is in host memory already"} if self._visible == 0 else {}

    def _unstreamed(self, job: Job, found: traits.Traits) -> dict[str, str]:
        arguments = self._arguments
        is_another_kind = (
            arguments.text("quantization_bit", "quant_bits", "bits") not in (None, "4")
            or arguments.text("quant_method") not in (None, "bnb")
            or arguments.boolean("load_in_8bit")
        )
        has_a_reference = self._objective in _WITH_A_REFERENCE
        own = {
            "nothing_frozen": job.trains_all_weights and not has_a_reference,
            "odd_quantisation": self._model.quantised or (self._quantises() and is_another_kind),
            "several_cards": found.get("spread_model") and (self._visible or 0) > 1,
            "older_loader": (self._transformers or ()) < _STREAMED_SINCE,
            "own_loader": job.variant in _OWN_LOADERS and job.variant,
        }
        reason = why_not(traits.STREAM | traits.GUARD, {**found, **own})
        return {"streamed_layers": reason} if reason else {}

    def _traits(self) -> dict[str, object]:
        """By their names in the table of traits. A framework adds its own."""
        arguments, topology, task = self._arguments, self._topology, self._objective
        smooths_over_the_step = (self._transformers or ()) >= _SMOOTHS_OVER_THE_STEP_SINCE
        launcher = self._invocation.launcher
        is_cut_off = topology.meeting is None
        is_inspected = self._versions.keys() & {"ms-swift", "transformers"}
        has_no_stage = self._zero.used and not self._zero.stage
        return {
            "server_stays_taken": self._vllm_mode == "server",
            "lone_rank": is_cut_off and topology.started_outside and f"{topology.ranks} ranks ({topology.origin})",
            "nodes_cannot_meet": is_cut_off and topology.nodes > 1 and topology.rendezvous,
            "deepspeed": self._zero.used,
            "odd_deepspeed": has_no_stage and "no stage of ZeRO",
            "streams": self._streams,
            "resumes": self._resumes_from,
            "old_transformers": self._transformers and self._transformers < _FETCHES_WHOLE_STEPS_SINCE,
            "no_transformers": self._versions and "transformers" not in self._versions,
            "fsdp": self._uses_fsdp,
            "odd_fsdp": self._uses_fsdp and self._odd_fsdp(),
            "sequence_parallel": topology.ranks_per_row > 1,
            "colocated_vllm": self._vllm_mode == "colocate",
            "data_parallel": topology.replicas > 1,
            "compiled": self._compiles,
            "finds_its_batch": arguments.boolean("auto_find_batch_size"),
            "drops_last": arguments.boolean("dataloader_drop_last"),
            "groups_by_length": self._groups_by_length,
            "smooths_each_batch": arguments.number("label_smoothing_factor", 0) > 0 and not smooths_over_the_step,
            **({} if self._zero.supplies_optimizer else optimizers.traits_of(arguments)),
            **objectives.traits_of(task, self._losses, arguments, self._variables),
            **(self._traits_of_rollouts() if task in objectives.GENERATING_TASKS else {}),
            "shared_rollouts": (self._uses_fsdp or has_no_stage) and objectives.GENERATING_TASKS.get(task),
            "no_deepspeed": is_inspected and "deepspeed" not in self._versions and not self._zero.used,
            "no_process_group": isinstance(launcher, Accelerate) and not launcher.distributes and topology.ranks == 1,
            "float32_weights": self._deepspeed_casts_weights and not self._zero.used,
            "on_the_host": self._visible == 0,
            "one_rank": topology.ranks == 1,
        }

    def _traits_of_rollouts(self) -> dict[str, object]:
        """For a task that generates. A framework overrides it where `rollout_rules` lists its trainers."""
        return dict.fromkeys(("unlisted", "unknown_rollouts"), self._objective.upper())

    def _warnings(self) -> list[str]:
        flags = dict.fromkeys(name for binding in self.bindings.values() for name in binding.flags)
        per_node = self._topology.ranks_per_node
        warnings = [
            *self._invocation.notes,
            *pitfalls.misspelt_variables(self._variables, self._variables_read),
            *pitfalls.overridden_flags(self._arguments, flags),
        ]
        shown, selected = self._invocation.variables().get("CUDA_VISIBLE_DEVICES"), self._topology.devices
        if shown is not None and selected not in (None, shown):
            warnings.append(f"CUDA_VISIBLE_DEVICES={shown} has no effect: the launcher selects devices {selected}.")
        if self._visible and per_node > self._visible and not self._topology.started_outside:
            warnings.append(f"{per_node} ranks are started, but only {self._visible} GPU(s) are visible.")
        if self._arguments.boolean("auto_find_batch_size"):
            warnings.append("auto_find_batch_size changes the effective batch after running out of memory. Remove it.")
        return warnings

    def _with_zero_offer(self, job: Job) -> Job:
        quantised = self._quantises() or self._model.quantised
        stages = tuple(stage for stage in self._zero.stages if stage < 3 or not quantised)
        if self._deepspeed_casts_weights and self._zero.preset and self._zero.stage:
            stages = tuple(filter(None, stages))  # stage 0 would remove the preset, and with it the cast
        offload_stages = () if "offload" in job.fixed else tuple(stage for stage in stages if stage >= 2)
        return replace(job, zero_stages=() if "zero_stage" in job.fixed else stages, offload_stages=offload_stages)

    def _inputs(self) -> list[str]:
        configs = (self._arguments.config, self._invocation.launcher.config)
        paths = [self._zero.path, *(config.path for config in configs if config)]
        for name in self._arguments.names():
            if name not in _NOT_INPUTS and any(word in name for word in _INPUT_WORDS):
                # ms-swift writes a sample count after `#`, and subsets after `:`.
                for value in filter(None, self._arguments.values(name) or []):
                    spellings = (value, value.partition("#")[0], value.partition("#")[0].partition(":")[0])
                    found = filter(os.path.exists, map(self._invocation.path, filter(None, spellings)))
                    paths.append(next(found, None))
        return [path for path in paths if path]
