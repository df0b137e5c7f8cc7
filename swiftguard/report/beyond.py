"""What lies beyond a search in which nothing fits: a size of card that would do, and what else the user could type."""

from __future__ import annotations

from math import ceil
from pathlib import Path

from swiftguard.core import GIB, Job
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Parts
from swiftguard.search.sharding import model_state

_PACKAGE = Path(__file__).parents[1]
_STEP_SHARE, _STEP_BYTES = 0.1, 2 * GIB  # beside the model's state: a step with every saver, and the CUDA context
_WITH_ONE_MODEL = ("sft", "pt", "script")
_NAMES = {
    "lora": "LoRA",
    "quantisation": "4-bit weights",
    "small_optimizer": "an 8-bit optimizer",
    "flash_attention": "flash attention",
    "fused_loss": "a fused loss",
    "sequence_parallel": "sequence parallelism",
}
_SAVED_BY = {
    "weights": ("quantisation",),
    "gradients": ("lora",),
    "optimizer": ("lora", "small_optimizer"),
    "activations": ("flash_attention", "sequence_parallel"),
    "logits": ("fused_loss", "sequence_parallel"),
    None: ("lora", "quantisation"),
}


def enough_for(job: Job, settings: Settings, weights: int) -> int:
    """An estimate, in whole GiB, for where no batch could be measured."""
    parts = Parts(weights)
    if job.trains_all_weights:
        models = 1 if job.task in _WITH_ONE_MODEL else 2
        # DDP or the optimizer's step makes a second copy of the gradients, and DeepSpeed keeps its state in float32.
        parts = Parts(models * weights, 2 * weights, (6 if settings.zero_stage else 2) * weights)
    state = model_state(parts, Settings(), settings, job.data_parallel)
    return ceil((state + _STEP_SHARE * max(state, weights) + _STEP_BYTES) / GIB) * GIB


def remedies(job: Job, dominant: str | None) -> list[str]:
    """For the part that dominates the peak: those that the command does not use yet, as its trainer takes them."""
    names = _SAVED_BY.get(dominant, ())
    if "quantisation" in names and job.trains_all_weights:  # quantised weights cannot be trained
        names = ("lora", "quantisation")
    return [f"{_NAMES[name]} ({job.on_offer[name]})" for name in names if name in job.on_offer]


def manual(page: str) -> Path:
    """A wheel has the manual inside the package, and a checkout beside it."""
    installed = _PACKAGE / "docs" / page
    return installed if installed.exists() else _PACKAGE.parent / "docs" / page
