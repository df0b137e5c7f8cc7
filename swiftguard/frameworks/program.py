"""What TRL, LLaMA-Factory and Axolotl share: each is a Trainer script whose source need not be guessed from."""

from __future__ import annotations

import copy
import os
import re
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from swiftguard.core import Job
from swiftguard.documents import to_text
from swiftguard.frameworks.bindings import Binding, flag
from swiftguard.frameworks.command.arguments import as_scalar
from swiftguard.frameworks.command.files import SideFiles
from swiftguard.frameworks.command.flags import Flag
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.modules import Module
from swiftguard.frameworks.framework import checkpoints_in
from swiftguard.frameworks.hf_trainer import ScriptCommand
from swiftguard.frameworks.writing import TrainerConfig

# The options that say where ranks run and how they share, among those that a program passes on to its launcher.
ACCELERATE_OPTIONS = re.compile(
    r"""accelerate_config | config_file | num_(processes|machines) | machine_rank | main_process_(ip|port) | gpu_ids
    | cpu | multi_gpu | use_(deepspeed|fsdp) | mixed_precision | dynamo_\w+ | zero_stage | zero3_\w+ | same_network
    | offload_\w+_device | deepspeed_(config_file|hostfile|\w+_filter) | fsdp_activation_checkpointing""",
    re.VERBOSE,
)
TORCHRUN_OPTIONS = re.compile(r"nproc_per_node|nnodes|node_rank|master_(addr|port)|standalone|rdzv_\w+")
PACKING_SETS_THE_STEP = "with packing, it sets how many tokens a step holds"

_TEXT_KEYS = re.compile(r".*_(dir|path|name|revision|token|id|project)|(eval_)?dataset|base_model|template")
_PATH = "\0"  # stands for the exported file's, and can be in no command


def names_its_code(invocation: Invocation, pattern: str) -> re.Match[str] | None:
    """`pattern` is that of a module, which may be started as one or as a file."""
    as_module = invocation.launcher.target[-1].removesuffix(".py").replace(os.sep, ".")
    return None if invocation.arguments.flags.find("help", "h") else re.search(rf"(?:^|\.)(?:{pattern})$", as_module)


def subcommand(invocation: Invocation, programs: Collection[str], module: str) -> str | None:
    """The word after one of these programs, or after the module that they run."""
    is_the_program = os.path.basename(invocation.launcher.target[-1]) in programs
    pattern = "|".join(map(re.escape, programs)) if is_the_program else module
    return next(iter(invocation.arguments.flags.words()), None) if names_its_code(invocation, pattern) else None


class ProgramCommand(ScriptCommand):
    NAME: ClassVar[str]
    _config_flag: ClassVar[str] = ""  # before the path of its file
    _list_keys: ClassVar[Collection[str]] = ()  # that its file must hold as a list, even of one
    _reads_max_pixels = False
    _looks_for_a_checkpoint = False  # in its output folder, unless it is given one

    @property
    def goes_on_from(self) -> str | None:
        return None if self._looks_for_a_checkpoint else super().goes_on_from

    @property
    def _resumes_by_itself(self) -> bool:
        return self._looks_for_a_checkpoint and not self._arguments.given("resume_from_checkpoint")

    def as_config(self) -> TrainerConfig:
        invocation = copy.deepcopy(self._invocation)
        arguments = invocation.arguments
        content = arguments.config.content if arguments.config else {}
        typed = [item for item in arguments.flags.items if item is not arguments.config_flag]
        content |= {item.name: self._in_a_file(item) for item in typed if self._belongs_in_a_file(item)}
        others = [item for item in typed if not self._belongs_in_a_file(item)]
        arguments.config, arguments.flags.items = None, [Flag(self._config_flag, [_PATH]), *others]
        command = invocation.join(SideFiles(Path()))
        place = command.argv.index(_PATH)
        return TrainerConfig(
            to_text(content, ".yaml"), ".yaml", command.env, command.argv[:place], command.argv[place + 1 :]
        )

    @abstractmethod
    def _read_command(self, invocation: Invocation) -> None:
        """Sorts its words into subcommand, config file, overrides and the options of a launcher."""

    def _take_apart(self, invocation: Invocation) -> str:
        self._read_command(invocation)
        arguments = invocation.arguments
        if arguments.config_flag is None and (first := arguments.flags.first_operand()):
            rule = f"Put {self._config_flag} before it" if self._config_flag else "Give it a name that ends in .yaml"
            arguments.problems.append(f"{self.NAME} does not take {first.values[0]} as its config. {rule}")
        return ""

    def _belongs_in_a_file(self, item: Flag) -> bool:
        return item.name.isidentifier()

    def _in_a_file(self, item: Flag) -> Any:
        if item.negated or not item.values:
            return not item.negated
        values = item.values if _TEXT_KEYS.fullmatch(item.name) else list(map(as_scalar, item.values))
        return values if len(values) > 1 or item.name in self._list_keys else values[0]

    def _own_modules(self, invocation: Invocation) -> list[Module]:
        return []

    @property
    def _may_not_train(self) -> bool:
        return False

    @property
    def _resumes_from(self) -> str | None:
        steps = checkpoints_in(Path(self._output_dir)) if self._resumes_by_itself else {}
        return super()._resumes_from or (str(max(steps, key=steps.__getitem__)) if steps else None)

    def _bind_length(self, *names: str, default: int | None, why_fixed: str | None) -> Binding:
        length = self._arguments.integer(*names) or (None if self._arguments.is_null(names[-1]) else default)
        return replace(flag(self._arguments, *names, value=length), why_fixed=why_fixed)

    def _inputs(self) -> list[str]:
        content = self._arguments.config.content if self._arguments.config else {}
        listed = (content.get(key) for key in ("datasets", "test_datasets"))
        entries = (entry for some in listed if isinstance(some, list) for entry in some if isinstance(entry, dict))
        values = (entry.get(key) for entry in entries for key in ("path", "data_files"))
        names = (name for value in values for name in (value if isinstance(value, list) else [value]))
        paths = (self._invocation.path(name) for name in names if name and isinstance(name, str))
        return [*super()._inputs(), *filter(os.path.exists, paths)]

    def _describe(self, job: Job) -> Job:
        job = super()._describe(job)
        return replace(job, task=self._objective, variant=self.NAME, resumes_by_itself=self._resumes_by_itself)
