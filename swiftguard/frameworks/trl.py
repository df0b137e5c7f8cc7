"""Trainer scripts that use one of TRL's trainers."""

from __future__ import annotations

import re
from dataclasses import replace

from swiftguard.frameworks import vllm
from swiftguard.frameworks.bindings import Binding, switch
from swiftguard.frameworks.command.installation import parse_version
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.hf_trainer import HF_TRAINER, TRL_CONFIG, ScriptCommand

_CHECKPOINTS_SINCE = (0, 22)


def _match(invocation: Invocation) -> int:
    return 2 if re.search(TRL_CONFIG, invocation.script_source()) and HF_TRAINER.match(invocation) else 0


class TrlCommand(ScriptCommand):
    @property
    def _objective(self) -> str:
        return str(re.findall(TRL_CONFIG, self._source)[0]).lower()

    def _bind(self) -> dict[str, Binding]:
        is_on = (parse_version(self._versions.get("trl")) or ()) >= _CHECKPOINTS_SINCE
        return {
            **super()._bind(),
            "checkpointing": switch(self._arguments, "gradient_checkpointing", default=is_on),
            **(vllm.bind_in_trl(self._arguments) if self._vllm_mode == "colocate" else {}),
        }


TRL = replace(HF_TRAINER, match=_match, parse=TrlCommand)
