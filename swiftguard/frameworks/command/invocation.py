"""A command taken apart, so that each part can be edited and the whole put together again."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from swiftguard.core import Command
from swiftguard.frameworks.command.arguments import Arguments
from swiftguard.frameworks.command.files import ConfigFile, SideFiles, absolute, head_of
from swiftguard.frameworks.command.flags import Flag, Flags
from swiftguard.frameworks.command.launchers import Launcher, split_launcher
from swiftguard.frameworks.command.wrappers import CommandEnvironment, unwrap

# A list of what may be recorded, not of what may not, so that no secret gets through.
SHAPING_VARIABLE = re.compile(
    r"""(CUDA|HIP|ROCR|ASCEND_RT)_VISIBLE_DEVICES | CUDA_DEVICE_ORDER | NPROC_PER_NODE | NNODES | NODE_RANK
    | MASTER_(ADDR|PORT) | DS_ACCELERATOR | ACCELERATE_USE_CPU | USE_HF | SWIFT_SINGLE_DEVICE_MODE | INFONCE_USE_BATCH
    | PYTORCH_(CUDA_|HIP_|NPU_)?ALLOC_CONF | (VIDEO_)?(MAX|MIN|TOTAL)_PIXELS | (IMAGE|VIDEO)_(MAX|MIN)_TOKEN_NUM
    | (VIDEO_)?MAX_(NUM|SLICE_NUMS) | MAX_PARTITION | INPUT_SIZE | (SIZE|IMAGE)_FACTOR | VIDEO_SEGMENTS
    | FPS(_(MAX|MIN)_FRAMES)? | (MAX_)?NUM_FRAMES | NFRAMES | MODEL_SEQ_LEN | FORCE_TORCHRUN | OPTIM_TORCH""",
    re.VERBOSE,
)
# Those of them that say where a run goes. A scheduler sets them anew for each job.
PLACING_VARIABLE = re.compile(
    r"(CUDA|HIP|ROCR|ASCEND_RT)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|MASTER_(ADDR|PORT)|NODE_RANK"
)
RANK_COUNT_VARIABLES = ("NPROC_PER_NODE", "NNODES")
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
MOST_SOURCE = 512 * 1024
_MEAN_THE_CPU = {"ACCELERATE_USE_CPU": ("1", "true"), "DS_ACCELERATOR": ("cpu",)}


def choosing_the_cpu(variables: Mapping[str, str]) -> list[str]:
    """The names of those that send the training to the CPU."""
    return [name for name, values in _MEAN_THE_CPU.items() if variables.get(name, "").lower() in values]


@dataclass
class Invocation:
    command: Command
    environment: CommandEnvironment
    launcher: Launcher
    arguments: Arguments
    env_block: str | None = None  # the config file's key that holds variables
    env_block_wins: bool = False
    notes: list[str] = field(default_factory=list)  # warnings met while taking it apart
    # Where the program starts the launcher itself, the launcher's options come last, after these words.
    before_options: list[str] | None = None
    source: str | None = None  # the script's with what it uses of its modules, once that has been read

    @classmethod
    def split(cls, command: Command, environ: Mapping[str, str], programs: Collection[str]) -> Invocation | None:
        environment, words = unwrap(command.argv, command.cwd, environ, command.env)
        parts = split_launcher(words, programs)
        return cls(command, environment, parts[0], Arguments(Flags.parse(parts[1]))) if parts else None

    def take_subcommand(self) -> None:
        """It is no argument of the trainer."""
        subcommand, *words = self.arguments.flags.words()
        self.launcher.target.append(subcommand)
        self.arguments.flags = Flags.parse(words)

    def take_config(self, item: Flag, trainer: str) -> None:
        """The first value of `item` names the trainer's config file."""
        arguments = self.arguments
        arguments.config_flag = item
        arguments.config = ConfigFile.load(self.path(item.values[0]), f"the {trainer} config", arguments.problems)

    def start_through(self, kind: type[Launcher], options: Flags, before_options: Sequence[str] = ()) -> None:
        """For a program that hands `options` to a launcher of this kind."""
        *head, subcommand = (*self.launcher.head, *self.launcher.target)
        self.launcher, self.before_options = kind(head, [subcommand], options), list(before_options)

    def path(self, typed: str) -> str:
        return absolute(typed, self.environment.cwd)

    def script_path(self) -> str | None:
        """Of the Python program that the launcher starts."""
        target = self.launcher.target[-1]
        candidates = [target]
        if self.launcher.is_module:
            roots = ["", *self.variables().get("PYTHONPATH", "").split(os.pathsep)]
            stem = target.replace(".", os.sep)
            candidates = [os.path.join(root, stem + ending) for root in roots for ending in (".py", "/__main__.py")]
        return next(filter(os.path.isfile, map(self.path, candidates)), None)

    def script_source(self) -> str:
        """Without comment lines. Empty when the program is not a local file."""
        path = self.script_path()
        text = head_of(path, MOST_SOURCE).decode(errors="replace") if path else ""
        return re.sub(r"(?m)^[ \t]*#.*", "", text)

    def block(self) -> dict[str, Any]:
        config = self.arguments.config
        block = config.content.get(self.env_block) if config and self.env_block else None
        return block if isinstance(block, dict) else {}

    def variables(self) -> dict[str, str]:
        block = {str(name): str(value) for name, value in self.block().items()}
        outside = self.environment.variables()
        return outside | block if self.env_block_wins else block | outside

    def set_variable(self, name: str, value: str) -> None:
        if self.variables().get(name) == value:
            return
        if self.arguments.config and self.env_block_wins and name in self.block():
            self.block()[name] = value
            self.arguments.config.edited = True
        else:
            self.environment.set(name, value)

    def set_launch_variables(self, values: Mapping[str, str]) -> None:
        """A block that wins is applied only once the launcher has been chosen."""
        for name, value in values.items():
            if self.env_block_wins:
                self.remove_variable(name)
            self.environment.set(name, value)

    def remove_variable(self, name: str) -> None:
        self.environment.remove(name)
        if self.arguments.config and name in self.block():
            del self.block()[name]
            self.arguments.config.edited = True

    def join(self, side: SideFiles) -> Command:
        launcher, last = self.launcher, []
        first = launcher.words(side)
        if self.before_options is not None and (options := launcher.options.words()):
            first, last = [*launcher.head, *launcher.target], [*self.before_options, *options]
        argv = (*self.environment.words(), *first, *self.arguments.words(side), *last)
        return Command(argv, self.environment.typed, self.command.cwd, {**self.command.files, **side.texts})
