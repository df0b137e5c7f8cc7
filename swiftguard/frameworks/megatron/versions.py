"""What differs between the versions of ms-swift's `megatron` program."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import astuple, dataclass

from swiftguard.frameworks.command.installation import Version, parse_version
from swiftguard.frameworks.ms_swift.versions import LAST_3, NEWEST, History

SEARCHED_SINCE = (3, 12)
_MENDED_IN = (4, 6, 0)


@dataclass(frozen=True)
class FlagNames:
    output: str
    weights: str  # a checkpoint to load, in Megatron's format
    adapter: str
    epochs: str
    save_steps: str
    eval_steps: str
    log_steps: str


_IN_3 = FlagNames("save", "load", "adapter_load", "max_epochs", "save_interval", "eval_interval", "log_interval")
_IN_4 = FlagNames(
    "output_dir", "mcore_model", "mcore_adapter", "num_train_epochs", "save_steps", "eval_steps", "logging_steps"
)
FLAG_NAMES: History[FlagNames] = (((), _IN_3), ((4,), _IN_4))
FINETUNES: History[bool] = (((), False), ((4,), True))  # the default of `finetune`; without it, a run resumes


def is_mended(installed: str | None) -> bool:
    """4.6 weights GKD's and DAPO's tokens over the whole step, and resumes GRPO at the right prompt.

    Its development builds may not, and nor may a version that only the flags suggest.
    """
    version = parse_version(installed) or ()
    return version > _MENDED_IN or (version == _MENDED_IN and "dev" not in str(installed))


def infer(names: Collection[str]) -> Version:
    return NEWEST if {*astuple(_IN_3), "train_type", "config"}.isdisjoint(names) or "tuner_type" in names else LAST_3
