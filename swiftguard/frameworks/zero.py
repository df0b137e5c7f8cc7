"""DeepSpeed's ZeRO: where a command configures it, and how it is changed."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from swiftguard.frameworks.bindings import Binding, Draft
from swiftguard.frameworks.command.arguments import whole_number
from swiftguard.frameworks.command.files import ConfigFile
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import Accelerate
from swiftguard.runtime.shared.knobs import Settings

Presets = Mapping[str, tuple[int, bool]]  # name to stage and offload

FLAG_NAMES = ("deepspeed_config_path", "deepspeed")

# No optimizer and no scheduler, so that the trainer's own stay in use.
_NEUTRAL_CONFIG = {
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "train_batch_size": "auto",
}


@dataclass(frozen=True)
class Zero:
    used: bool = False
    stage: int = 0
    offload: bool = False
    origin: str = "no DeepSpeed config"
    config: dict[str, Any] | None = None  # the user's own
    path: str | None = None
    preset: str | None = None
    through_accelerate: bool = False
    preset_has_optimizer: bool = False
    presets: Presets = field(default_factory=dict)  # that it may be given: they keep its optimizer and schedule
    stages: tuple[int, ...] = (0, 1, 2, 3)  # that it can move among

    @classmethod
    def read(cls, invocation: Invocation, presets: Presets) -> Zero:
        arguments, launcher = invocation.arguments, invocation.launcher
        if typed := arguments.text(*FLAG_NAMES):
            origin = arguments.origin(*FLAG_NAMES)
            if typed in presets:
                return cls(True, *presets[typed], origin=f"{origin} {typed}", preset=typed)
            if not typed.lstrip().startswith("{"):
                return cls._from_file(invocation, typed, through_accelerate=False)
            config = arguments.mapping(arguments.given(*FLAG_NAMES) or "")
            if not config:
                arguments.problems.append(f"{origin} is not a valid JSON object")
            return cls(True, *_stage_and_offload(config), origin=origin, config=config)
        if not isinstance(launcher, Accelerate) or launcher.mode != "DEEPSPEED":
            return cls()
        if (typed := launcher.setting("deepspeed_config_file") or "none") != "none":
            return cls._from_file(invocation, typed, through_accelerate=True)
        stage = whole_number(launcher.setting("zero_stage") or 2) or 0
        offload = any(launcher.setting(f"offload_{part}_device") in ("cpu", "nvme") for part in _offloadable(stage))
        return cls(True, stage, offload, "accelerate's zero_stage", through_accelerate=True)

    @classmethod
    def _from_file(cls, invocation: Invocation, typed: str, *, through_accelerate: bool) -> Zero:
        file = ConfigFile.load(invocation.path(typed), "the DeepSpeed config", invocation.arguments.problems)
        if file is None:
            return cls(used=True, origin=typed)
        origin = f"zero_optimization in {os.path.basename(typed)}"
        stage = _section(file.content, "zero_optimization").get("stage", 0)
        if stage != "auto" and whole_number(stage) not in range(4):
            invocation.arguments.problems.append(f"the stage of {origin} is {stage!r}, not 0, 1, 2 or 3")
        return cls(True, *_stage_and_offload(file.content), origin, file.content, file.path, None, through_accelerate)

    @property
    def supplies_optimizer(self) -> bool:
        """Whether the typed command already trains with DeepSpeed's optimizer, and not the trainer's."""
        return self.offload or self.preset_has_optimizer or bool(_section(self.config or {}, "optimizer"))

    def bind(self) -> dict[str, Binding]:
        # Always, since the batch fields of a config follow other knobs.
        stage = Binding(self.stage, self.origin, lambda draft, _: self._write(draft), FLAG_NAMES, always=True)
        return {"zero_stage": stage, "offload": replace(stage, value=self.offload)}

    def mismatches(self, invocation: Invocation, settings: Settings, ranks: int) -> list[str]:
        literals = dict(self.config or {})
        if self.through_accelerate and isinstance(invocation.launcher, Accelerate):
            name = "gradient_accumulation_steps"
            literals.setdefault(name, invocation.launcher.setting(name))
        return [
            f"The DeepSpeed config sets {name} to {literals[name]}, but the arguments give {value}. Set it to auto."
            for name, value in _batch_fields(settings, ranks).items()
            if whole_number(literals.get(name)) not in (None, value)
        ]

    def _write(self, draft: Draft) -> None:
        settings, side = draft.settings, draft.side
        wanted = settings.zero
        moved = wanted != (self.stage, self.offload)
        flag = draft.arguments.given(*FLAG_NAMES) or "deepspeed"
        launcher = draft.launcher
        accelerate = launcher if self.through_accelerate and isinstance(launcher, Accelerate) else None
        if accelerate and whole_number(accelerate.setting("gradient_accumulation_steps")):
            accelerate.set("gradient_accumulation_steps", settings.grad_accum)
        if self.config is not None:
            config = _with_stage(self.config, *wanted) if moved else dict(self.config)
            for name, value in _batch_fields(settings, draft.ranks).items():
                if whole_number(config.get(name)) is not None:
                    config[name] = value
            if config != self.config and accelerate:
                accelerate.set("deepspeed_config_file", side.add("deepspeed", ".json", config))
            elif config != self.config:
                draft.arguments.set(flag, side.add("deepspeed", ".json", config))
        elif not moved:
            return
        elif accelerate:
            _set_in_accelerate(accelerate, *wanted)
        elif wanted == (0, False):
            draft.arguments.remove(*FLAG_NAMES)
        else:
            preset = next((name for name, meaning in self.presets.items() if meaning == wanted), None)
            draft.arguments.set(flag, preset or side.add("deepspeed", ".json", _with_stage(_NEUTRAL_CONFIG, *wanted)))


def _batch_fields(settings: Settings, ranks: int) -> dict[str, int]:
    return {
        "train_micro_batch_size_per_gpu": settings.batch_size,
        "gradient_accumulation_steps": settings.grad_accum,
        "train_batch_size": settings.rows_per_step * ranks,
    }


def _offloadable(stage: int) -> tuple[str, ...]:
    return ("optimizer", "param") if stage == 3 else ("optimizer",) if stage else ()


def _section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name)
    return section if isinstance(section, dict) else {}


def _offloads(zero: Mapping[str, Any], part: str) -> bool:
    return _section(zero, f"offload_{part}").get("device") in ("cpu", "nvme")


def _stage_and_offload(config: Mapping[str, Any]) -> tuple[int, bool]:
    zero = _section(config, "zero_optimization")
    stage = whole_number(zero.get("stage")) or 0
    return stage, bool(stage and zero.get("cpu_offload")) or any(_offloads(zero, part) for part in _offloadable(stage))


def _with_stage(original: Mapping[str, Any], stage: int, offload: bool) -> dict[str, Any]:
    config = copy.deepcopy(dict(original))
    zero = config["zero_optimization"] = _section(config, "zero_optimization")
    zero["stage"] = stage
    zero.pop("cpu_offload", None)
    for part in _offloadable(3):
        if not offload or part not in _offloadable(stage):
            zero.pop(f"offload_{part}", None)
        elif not _offloads(zero, part):
            zero[f"offload_{part}"] = {**_section(zero, f"offload_{part}"), "device": "cpu"}
    if stage == 3:
        # Without it a checkpoint would hold shards only, where the typed command saved whole weights.
        zero.setdefault("stage3_gather_16bit_weights_on_model_save", True)
    return config


def _set_in_accelerate(launcher: Accelerate, stage: int, offload: bool) -> None:
    launcher.set("zero_stage", stage)
    for part in _offloadable(3):
        name = f"offload_{part}_device"
        wanted = offload and part in _offloadable(stage)
        if wanted != (launcher.setting(name) in ("cpu", "nvme")):
            launcher.set(name, "cpu" if wanted else "none")
    if stage == 3 and launcher.setting("zero3_save_16bit_model") is None:
        launcher.set("zero3_save_16bit_model", "true")
