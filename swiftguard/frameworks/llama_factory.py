"""LLaMA-Factory: `llamafactory-cli train`, `lmf train`, and the code that they run."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from swiftguard.core import Command, Job, UserError
from swiftguard.documents import DOCUMENT_SUFFIXES, parse_document
from swiftguard.frameworks import allocator, program
from swiftguard.frameworks.bindings import Binding, Draft, attention
from swiftguard.frameworks.command.flags import Flag
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.topology import LOOPBACK, Topology, count_devices, options_in, torchrun_topology
from swiftguard.frameworks.hf_trainer import attach_config
from swiftguard.frameworks.pitfalls import idle_quantisation
from swiftguard.frameworks.writing import TrialRun
from swiftguard.runtime.shared.knobs import Settings

_PROGRAMS = ("llamafactory-cli", "lmf")
_PACKAGES = ("llamafactory.cli", "llamafactory.launcher")
_DEFAULT_LENGTH = 2048
_DISABLES = "disable_gradient_checkpointing"
_ATTENTION: Mapping[str | None, str | None] = {"auto": None, "disabled": "eager"}


def _subcommand(invocation: Invocation) -> str | None:
    return program.subcommand(invocation, _PROGRAMS, r"llamafactory\.cli")


def _match(invocation: Invocation) -> int:
    if _subcommand(invocation) == "train" or program.names_its_code(invocation, r"llamafactory\.launcher"):
        return 3
    source = invocation.script_source()
    if "from llamafactory" in source or not program.names_its_code(invocation, r"src\.train"):
        return 3 if "from llamafactory" in source and "run_exp()" in source else 0
    # Its entry file, where that cannot be read, is known by its place and by a key that no other script has.
    invocation = copy.deepcopy(invocation)
    attach_config(invocation, strict=False)
    return 3 if invocation.arguments.given("finetuning_type") else 0


class LlamaFactoryCommand(program.ProgramCommand):
    NAME = "LLaMA-Factory"
    framework = replace(program.ProgramCommand.framework, programs=_PROGRAMS, packages=_PACKAGES)
    match = staticmethod(_match)
    _variables_read = (*program.ProgramCommand._variables_read, "NPROC_PER_NODE", "MASTER_PORT", "FORCE_TORCHRUN")
    _list_keys = ("label_names", "report_to")

    def render(self, settings: Settings, side_dir: Path, **options: Any) -> Command:
        """Its launcher splits the arguments at every space, so a path of ours that holds one is made relative."""
        command, typed = super().render(settings, side_dir, **options), self.job.command.argv
        if not (self._takes_rank_variables and (self._starts_torchrun or settings.zero_stage)):
            return command
        spaced = {word for word in command.argv if word not in typed and os.path.isabs(word) and re.search(r"\s", word)}
        shorter = {path: os.path.relpath(path, self._invocation.environment.cwd) for path in spaced}
        for path in shorter.values():
            if re.search(r"\s", path) and not options.get("trial"):
                raise UserError(
                    f"LLaMA-Factory cannot pass the path {path!r} to its ranks. "
                    "Choose a --state-dir and a --recipe with no space in them."
                )
        return replace(command, argv=tuple(shorter.get(word, word) for word in command.argv))

    def _read_command(self, invocation: Invocation) -> None:
        self._takes_rank_variables = _subcommand(invocation) is not None and not invocation.launcher.distributes
        if _subcommand(invocation):
            invocation.take_subcommand()
        arguments = invocation.arguments
        path, *overrides = arguments.flags.words() or [""]
        if path.endswith(DOCUMENT_SUFFIXES) and not path.startswith("-"):
            parts = (word.partition("=") for word in overrides)
            items = (Flag(key, [value], joined=True) if equals else Flag("", [key]) for key, equals, value in parts)
            arguments.flags.items = [Flag("", [path]), *items]
            invocation.take_config(arguments.flags.items[0], self.NAME)
            arguments.edits_the_file = True
            if dashed := next((word for word in overrides if word.startswith("-")), None):
                arguments.problems.append(f"after a config file, LLaMA-Factory takes key=value, and not {dashed}")
            arguments.remove(*(word.partition("=")[0] for word in overrides if word.endswith(("=null", "=~"))))
        lacks_its_head = arguments.text("stage") == "rm" and arguments.text("finetuning_type") in ("full", "freeze")
        self._looks_for_a_checkpoint = not (arguments.boolean("overwrite_output_dir") or lacks_its_head)

    def _in_a_file(self, item: Flag) -> Any:
        if not self._arguments.edits_the_file:
            return super()._in_a_file(item)
        return parse_document(f"value: {item.values[0]}".encode(), item.name, as_json=False)["value"]

    def _is_enabled(self, variable: str, default: str = "0") -> bool:
        return self._variables.get(variable, default).lower() in ("true", "y", "1")

    def _read_topology(self, gpus: int | None) -> Topology:
        variables = self._variables
        selection = variables.get("CUDA_VISIBLE_DEVICES", variables.get("ASCEND_RT_VISIBLE_DEVICES"))
        visible = count_devices(selection, gpus)
        is_for_another_machine = selection is None and not gpus  # as in count_devices
        has_several = "NPROC_PER_NODE" in variables if is_for_another_machine else (visible or 0) > 1
        is_forced = self._is_enabled("FORCE_TORCHRUN") or self._is_enabled("USE_MCA")
        self._starts_torchrun = self._takes_rank_variables and (is_forced or has_several)
        if not self._starts_torchrun:
            return super()._read_topology(gpus)
        origin = "NPROC_PER_NODE" if "NPROC_PER_NODE" in variables else "LLaMA-Factory: one rank for each visible GPU"
        options = {"nproc_per_node": "gpu", **options_in(variables)}
        if "RDZV_ID" in variables:
            options["rdzv_backend"] = "c10d"
            options["rdzv_endpoint"] = f"{options.get('master_addr', LOOPBACK)}:{options.get('master_port')}"
            if "MIN_NNODES" in variables and "MAX_NNODES" in variables:
                options["nnodes"] = f"{variables['MIN_NNODES']}:{variables['MAX_NNODES']}"
        topology = torchrun_topology(options, variables, origin, visible, self._arguments.problems)
        if "MASTER_PORT" not in variables:
            return replace(topology, rendezvous="each of its nodes would pick a port of its own. Set MASTER_PORT")
        return topology

    @property
    def _has_launcher(self) -> bool:
        return self._starts_torchrun or super()._has_launcher

    def _set_ranks(self, draft: Invocation, ranks: int, port: int | None) -> None:
        if self._takes_rank_variables and (port is not None or not self._has_launcher):
            draft.environment.set("FORCE_TORCHRUN", "1")
        if self._takes_rank_variables and port is not None:
            draft.remove_variable("RDZV_ID")
        super()._set_ranks(draft, ranks, port)

    @property
    def _objective(self) -> str:
        stage, loss = self._arguments.text("stage") or "sft", self._arguments.text("pref_loss")
        return loss if stage == "dpo" and loss in ("orpo", "simpo") else stage

    @property
    def _losses(self) -> list[str]:
        weighs_bco = self._arguments.number("pref_bco_weight", 0) > 0
        return (self._arguments.values("pref_loss") or []) + ["bco_pair"] * weighs_bco

    @property
    def _packs(self) -> bool:
        return self._arguments.boolean("neat_packing") or self._arguments.boolean("packing", self._objective == "pt")

    @property
    def _may_not_train(self) -> bool:
        return not self._arguments.boolean("do_train")

    def _bind(self) -> dict[str, Binding]:
        bindings, arguments = super()._bind(), self._arguments
        why_fixed = program.PACKING_SETS_THE_STEP if self._packs else None
        # A launch with a lower cap would read, or write, that folder all the same.
        if arguments.given("tokenized_path"):
            why_fixed = "the rows are kept, already cut, in tokenized_path"
            bindings["max_pixels"] = replace(bindings["max_pixels"], why_fixed=why_fixed)
        bindings["max_length"] = self._bind_length("cutoff_len", default=_DEFAULT_LENGTH, why_fixed=why_fixed)
        if self._starts_torchrun and self._is_enabled("OPTIM_TORCH", "1"):
            bindings["expandable_segments"] = allocator.turned_on_by(self.NAME)
        return bindings

    def _bind_attention(self) -> Binding:
        return attention(self._arguments, "flash_attn", _ATTENTION)

    def _bind_checkpointing(self) -> Binding:
        """It turns checkpointing on as it loads the model, whatever the Trainer's own flag says."""
        arguments, by_trainer = self._arguments, super()._bind_checkpointing()

        def write(draft: Draft, is_on: bool) -> None:
            draft.arguments.set(_DISABLES, not is_on)
            if not is_on:
                draft.arguments.remove(*by_trainer.flags)
            elif not (draft.settings.zero_stage or arguments.given("use_reentrant_gc")):
                draft.arguments.set("use_reentrant_gc", False)  # as it was rehearsed

        is_on = by_trainer.value or not arguments.boolean(_DISABLES)
        return replace(by_trainer, value=is_on, origin=arguments.origin(_DISABLES), write=write, flags=(_DISABLES,))

    def _describe(self, job: Job) -> Job:
        is_full = self._arguments.text("finetuning_type") == "full"
        return replace(super()._describe(job), packing=self._packs, trains_all_weights=is_full)

    def _inputs(self) -> list[str]:
        data = self._invocation.path(self._arguments.text("dataset_dir") or "data")
        return [*super()._inputs(), *filter(os.path.isdir, [data])]

    def _traits(self) -> dict[str, object]:
        return super()._traits() | {
            **{engine: self._is_enabled(engine.upper()) for engine in ("use_v1", "use_mca", "use_kt")},
            "ray": self._is_enabled("USE_RAY"),
            "badam": self._arguments.boolean("use_badam"),
            "loses_its_head": self._objective == "rm",
        }

    def _warnings(self) -> list[str]:
        arguments, warnings = self._arguments, super()._warnings()
        if self._takes_rank_variables and not self._starts_torchrun:
            if self._zero.used:
                warnings.append("On one GPU, LLaMA-Factory refuses DeepSpeed unless FORCE_TORCHRUN=1 is set.")
            if self._variables.get("NPROC_PER_NODE", "1") != "1" or self._variables.get("NNODES", "1") != "1":
                warnings.append(
                    "With one GPU, NPROC_PER_NODE and NNODES have no effect unless FORCE_TORCHRUN=1 is set."
                )
        if not (arguments.boolean("gradient_checkpointing", default=True) or arguments.boolean(_DISABLES)):
            warnings.append(f"gradient_checkpointing false has no effect: only {_DISABLES} turns it off.")
        for name in filter(arguments.given, ("max_length", "max_seq_length", "model_max_length")):
            warnings.append(f"{name} does not limit the rows that LLaMA-Factory trains on. cutoff_len does.")
        if not self._model.quantised:
            details = ("quantization_type", "quantization_method", "double_quantization")
            warnings += idle_quantisation(arguments, details, ["quantization_bit"])
        return warnings

    def _write_trial(self, draft: Invocation, trial: TrialRun) -> None:
        super()._write_trial(draft, trial)
        draft.arguments.remove("use_swanlab")
