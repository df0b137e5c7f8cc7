"""How `trl` starts its ranks: whatever its parser does not know, typed or in the config file, goes to a launcher."""

from __future__ import annotations

import copy
import os
import re
from typing import Any

from swiftguard.frameworks.command.files import ConfigFile, SideFiles, absolute
from swiftguard.frameworks.command.flags import Flag, Flags
from swiftguard.frameworks.command.installation import Version
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import Accelerate, Torchrun
from swiftguard.frameworks.command.wrappers import CommandEnvironment
from swiftguard.frameworks.program import ACCELERATE_OPTIONS, TORCHRUN_OPTIONS

_TORCHRUN_SINCE = (1, 20)
_OPTIONS = re.compile(f"{ACCELERATE_OPTIONS.pattern}|{TORCHRUN_OPTIONS.pattern}", re.VERBOSE)
_NAMES_A_CONFIG = "accelerate_config"


def _preset(kind: str, **more: Any) -> dict[str, Any]:
    return {"distributed_type": kind, "mixed_precision": "bf16", "num_machines": 1, "num_processes": 8, **more}


def _zero(stage: int) -> dict[str, Any]:
    config = {
        "zero_stage": stage,
        "zero3_init_flag": stage == 3,
        **({"zero3_save_16bit_model": True} if stage == 3 else {}),
    }
    return _preset("DEEPSPEED", deepspeed_config=config | ({"gradient_accumulation_steps": 1} if stage == 1 else {}))


def _fsdp(**options: Any) -> dict[str, Any]:
    shared = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL_STATE_DICT"}
    options |= {**shared, "cpu_ram_efficient_loading": True, "activation_checkpointing": False, "offload_params": False}
    return _preset("FSDP", fsdp_config={f"fsdp_{name}": value for name, value in options.items()})


# The files of trl/accelerate_configs, less what accelerate would choose anyway.
PRESETS = {
    "single_gpu": _preset("NO"),
    "multi_gpu": _preset("MULTI_GPU"),
    **{f"zero{stage}": _zero(stage) for stage in (1, 2, 3)},
    "fsdp1": _fsdp(
        version=1,
        reshard_after_forward="FULL_SHARD",
        backward_prefetch="BACKWARD_PRE",
        forward_prefetch=True,
        sync_module_states=True,
        use_orig_params=True,
    ),
    "fsdp2": _fsdp(version=2, reshard_after_forward=True),
}


class TrlAccelerate(Accelerate):
    """It also takes its config from --accelerate_config: a file, or one of TRL's own. --config_file outranks that."""

    named_in_file: str | None = None

    def load(self, environment: CommandEnvironment, problems: list[str]) -> None:
        name = self.options.text(_NAMES_A_CONFIG) or self.named_in_file
        if name is None or self.options.find("config_file"):
            super().load(environment, problems)
        elif name in PRESETS and not os.path.isfile(absolute(name, environment.cwd)):
            self.config = ConfigFile(name, copy.deepcopy(PRESETS[name]))
        else:
            self.config = ConfigFile.load(absolute(name, environment.cwd), "the accelerate config", problems)

    def words(self, side: SideFiles) -> list[str]:
        if self.config and self.config.edited:
            self.options.remove(_NAMES_A_CONFIG)
        return super().words(side)


def choose(invocation: Invocation, version: Version | None) -> None:
    """Without a version it is accelerate, whose options every version takes."""
    in_file = _in_file(invocation)
    named = in_file.pop(_NAMES_A_CONFIG, None)
    stated = [Flag(f"--{name}", [str(value)]) for name, value in in_file.items()]
    options = Flags([*stated, *invocation.arguments.flags.take(_OPTIONS).items])
    names = [item.name for item in options.items] + [_NAMES_A_CONFIG] * bool(named)
    default = Accelerate([], [])
    default.load(invocation.environment, [])
    if any(map(ACCELERATE_OPTIONS.fullmatch, names)):
        by_torchrun = False
    elif version is None:
        by_torchrun = bool(names)
    else:
        by_torchrun = version >= _TORCHRUN_SINCE and bool(names or default.config is None)
    invocation.start_through(Torchrun if by_torchrun else TrlAccelerate, options)
    if isinstance(invocation.launcher, TrlAccelerate):
        invocation.launcher.named_in_file = str(named) if named else None


def leave_to_the_options(draft: Invocation) -> None:
    """Those of the file are among the options too, and must not come back when they are removed there."""
    draft.arguments.remove(*_in_file(draft).keys() - {_NAMES_A_CONFIG})


def _in_file(invocation: Invocation) -> dict[str, Any]:
    content = invocation.arguments.config.content if invocation.arguments.config else {}
    return {str(name): value for name, value in content.items() if _OPTIONS.fullmatch(str(name))}
