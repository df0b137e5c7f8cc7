"""TRL: the program `trl` with the scripts that it starts, and any other script that uses one of its trainers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from swiftguard.core import Job
from swiftguard.frameworks import objectives, program, vllm
from swiftguard.frameworks.bindings import Binding
from swiftguard.frameworks.command.flags import Flag
from swiftguard.frameworks.command.installation import parse_version
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import Torchrun
from swiftguard.frameworks.command.topology import Topology, count_devices
from swiftguard.frameworks.hf_trainer import TRL_CONFIG, TRL_TRAINER, ScriptCommand, source_of
from swiftguard.frameworks.pitfalls import idle_quantisation
from swiftguard.frameworks.trl import launching
from swiftguard.runtime.shared.rollout_rules import unknown_step, unlisted

SUBCOMMANDS = ("sft", "dpo", "kto", "reward", "grpo", "rloo", "distillation")

_CHECKPOINTS_SINCE = (0, 22)
_MAX_LENGTH_IN_SFT_SINCE = (0, 16)  # before, it was max_seq_length
_BNPO_BY_DEFAULT = ((0, 17), (0, 22))
_ROUTER_LOSS_SINCE = (1, 0)  # in GRPO and RLOO, where the model's config turns it on
_COLOCATES_SINCE = (1, 0)
_DEFAULT_LENGTH = 1024
_GENERATING = ("grpo", "rloo", "distillation")


def _match_script(invocation: Invocation) -> int:
    return 2 if _method(source_of(invocation)) and ScriptCommand.match(invocation) else 0


def _method(source: str) -> str | None:
    """By the trainer where it is named, since a script may import the configs of several methods."""
    uses_trl = re.search(r"\b(from|import) trl\b", source)
    by_trainer = re.search(TRL_TRAINER + r"\(", source) if uses_trl else None
    found = by_trainer or re.search(TRL_CONFIG, source)
    return found[1].lower() if found else None


def _typed_subcommand(invocation: Invocation) -> str | None:
    return program.subcommand(invocation, TrlProgram.framework.programs, r"trl\.cli(?:\.main)?")


def _task(invocation: Invocation) -> str | None:
    script = program.names_its_code(invocation, r"trl\.scripts\.(\w+)")
    task = script[1] if script else _typed_subcommand(invocation)
    return task if task in SUBCOMMANDS else None


class TrlCommand(ScriptCommand):
    match = staticmethod(_match_script)

    def __init__(self, invocation: Invocation, versions: Mapping[str, str], gpus: int | None) -> None:
        self._trl = parse_version(versions.get("trl"))
        if self._trl:
            self._default_vllm_mode = "colocate" if self._trl >= _COLOCATES_SINCE else "server"
        super().__init__(invocation, versions, gpus)

    @property
    def _objective(self) -> str:
        return _method(self._source) or "script"

    @property
    def _checkpoints_by_default(self) -> bool:
        return (self._trl or ()) >= _CHECKPOINTS_SINCE

    @property
    def _losses(self) -> list[str]:
        is_bnpo = self._objective == "grpo" and _BNPO_BY_DEFAULT[0] <= (self._trl or ()) < _BNPO_BY_DEFAULT[1]
        return super()._losses or (["bnpo"] if is_bnpo and not self._set_in_code else [])

    def _traits_of_rollouts(self) -> dict[str, object]:
        """What a script sets in its code is judged in its Trainer, by the same rules."""
        task, version = self._objective, self._versions.get("trl")
        found: dict[str, object] = {"unknown_rollouts": unknown_step("trl", version, task)}
        if self._set_in_code:
            return found | {"unlisted": unlisted("trl", version, task, None)}
        found |= objectives.traits_of_rollouts(task, self._arguments)
        if self._model_has_a_router_loss and task in ("grpo", "rloo"):
            return found | {"router_loss": True}
        return found | {"unlisted": unlisted("trl", version, task, " ".join(self._losses) or "dapo")}

    @property
    def _model_has_a_router_loss(self) -> bool:
        config = self._model.config.get("text_config") or self._model.config
        by_default = config.get("router_aux_loss_coef") if isinstance(config, dict) else None
        has_the_term = (self._trl or _ROUTER_LOSS_SINCE) >= _ROUTER_LOSS_SINCE
        return has_the_term and bool(by_default) and self._arguments.number("router_aux_loss_coef", 1) != 0

    def _bind(self) -> dict[str, Binding]:
        return {**super()._bind(), **(vllm.bind_in_trl(self._arguments) if self._vllm_mode == "colocate" else {})}

    def _describe(self, job: Job) -> Job:
        return replace(super()._describe(job), variant="TRL")


class TrlProgram(program.ProgramCommand, TrlCommand):
    NAME = "TRL"
    framework = replace(ScriptCommand.framework, programs=("trl",), packages=("trl.cli", "trl.scripts"))
    match = staticmethod(lambda invocation: 3 if _task(invocation) else 0)
    _config_flag = "--config"
    _list_keys = (
        *("reward_funcs", "reward_weights", "loss_weights", "label_names", "report_to"),
        *("lora_target_modules", "lora_target_parameters", "lora_modules_to_save"),
    )

    def _read_command(self, invocation: Invocation) -> None:
        self._task = _task(invocation) or ""
        through_cli = _typed_subcommand(invocation) is not None
        if through_cli:
            invocation.take_subcommand()
        if (item := invocation.arguments.flags.find("config")) and item.values:
            invocation.take_config(item, self.NAME)
            invocation.env_block, invocation.env_block_wins = "env", True
        self._starts_ranks = through_cli and not invocation.launcher.distributes
        if self._starts_ranks:
            launching.choose(invocation, self._trl)

    def _warnings(self) -> list[str]:
        details = () if self._model.quantised else ("bnb_4bit_quant_type", "use_bnb_nested_quant")
        return [*super()._warnings(), *idle_quantisation(self._arguments, details, ["load_in_4bit", "load_in_8bit"])]

    @property
    def _objective(self) -> str:
        return self._task

    @property
    def _checkpoints_by_default(self) -> bool:
        return self._trl is None or super()._checkpoints_by_default

    @property
    def _has_launcher(self) -> bool:
        is_alone = self._starts_torchrun and self._topology.ranks == 1 and not self._invocation.launcher.options.items
        return super()._has_launcher and not is_alone

    @property
    def _starts_torchrun(self) -> bool:
        return self._starts_ranks and isinstance(self._invocation.launcher, Torchrun)

    def _read_topology(self, gpus: int | None) -> Topology:
        topology = super()._read_topology(gpus)
        if not self._starts_torchrun or self._invocation.launcher.options.find("nproc_per_node"):
            return topology
        visible = count_devices(self._variables.get("CUDA_VISIBLE_DEVICES"), gpus)
        return replace(topology, ranks_per_node=visible or 1, origin="trl: one rank for each visible GPU")

    def _set_ranks(self, draft: Invocation, ranks: int, port: int | None) -> None:
        if self._starts_ranks and port is not None:
            launching.leave_to_the_options(draft)
        super()._set_ranks(draft, ranks, port)

    def _bind(self) -> dict[str, Binding]:
        arguments = self._arguments
        if self._task in _GENERATING:
            length = Binding(None, why_fixed="a shorter completion would change what is rewarded")
        else:
            is_old = self._task == "sft" and (self._trl or _MAX_LENGTH_IN_SFT_SINCE) < _MAX_LENGTH_IN_SFT_SINCE
            names = ("max_seq_length",) if is_old else ("max_seq_length", "max_length")
            why_fixed = program.PACKING_SETS_THE_STEP if arguments.boolean("packing") else None
            length = self._bind_length(*names, default=_DEFAULT_LENGTH, why_fixed=why_fixed)
        return {**super()._bind(), "max_length": length}

    def _describe(self, job: Job) -> Job:
        arguments = self._arguments
        by_mode = "left" if arguments.text("truncation_mode") == "keep_end" else "right"
        return replace(
            super()._describe(job),
            truncation="delete" if self._task == "reward" else by_mode,
            evaluates=self._evaluates_during_training(),
            trains_all_weights=not arguments.boolean("use_peft"),
        )

    def _in_a_file(self, item: Flag) -> Any:
        return item.values if (self._task, item.name) == ("dpo", "loss_type") else super()._in_a_file(item)
